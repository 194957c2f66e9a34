//! What compiled callers depend on. Later versions may add to these figures, and change none.

use memoffset::offset_of;

use super::*;

/// Checks each field's offset, and that the fields fill the struct with no padding.
macro_rules! assert_layout {
    ($struct:ident, $size:literal: $($field:ident $offset:literal)+) => {
        $(assert_eq!(offset_of!($struct, $field), $offset, stringify!($field));)+
        let $struct { $($field),+ } = zeroed();
        assert_eq!(0 $(+ size_of_val(&$field))+, $size);
        assert_eq!(size_of::<$struct>(), $size);
    };
}

#[test]
fn structs_keep_their_layout() {
    assert_layout!(gpugc_settings, 88:
        size 0 backend 8 device 12 flags 16 budget 24 spill_limit 32 headroom 40 nursery_limit 48
        page_size 56 patience_ms 64 idle_trim_ms 72 log_file 80);
    assert_layout!(gpugc_info, 784: size 0 backend 8 device 12 device_name 16 fallback_reason 272);
    assert_layout!(gpugc_stats, 192:
        size 0 live_bytes 8 nursery_bytes 16 free_bytes 24 reserved_bytes 32 peak_reserved_bytes 40
        budget_bytes 48 page_bytes 56 spilled_bytes 64 pinned_host_bytes 72 moved_bytes 80
        evicted_bytes 88 loaded_bytes 96 allocations 104 nursery_hits 112 driver_allocations 120
        host_waits 128 young_collections 136 full_collections 144 cleanup_errors 152
        pageable_host_bytes 160 prefetched_bytes 168 written_back_bytes 176 working_set_bytes 184);
}

#[test]
fn the_version_is_the_package_s() {
    let parts = env!("CARGO_PKG_VERSION").split(['.', '-']).take(3);
    assert_eq!(
        gpugc_version(),
        parts.fold(0, |sum, part| sum * 1000 + part.parse::<u32>().unwrap())
    );
}

#[test]
fn each_status_has_the_header_s_name() {
    let name = |status| unsafe { CStr::from_ptr(gpugc_status_name(status)) }.to_str().unwrap();
    let mut count = 0;
    for line in include_str!("../../include/gpugc.h").lines() {
        if let ["#define", defined, value] = line.split(' ').collect::<Vec<_>>()[..]
            && (defined == "GPUGC_OK" || defined.starts_with("GPUGC_ERROR_"))
        {
            assert_eq!(name(value.parse().unwrap()), defined);
            count += 1;
        }
    }
    assert!(count > GPUGC_ERROR_INTERNAL);
    assert_eq!([count, -1, i32::MIN, i32::MAX].map(name), ["unknown"; 4]);
}

#[repr(C)]
struct Newer<T> {
    known: T,
    added: [u64; 2],
}

#[test]
fn an_older_caller_s_settings_end_at_their_size() {
    let size = offset_of!(gpugc_settings, spill_limit);
    let garbage = std::ptr::dangling();
    let older = gpugc_settings {
        size,
        page_size: 3,
        log_file: garbage,
        ..settings(GPUGC_BACKEND_HOST, MIB)
    };
    assert_eq!(Device::with(older).stats().budget_bytes, MIB);
}

#[test]
fn a_newer_caller_s_settings_work_unless_they_use_what_is_new() {
    let size = size_of::<Newer<gpugc_settings>>();
    let known = gpugc_settings { size, ..settings(GPUGC_BACKEND_HOST, MIB) };
    let create = |newer: Newer<_>| create((&raw const newer).cast());
    assert_eq!(
        Device::of(create(Newer { known, added: [0, 0] }).unwrap()).stats().budget_bytes,
        MIB
    );
    assert_eq!(create(Newer { known, added: [0, 1] }), Err(GPUGC_ERROR_UNSUPPORTED));
    assert_error_says("no field at offset");
    let known = gpugc_settings { flags: 1 << 40, ..known };
    assert_eq!(create(Newer { known, added: [0, 0] }), Err(GPUGC_ERROR_UNSUPPORTED));
    assert_error_says("no flag 0x10000000000");
}

#[test]
fn results_stop_at_the_caller_s_size_and_say_how_much_was_filled() {
    let device = Device::new(GPUGC_BACKEND_HOST);
    let array = alloc(device.stream, 512).unwrap();

    let mut older = [16, 7, 7];
    ok(unsafe { gpugc_get_stats(device.runtime, (&raw mut older).cast()) });
    assert_eq!(older, [16usize, 512, 7]);

    let known = gpugc_stats { size: size_of::<Newer<gpugc_stats>>(), ..zeroed() };
    let mut newer = Newer { known, added: [7, 7] };
    ok(unsafe { gpugc_get_stats(device.runtime, (&raw mut newer).cast()) });
    assert_eq!((newer.known.size, newer.known.live_bytes), (size_of::<gpugc_stats>(), 512));
    assert_eq!(newer.added, [0, 0]);
    ok(gpugc_array_destroy(array));
}

#[test]
fn a_failure_zeroes_the_results_and_keeps_their_size() {
    let (mut stats, mut info) = ([24usize, 7, 7, 7], [24usize, 7, 7, 7]);
    let statuses = unsafe {
        [gpugc_get_stats(0, (&raw mut stats).cast()), gpugc_get_info(0, (&raw mut info).cast())]
    };
    assert_eq!((statuses, [stats, info]), ([GPUGC_ERROR_BAD_HANDLE; 2], [[24, 0, 0, 7]; 2]));
}

#[test]
fn a_size_that_cannot_be_is_refused() {
    let device = Device::new(GPUGC_BACKEND_HOST);
    for size in [0, 4, 12, 4104, usize::MAX] {
        let settings = gpugc_settings { size, ..zeroed() };
        let (mut stats, mut info) =
            (gpugc_stats { size, ..zeroed() }, gpugc_info { size, ..zeroed() });
        assert_eq!(create(&settings), Err(GPUGC_ERROR_INVALID_ARGUMENT));
        assert_eq!(
            unsafe { gpugc_get_info(device.runtime, &mut info) },
            GPUGC_ERROR_INVALID_ARGUMENT
        );
        assert_eq!(
            unsafe { gpugc_get_stats(device.runtime, &mut stats) },
            GPUGC_ERROR_INVALID_ARGUMENT
        );
        assert_error_says("`stats->size`");
    }
}

#[test]
fn pointers_need_no_alignment() {
    let mut words = [0u64; 32];
    let odd = unsafe { words.as_mut_ptr().byte_add(1) };
    unsafe { odd.cast::<gpugc_settings>().write_unaligned(settings(GPUGC_BACKEND_HOST, MIB)) };
    let device = Device::of(create(odd.cast()).unwrap());
    unsafe {
        ok(gpugc_array_alloc(device.stream, 256, odd));
        odd.add(1).cast::<u32>().write_unaligned(GPUGC_READ);
        ok(gpugc_acquire_all(
            device.stream,
            1,
            odd,
            odd.add(1).cast(),
            odd.add(2).cast(),
            odd.add(3),
        ));
        ok(gpugc_release(odd.add(3).read_unaligned()));
        ok(gpugc_array_destroy(odd.read_unaligned()));
        odd.write_unaligned(24);
        ok(gpugc_get_stats(device.runtime, odd.cast()));
        assert_eq!(odd.add(2).read_unaligned(), 256);
    }
}
