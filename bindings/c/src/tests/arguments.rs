//! Settings, bad arguments other than handles, and the message.

use std::ffi::CString;

use super::*;

const INVALID: gpugc_status = GPUGC_ERROR_INVALID_ARGUMENT;

on_both_back_ends! {
    null_pointers_are_refused_and_nothing_is_made
    unknown_constants_are_refused
    impossible_sizes_and_ranges_are_refused
    the_largest_settings_are_safe
    settings_reach_the_runtime
}

fn null_pointers_are_refused_and_nothing_is_made(backend: gpugc_backend) {
    let device @ Device { runtime, stream } = &Device::new(backend);
    let (runtime, stream, array) = (*runtime, *stream, zeros(*stream, 256).unwrap());
    let (mut word, mut address) = (0, null_mut());
    let (word, address, read) = (&raw mut word, &raw mut address, GPUGC_READ);
    let statuses = unsafe {
        [
            gpugc_runtime_create(&settings(backend, MIB), null_mut()),
            gpugc_stream_create(runtime, null_mut()),
            gpugc_stream_adopt(runtime, null_mut(), None, null_mut(), null_mut()),
            gpugc_stream_raw(stream, null_mut()),
            gpugc_array_alloc(stream, 1, null_mut()),
            gpugc_array_zeros(stream, 1, null_mut()),
            gpugc_array_from_host(runtime, null(), 1, word),
            gpugc_array_from_host(runtime, word.cast(), 1, null_mut()),
            gpugc_array_copy_in(stream, array, 0, null(), 1),
            gpugc_array_copy_out(stream, array, 0, null_mut(), 1),
            gpugc_array_size(array, null_mut()),
            gpugc_array_set_label(array, null()),
            gpugc_acquire(stream, array, read, null_mut(), word),
            gpugc_acquire(stream, array, read, address, null_mut()),
            gpugc_acquire_all(stream, 1, null(), &read, address, word),
            gpugc_acquire_all(stream, 1, &array, null(), address, word),
            gpugc_block_alloc(stream, 1, null_mut(), word),
            gpugc_block_alloc(stream, 1, address, null_mut()),
            gpugc_hook_attach(runtime, GPUGC_ANY_THREAD, None, None, null_mut(), word),
            gpugc_get_info(runtime, null_mut()),
            gpugc_get_stats(runtime, null_mut()),
            gpugc_report(runtime, GPUGC_TEXT, null_mut()),
        ]
    };
    assert_eq!(statuses, statuses.map(|_| INVALID));
    assert_error_says("`text` is null");
    ok(gpugc_array_destroy(array));
    ok(unsafe { gpugc_purge_nursery(runtime, null_mut()) });
    assert_eq!((device.stats().allocations, device.stats().reserved_bytes), (1, 0));
}

fn unknown_constants_are_refused(backend: gpugc_backend) {
    let device = Device::new(backend);
    let array = alloc(device.stream, 1).unwrap();
    for unknown in [0, 4, u32::MAX] {
        assert_eq!(acquire(device.stream, array, unknown), Err(INVALID));
        assert_eq!(attach(device.runtime, unknown, |_, _| ()), Err(INVALID));
        assert_eq!(report(device.runtime, unknown), Err(INVALID));
        assert_eq!(create(&settings(unknown.max(4), MIB)), Err(INVALID));
    }
    ok(gpugc_array_destroy(array));
}

fn impossible_sizes_and_ranges_are_refused(backend: gpugc_backend) {
    let Device { runtime, stream } = &Device::new(backend);
    let (runtime, stream) = (*runtime, *stream);
    let largest = isize::MAX as usize;
    for (bytes, status) in [
        (usize::MAX, INVALID),
        (largest + 1, INVALID),
        (largest, GPUGC_ERROR_OUT_OF_MEMORY),
        (17 * MIB, GPUGC_ERROR_OUT_OF_MEMORY),
    ] {
        assert_eq!([alloc(stream, bytes), zeros(stream, bytes)], [Err(status); 2]);
        assert_eq!(block(stream, bytes), Err(status));
    }
    assert_error_says("budget of 16.00 MiB");

    let mut word = 0u64;
    let word = &raw mut word;
    let from_host =
        |bytes| given(|out| unsafe { gpugc_array_from_host(runtime, word.cast(), bytes, out) });
    assert_eq!(from_host(usize::MAX), Err(INVALID));
    assert_eq!(from_host(largest), Err(GPUGC_ERROR_OUT_OF_HOST_MEMORY));
    let countless =
        unsafe { gpugc_acquire_all(stream, usize::MAX, word, word.cast(), word.cast(), word) };
    assert_eq!(countless, INVALID);

    let array = zeros(stream, 8).unwrap();
    for (offset, bytes) in [(0, 9), (8, 1), (9, 0), (usize::MAX, 2), (2, usize::MAX)] {
        assert_eq!(
            unsafe { gpugc_array_copy_in(stream, array, offset, word.cast(), bytes) },
            INVALID
        );
        assert_eq!(
            unsafe { gpugc_array_copy_out(stream, array, offset, word.cast(), bytes) },
            INVALID
        );
        assert_error_says("out of bounds");
    }
    assert_eq!(contents(stream, array), Ok(vec![0; 8]));
    ok(gpugc_array_destroy(array));
}

fn the_largest_settings_are_safe(backend: gpugc_backend) {
    let (most, longest) = (usize::MAX, u64::MAX);
    let plain = settings(backend, 4 * MIB);
    let patient = gpugc_settings { patience_ms: longest, idle_trim_ms: longest, ..plain };
    let unlimited =
        gpugc_settings { spill_limit: most, nursery_limit: most, ..settings(backend, most) };
    for settings in [patient, unlimited] {
        let device = Device::with(settings);
        ok(gpugc_array_destroy(zeros(device.stream, MIB).unwrap()));
    }
    assert_eq!(create(&gpugc_settings { page_size: most, ..plain }), Err(INVALID));
    assert_error_says("page_size");

    // An endless wait for another thread's lease, which ends after a while.
    let Device { stream, .. } = &Device::with(patient);
    let array = alloc(*stream, 4 * MIB).unwrap();
    let (lease, _) = acquire(*stream, array, GPUGC_READ).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| ok(gpugc_array_destroy(alloc(*stream, MIB).unwrap())));
        std::thread::sleep(std::time::Duration::from_millis(20));
        ok(gpugc_release(lease));
    });
    ok(gpugc_array_destroy(array));
}

fn settings_reach_the_runtime(backend: gpugc_backend) {
    let log = std::env::temp_dir().join(format!("gpugc-c-{}-{backend}.csv", std::process::id()));
    let log_file = CString::new(log.to_str().unwrap()).unwrap();
    let plain = settings(backend, 8 * MIB);
    let device = Device::with(gpugc_settings {
        page_size: 4 * MIB,
        nursery_limit: 1,
        spill_limit: 1,
        log_file: log_file.as_ptr(),
        ..plain
    });
    let whole = zeros(device.stream, 8 * MIB).unwrap();
    assert_eq!(alloc(device.stream, 1), Err(GPUGC_ERROR_OUT_OF_MEMORY));
    ok(gpugc_array_destroy(whole));
    let stats = device.stats();
    assert_eq!((stats.budget_bytes, stats.page_bytes, stats.nursery_bytes), (8 * MIB, 4 * MIB, 0));
    drop(device);
    assert!(std::fs::read_to_string(&log).unwrap().contains(",allocate,"));
    std::fs::remove_file(log).unwrap();

    let stressed = Device::with(gpugc_settings { flags: plain.flags | GPUGC_FLAG_STRESS, ..plain });
    let hook = attach(stressed.runtime, GPUGC_THIS_THREAD, |_, _| ()).unwrap();
    ok(gpugc_array_destroy(alloc(stressed.stream, 1).unwrap()));
    assert!(stressed.stats().full_collections > 0);
    ok(gpugc_hook_detach(hook));
}

fn info(runtime: gpugc_runtime) -> (gpugc_backend, String, String) {
    let mut info = gpugc_info { size: size_of::<gpugc_info>(), ..zeroed() };
    ok(unsafe { gpugc_get_info(runtime, &mut info) });
    let text = |start| unsafe { CStr::from_ptr(start) }.to_str().unwrap().into();
    (info.backend, text(info.device_name.as_ptr()), text(info.fallback_reason.as_ptr()))
}

#[test]
fn the_info_names_the_device_and_explains_a_fallback() {
    let simulated = Device::new(GPUGC_BACKEND_SIM);
    assert_eq!(
        info(simulated.runtime),
        (GPUGC_BACKEND_SIM, "simulated device 0".into(), "".into())
    );

    let absent = |backend| gpugc_settings { device: u32::MAX, ..settings(backend, MIB) };
    assert_eq!(create(&absent(GPUGC_BACKEND_CUDA)), Err(GPUGC_ERROR_UNAVAILABLE));
    let (backend, _, reason) = info(Device::with(absent(GPUGC_BACKEND_AUTO)).runtime);
    assert!(backend == GPUGC_BACKEND_HOST && !reason.is_empty());
    assert_error_says(&reason);
}

#[test]
fn null_settings_are_the_defaults() {
    let of_zeros = Device::with(gpugc_settings { size: size_of::<gpugc_settings>(), ..zeroed() });
    let (of_null, of_rust) =
        (Device::of(create(null()).unwrap()), Runtime::builder().build().unwrap());
    for stats in [of_zeros.stats(), of_null.stats()] {
        assert_eq!(stats.budget_bytes, of_rust.stats().budget_bytes);
        assert_eq!(stats.page_bytes, of_rust.stats().page_bytes);
    }
}

#[test]
fn each_thread_keeps_its_latest_failure() {
    gpugc_array_destroy(0);
    drop(Device::new(GPUGC_BACKEND_HOST));
    on_another_thread(|| {
        assert_eq!(last_error(), "");
        gpugc_release(0);
        assert_eq!(last_error(), "the lease handle 0x0 is null");
    });
    assert_eq!(last_error(), "the array handle 0x0 is null");
}

#[test]
fn a_long_message_is_cut_between_characters() {
    for start in ["", "a"] {
        let message = format!("{start}{}", "é".repeat(5000));
        status::call(|| Err(status::Failure::invalid(&message)));
        assert!(last_error().len() > 2000 && message.starts_with(&last_error()));
    }
}

#[test]
fn a_panic_becomes_a_status() {
    assert_eq!(status::call(|| panic!("plain")), GPUGC_ERROR_INTERNAL);
    assert_eq!(last_error(), "gpugc panicked: plain");
    let number = std::hint::black_box(7);
    assert_eq!(status::call(|| panic!("number {number}")), GPUGC_ERROR_INTERNAL);
    assert_error_says("number 7");
}

#[test]
fn the_policy_is_a_flag_and_follows_announcements() {
    let loaded = |flags, announce: bool| {
        let plain = settings(GPUGC_BACKEND_HOST, 8 * MIB);
        let device = Device::with(gpugc_settings { flags: plain.flags | flags, ..plain });
        let arrays = [(); 10].map(|()| zeros(device.stream, MIB).unwrap());
        for (first, &array) in (0..).zip(&arrays).filter(|_| announce) {
            let steps = [0, 1, 2, 3, 4, 5].map(|pass| first + 10 * pass);
            ok(unsafe { gpugc_array_announce(array, steps.len(), steps.as_ptr()) });
        }
        for array in arrays.repeat(6) {
            let (mut address, mut lease) = (std::ptr::null_mut(), 0);
            ok(unsafe {
                gpugc_acquire_all(device.stream, 1, &array, &GPUGC_READ, &mut address, &mut lease)
            });
            ok(gpugc_release(lease));
        }
        let null = unsafe { gpugc_array_announce(arrays[0], 1, std::ptr::null()) };
        assert_eq!(null, GPUGC_ERROR_INVALID_ARGUMENT);
        let stats = device.stats();
        assert!(stats.working_set_bytes >= 10 * MIB, "{stats:?}");
        arrays.into_iter().for_each(|array| ok(gpugc_array_destroy(array)));
        stats.loaded_bytes / MIB
    };
    assert_eq!(loaded(GPUGC_FLAG_EVICT_LRU, true), 60);
    let (learned, announced) = (loaded(0, false), loaded(0, true));
    assert!(announced < learned && learned < 40, "{announced} and {learned}");
}
