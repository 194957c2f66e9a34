//! The program in docs/arrays.md. It launches a kernel on CUDA, and does the same work without a GPU.

use gpugc::bytemuck::{cast_slice, cast_slice_mut};
use gpugc::cudarc::driver::LaunchConfig;
use gpugc::cudarc::nvrtc::Ptx;
use gpugc::{Backend, Runtime};

/// `twice(float *to, const float *from, unsigned n)` sets `to[i] = 2 * from[i]` for each `i < n`.
const PTX: &str = "
.version 8.0
.target sm_52
.address_size 64
.visible .entry twice(.param .u64 to, .param .u64 from, .param .u32 n) {
    .reg .pred %outside;
    .reg .u32 %block, %width, %i, %n;
    .reg .u64 %to, %from;
    .reg .f32 %x;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %i, %tid.x;
    mad.lo.u32 %i, %block, %width, %i;
    ld.param.u32 %n, [n];
    setp.ge.u32 %outside, %i, %n;
    @%outside ret;
    ld.param.u64 %to, [to];
    ld.param.u64 %from, [from];
    mad.wide.u32 %to, %i, 4, %to;
    mad.wide.u32 %from, %i, 4, %from;
    ld.f32 %x, [%from];
    add.f32 %x, %x, %x;
    st.f32 [%to], %x;
    ret;
}";

fn twice(to: &mut [f32], from: &[f32]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to = 2.0 * from);
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let rt = Runtime::builder().build()?; // CUDA, or else host memory
    let stream = rt.stream()?;
    let kernel = match rt.cuda() {
        Ok(context) => Some(context.load_module(Ptx::from_src(PTX))?.load_function("twice")?),
        Err(_) => None,
    };

    let n = 5000u32;
    let input = rt.array((0..n).map(|i| i as f32).collect::<Vec<_>>())?;
    let output = rt.alloc::<f32>(input.len(), &stream)?;

    let (from, mut to) = stream.guards((input.reading(), output.overwriting()))?;
    if let Some(kernel) = &kernel {
        let config = LaunchConfig::for_num_elems(n);
        // SAFETY: these are the kernel's parameters, and it touches `n` elements of each array.
        unsafe { stream.launch(kernel).arg(&mut to).arg(&from).arg(&n).run(config)? };
    } else if rt.backend() == Backend::Sim {
        let launch = stream.simulate().input(&from).output(&mut to);
        launch.run(|inputs, outputs| twice(cast_slice_mut(outputs[0]), cast_slice(inputs[0])))?;
    } else {
        twice(to.host()?, from.host()?);
    }
    drop((from, to)); // an open write guard would conflict with the read below

    assert!(output.to_vec(&stream)?.into_iter().eq((0..n).map(|i| 2.0 * i as f32)));
    println!("doubled {n} numbers on {}", rt.device_name());
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    /// On the back end that the machine or `GPUGC_BACKEND` gives.
    #[test]
    fn it_doubles_the_numbers() {
        super::main().unwrap();
    }

    /// The variable is set in a child process, since other threads may be reading the environment.
    #[test]
    fn it_needs_no_gpu() {
        for (backend, device) in [("host", "on host memory"), ("sim", "on simulated device")] {
            let mut child = Command::new(std::env::current_exe().unwrap());
            child.args(["it_doubles_the_numbers", "--nocapture"]).env("GPUGC_BACKEND", backend);
            let output = child.output().unwrap();
            let printed = String::from_utf8_lossy(&output.stdout);
            assert!(output.status.success() && printed.contains(device), "{output:?}");
        }
    }
}
