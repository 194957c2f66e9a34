//! Each case runs on the host, and when asked for, on a GPU.

use gpugc::{Backend, Builder, Heap, Runtime, Stats};

use crate::device::Device;
use crate::graph::Graph;
use crate::mlp::{Mlp, Shape};

fn with_mlp<T>(builder: Builder, shape: Shape, work: impl FnOnce(&Graph, Mlp) -> T) -> (T, Stats) {
    let (rt, heap) = (builder.environment(false).build().unwrap(), Heap::new());
    let device = Device::new(&rt, false).unwrap();
    let graph = Graph::new(&device, &heap);
    (work(&graph, Mlp::new(&graph, shape).unwrap()), rt.stats())
}

fn gradients_agree_with_differences(backend: Backend) {
    const STEP: f32 = 1e-3;
    let shape = Shape { layers: 2, width: 3, batch: 5 };
    with_mlp(Runtime::builder().backend(backend), shape, |graph, mlp| {
        let stream = &graph.device.stream;
        let mut gradients = graph.backward(mlp.loss(graph).unwrap()).unwrap();
        for parameter in &mlp.parameters {
            let gradient = gradients.take(parameter).unwrap().elements.to_vec(stream).unwrap();
            for (index, expected) in gradient.into_iter().enumerate() {
                let element = parameter.value.elements.slice(index..=index).unwrap();
                let old = element.to_vec(stream).unwrap()[0];
                let [above, below, _] = [old + STEP, old - STEP, old].map(|new| {
                    element.copy_from(&[new], stream).unwrap();
                    mlp.loss(graph).unwrap().value.elements.to_vec(stream).unwrap()[0]
                });
                let slope = (above - below) / (2.0 * STEP);
                assert!((slope - expected).abs() < 0.005, "{slope} against {expected}");
            }
        }
    });
}

fn half_the_memory_gives_the_same_losses(backend: Backend, batch: usize) {
    let builder = || Runtime::builder().backend(backend).page_size(64 << 10);
    let train = |builder| {
        with_mlp(builder, Shape { layers: 8, width: 8, batch }, |graph, mut mlp| {
            [(); 4].map(|()| mlp.step(graph).unwrap())
        })
    };
    let (losses, fitting) = train(builder());
    assert!(losses.is_sorted_by(|earlier, later| later < earlier), "{losses:?}");
    assert_eq!(fitting.recomputed_bytes + fitting.evicted_bytes, 0);
    // With no room on the host, recomputing is the only way.
    let half = builder().budget(fitting.peak_reserved_bytes / 2).spill_limit(0);
    for builder in [half, builder().stress(true)] {
        let (again, stats) = train(builder);
        assert_eq!(again.map(f32::to_bits), losses.map(f32::to_bits));
        assert!(stats.recomputed_bytes > fitting.peak_reserved_bytes);
    }
}

#[test]
fn on_the_host() {
    gradients_agree_with_differences(Backend::Host);
    half_the_memory_gives_the_same_losses(Backend::Host, 4096);
}

#[test]
#[ignore = "needs a GPU"]
fn on_cuda() {
    gradients_agree_with_differences(Backend::Cuda);
    half_the_memory_gives_the_same_losses(Backend::Cuda, 1 << 17);
}
