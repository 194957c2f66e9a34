use gpugc::{Array, Stream};

fn a_guard_ends_on_another_thread(array: &Array<u8>, stream: &'static Stream) {
    let guard = array.write(stream).unwrap();
    std::thread::spawn(move || drop(guard));
}

fn main() {}
