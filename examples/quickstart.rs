//! Churns through cyclic garbage under a small budget.

use gpugc::{Array, Gc, GcCell, Heap, Runtime, Trace};

#[derive(Trace)]
struct Env {
    parent: GcCell<Option<Gc<Env>>>,
    value: Array<f32>,
}

fn main() -> gpugc::Result<()> {
    let rt = Runtime::builder().budget(64 << 20).build()?; // CUDA, or else host memory
    let (stream, heap) = (rt.stream()?, Heap::new());
    let _attached = rt.attach(&heap); // device pressure now collects this heap

    let input = rt.array(vec![1.5f32; 1 << 20])?; // uploaded at first use
    for _ in 0..250 {
        let value = rt.alloc::<f32>(input.len(), &stream)?;
        value.copy_from_array(&input, &stream)?;
        assert_eq!(value.slice(..2)?.to_vec(&stream)?, [1.5, 1.5]);

        let env = heap.alloc(Env { parent: GcCell::new(None), value });
        *env.parent.borrow_mut() = Some(env.clone()); // a cycle: only tracing frees its array
    }

    input.unsafe_free(); // its block goes to the nursery now
    let peak = gpugc::Bytes(rt.stats().peak_reserved_bytes);
    println!("1,000 MiB of garbage went through {peak} of {}", rt.device_name());
    rt.perform_gc()?;
    assert_eq!(rt.stats().reserved_bytes, 0);
    Ok(())
}
