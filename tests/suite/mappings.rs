//! The kernel limits how many memory mappings a process has, and a new thread needs some.

#![cfg(target_os = "linux")]

use std::{fs, ptr};

use gpugc::sim::Simulator;
use gpugc::{Backend, Builder, Runtime};

use crate::process::alone;
use crate::support::MIB;

const PINS: usize = 2000;

fn mappings() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

fn is_in_memory(page: u64) -> bool {
    let mut state = 0;
    // SAFETY: the kernel checks the address, and writes one byte for the one page.
    let status =
        unsafe { libc::mincore(ptr::without_provenance_mut(page as usize), 1, &mut state) };
    status == 0 && state & 1 == 1
}

/// Pins every other page, and gives back those between.
fn scatter_pins(builder: Builder) {
    let rt = builder.environment(false).budget(1024 * MIB).page_size(4096).build().unwrap();
    let (stream, page, before) = (rt.stream().unwrap(), rt.stats().page_bytes, mappings());
    let filled = || {
        let array = rt.alloc::<u8>(page, &stream).unwrap();
        array.copy_from(&vec![7; page], &stream).unwrap();
        (array.pin(&stream).unwrap(), array)
    };
    let (kept, dropped): (Vec<_>, Vec<_>) = (0..PINS).map(|_| (filled(), filled())).unzip();
    stream.synchronize().unwrap();
    let holes: Vec<_> = dropped.into_iter().map(|(pin, _)| pin.address()).collect();
    assert!(holes.iter().all(|&hole| is_in_memory(hole)));

    assert_eq!(rt.purge_nursery().unwrap(), PINS * page);
    assert!(!holes.iter().any(|&hole| is_in_memory(hole)));
    assert!(mappings() < before + 100, "from {before} mappings to {}", mappings());

    let again: Vec<_> = (0..PINS).map(|_| filled()).collect();
    assert!(mappings() < before + 100, "from {before} mappings to {}", mappings());
    for (_, array) in kept.iter().chain(&again) {
        assert!(array.to_vec(&stream).unwrap() == vec![7; page]);
    }
}

#[test]
fn scattered_pins_take_few_mappings_on_the_host() {
    alone(|| scatter_pins(Runtime::builder().backend(Backend::Host)));
}

#[test]
fn scattered_pins_take_few_mappings_on_the_simulator() {
    let simulator = || Simulator::builder().granularity(4096).build().unwrap();
    alone(|| scatter_pins(Runtime::builder().simulator(&simulator())));
}
