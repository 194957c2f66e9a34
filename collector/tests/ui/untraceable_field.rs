use gpugc_collector::{Gc, Trace};
use std::rc::Rc;

struct Opaque;

#[derive(Trace)]
struct Object {
    opaque: Opaque,
    shared: Rc<Gc<Object>>,
}

fn main() {}
