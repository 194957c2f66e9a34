//! Shows that gpugc's young pause does not grow with the old heap.

use std::time::Duration;

use gpugc_collector::{Gc, GcCell, Heap, Trace};

#[derive(Trace)]
struct Node(GcCell<Option<Gc<Node>>>);

pub fn report() {
    println!("Pauses of gpugc in µs. Each later young collection frees 2,000 dead cycles.\n");
    println!("| live objects | first young | later, median | later, longest of 1,000 | full |");
    println!("|---|---|---|---|---|");
    for live in [10_000, 1_000_000, 10_000_000] {
        let heap = Heap::new();
        let node = |next| heap.alloc(Node(GcCell::new(next)));
        // The worst case: each object has lost a handle, and a young one points to them all.
        let objects = (0..live).map(|_| node(None).clone());
        let all = heap.alloc(objects.collect::<Vec<_>>()).clone();
        let first = heap.collect_young().pause;

        let churn = |_| {
            heap.without_collection(|| {
                for _ in 0..2_000 {
                    let first = node(None);
                    *first.0.borrow_mut() = Some(node(Some(first.clone())));
                }
            });
            heap.collect_young().pause
        };
        let mut later: Vec<_> = (0..1_000).map(churn).collect();
        later.sort();

        let pauses = [first, later[500], later[999], heap.collect().pause];
        let cells = pauses.map(|pause: Duration| pause.as_micros().to_string());
        println!("| {} | {} |", all.len(), cells.join(" | "));
    }
}
