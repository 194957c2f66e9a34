use gpugc::{Array, Stream, WriteGuard};

fn a_read_guard_is_an_output(array: &Array<u8>, stream: &Stream) {
    let _: &mut WriteGuard<u8> = &mut array.read(stream).unwrap();
}

fn a_launch_needs_no_unsafe(launch: &mut gpugc::Launch, config: gpugc::cudarc::driver::LaunchConfig) {
    let _ = launch.run(config);
}

fn main() {}
