fn main() {
    let heap = gpugc_collector::Heap::new();
    let local = String::new();
    heap.alloc(local.as_str());
}
