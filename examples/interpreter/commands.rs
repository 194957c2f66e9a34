//! The commands that show and manage memory.

use gpugc::{Bytes, Gc};

use crate::error::Fallible;
use crate::eval::Interpreter;
use crate::value::Env;
use crate::vector::Vector;

pub(crate) const HELP: &str = "\
let x = [1, 2, 3]      also iota(n), zeros(n), fill(n, value), i32(x), f32(x), f64(x)
x * 2 + x              + - * / % == != < <= > >= min(a, b) max(a, b), on each element
sum(x)  min(x)  max(x)  len(x)  print(a, b)
x[0]  x[1..]           an element, a view
x += 1  x[..2] = 0     in place, unless something else shares x
fn f(a) { a + 1 }      also fn(a) { .. } as a value
if a { .. } else { .. }    while a { .. }    for i in 0..n { .. }    and  or  not
:gc       collect cycles, compact, and give memory back to the driver
:purge    give dead blocks back to the driver
:free x   free the device memory of the array x now
:why x    show what keeps the array x alive
:mem      show the memory in use
:help     show this
:quit     leave, as Ctrl-D does";

pub(crate) fn gc(vm: &Interpreter) -> Fallible<String> {
    let report = vm.device.rt.perform_gc()?;
    let (objects, collected) = (report.freed_objects, Bytes(report.collected_bytes));
    let (moved, returned) = (Bytes(report.moved_bytes), Bytes(report.returned_bytes));
    Ok(format!(
        "environments freed {objects}, arrays freed {collected}, moved {moved}, returned {returned}"
    ))
}

pub(crate) fn purge(vm: &Interpreter) -> Fallible<String> {
    Ok(format!("returned {}", Bytes(vm.device.rt.purge_nursery()?)))
}

/// The runtime knows types and fields. Variables' names are keys in a map, which only we can read.
pub(crate) fn why(vm: &Interpreter, array: &Vector, env: &Gc<Env>) -> String {
    let names = Env::names_of(env, array).join(", ");
    format!("{}\nvariables: {names}", vm.device.rt.why(&array.bytes))
}

pub(crate) fn mem(vm: &Interpreter) -> String {
    let stats = vm.device.rt.stats();
    let (live, nursery) = (Bytes(stats.live_bytes), Bytes(stats.nursery_bytes));
    let (reserved, peak) = (Bytes(stats.reserved_bytes), Bytes(stats.peak_reserved_bytes));
    let (budget, spilled) = (Bytes(stats.budget_bytes), Bytes(stats.spilled_bytes));
    let (moved, evicted) = (Bytes(stats.moved_bytes), Bytes(stats.evicted_bytes));
    let (allocations, hits) = (stats.allocations, stats.nursery_hits);
    let (young, full) = (stats.young_collections, stats.full_collections);
    format!(
        "live {live}, nursery {nursery}, spilled to the host {spilled}\n\
         reserved {reserved}, at most {peak}, of a budget of {budget}\n\
         allocations {allocations}, from the nursery {hits}, moved {moved}, evicted {evicted}\n\
         collections by the runtime: {young} young, {full} full"
    )
}
