use gpugc_collector::{Gc, Heap, Weak, WeakHeap};

fn send<T: Send>() {}
fn sync<T: Sync>() {}

fn main() {
    send::<Gc<u8>>();
    sync::<Gc<u8>>();
    send::<Weak<u8>>();
    send::<Heap>();
    send::<WeakHeap>();
}
