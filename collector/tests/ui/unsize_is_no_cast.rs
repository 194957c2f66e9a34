use gpugc_collector::{Heap, unsize};

fn main() {
    let heap = Heap::new();
    unsize!(heap.alloc(1_u8) => u64);
    unsize!(heap.alloc(String::new()) => str);
}
