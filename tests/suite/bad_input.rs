//! Each mistake gives its own error, and the runtime goes on working.

use std::time::Duration;

use gpugc::sim::Call;
use gpugc::{Backend, Builder, Error, Runtime};

use crate::process::{again, role, succeed};
use crate::support::{self, MIB, Rig, mib};

cases! {
    an_empty_array_needs_no_driver_call,
    each_mistake_has_its_own_error,
    another_runtimes_things_are_refused,
    a_request_above_the_budget_and_the_spill_limit_fails_at_once,
}

fn an_empty_array_needs_no_driver_call(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let stream = rig.stream();
    let calls = || rig.simulator.as_ref().map(|simulator| simulator.calls(Call::Any));
    let before = calls();
    for array in [rig.rt.zeros::<u32>(0, &stream), rig.rt.array(vec![])].map(Result::unwrap) {
        array.copy_from(&[], &stream).unwrap();
        array.prefetch(&stream).unwrap();
        array.upload(&mut rig.rt.staging(0).unwrap(), &stream).unwrap().wait().unwrap();
        assert_eq!(array.to_vec(&stream).unwrap(), [0; 0]);
        assert_eq!(
            (array.write(&stream).unwrap().len(), array.pin(&stream).unwrap().address()),
            (0, 0)
        );
    }
    assert_eq!(rig.rt.alloc::<()>(5, &stream).unwrap().to_vec(&stream).unwrap(), [(); 5]);
    assert_eq!((calls(), rig.rt.stats().driver_allocations), (before, 0));
}

fn each_mistake_has_its_own_error(backend: Backend) {
    let rig = Rig::with_budget(backend, 8 * MIB);
    let (rt, stream) = (&rig.rt, rig.stream());
    let array = rig.filled(10, 1, &stream).unwrap();
    assert!(matches!(rt.alloc::<u64>(usize::MAX / 4, &stream), Err(Error::SizeOverflow { .. })));
    assert!(matches!(rt.alloc::<u8>(usize::MAX, &stream), Err(Error::SizeOverflow { .. })));
    assert!(matches!(rt.staging::<u16>(usize::MAX / 2), Err(Error::SizeOverflow { .. })));
    assert!(matches!(
        rt.staging::<u8>(1 << 60),
        Err(Error::OutOfHostMemory { .. } | Error::Driver { .. })
    ));
    assert!(matches!(array.slice(5..11), Err(Error::OutOfBounds { end: 11, len: 10, .. })));
    assert!(matches!(array.slice(array.len() - 1..2), Err(Error::OutOfBounds { .. })));
    assert!(matches!(array.slice(..=usize::MAX), Err(Error::OutOfBounds { .. })));
    let wrong_length = array.copy_from(&[0; 9], &stream);
    assert!(matches!(wrong_length, Err(Error::LengthMismatch { from: 9, to: 10, .. })));
    assert!(matches!(array.copy_to(&mut [0; 11], &stream), Err(Error::LengthMismatch { .. })));
    let wrong_buffer = array.download(&mut rt.staging(3).unwrap(), &stream);
    assert!(matches!(wrong_buffer, Err(Error::LengthMismatch { .. })));
    assert!(matches!(array.cast::<[u8; 3]>(), Err(Error::BadElement { .. })));
    assert!(matches!(array.cast::<()>(), Err(Error::BadElement { .. })));
    assert!(matches!(array.slice(1..3).unwrap().cast::<u64>(), Err(Error::BadElement { .. })));
    let guard = array.read(&stream).unwrap();
    let wrong_backend =
        if backend == Backend::Cuda { guard.host().err() } else { guard.cuda().err() };
    assert!(matches!(wrong_backend, Some(Error::Unsupported(_))));
    drop(guard);
    if backend != Backend::Host {
        let launched = rig.fill(&mut array.write(&stream).unwrap(), 2, &rig.stream());
        assert!(matches!(launched, Err(Error::WrongStream)));
    }
    rig.check(&array, 1, &stream);
}

fn another_runtimes_things_are_refused(backend: Backend) {
    let (ours, theirs) = (Rig::with_budget(backend, 8 * MIB), Rig::with_budget(backend, 8 * MIB));
    let (stream, foreign) = (ours.stream(), theirs.stream());
    let (array, other) =
        (ours.filled(4, 1, &stream).unwrap(), theirs.filled(4, 2, &foreign).unwrap());
    for error in [
        ours.rt.alloc::<u8>(0, &foreign).err(),
        array.read(&foreign).err(),
        array.pin(&foreign).err(),
        array.to_vec(&foreign).err(),
        array.copy_from_array(&other, &foreign).err(),
        array.upload(&mut ours.rt.staging(4).unwrap(), &foreign).err(),
    ] {
        assert!(matches!(error, Some(Error::Foreign(_))), "{error:?}");
    }
    ours.check(&array, 1, &stream);
}

fn a_request_above_the_budget_and_the_spill_limit_fails_at_once(backend: Backend) {
    let rig = Rig::new(backend, |builder| builder.budget(8 * MIB).spill_limit(8 * MIB));
    let (stream, heap) = (rig.stream(), gpugc::Heap::new());
    let _attached = rig.rt.attach(&heap);
    let kept = rig.filled(mib(1), 1, &stream).unwrap();
    let before = rig.rt.stats();
    for bytes in [8 * MIB + 1, isize::MAX as usize] {
        let error = rig.rt.alloc::<u8>(bytes, &stream).unwrap_err();
        assert!(matches!(error, Error::OutOfMemory(_)));
        assert!(error.to_string().contains("more than the whole budget of 8.00 MiB"), "{error}");
    }
    assert_eq!(rig.rt.stats(), before);
    let too_large = rig.rt.array(support::pattern(mib(9), 2)).unwrap();
    assert!(matches!(too_large.read(&stream), Err(Error::OutOfMemory(_))));
    rig.check(&too_large, 2, &stream);
    rig.check(&rig.filled(mib(8), 3, &stream).unwrap(), 3, &stream);
    rig.check(&kept, 1, &stream);
}

#[test]
fn a_bad_setting_is_named() {
    let host = || Runtime::builder().environment(false).backend(Backend::Host);
    let settings: [(&str, Builder); 4] = [
        ("budget", host().budget(0)),
        ("budget", host().backend(Backend::Sim).budget(MIB)),
        ("page_size", host().page_size(3 * MIB)),
        ("idle_trim", host().idle_trim(Duration::ZERO)),
    ];
    for (expected, builder) in settings {
        assert!(matches!(builder.build(), Err(Error::BadSetting { name, .. }) if name == expected));
    }
    assert!(matches!("opencl".parse::<Backend>(), Err(Error::BadSetting { .. })));
    let huge = host().budget(usize::MAX).headroom(0).patience(Duration::MAX).build().unwrap();
    assert_eq!(huge.zeros::<u8>(1, &huge.stream().unwrap()).unwrap().len(), 1);
}

#[test]
fn auto_says_what_it_chose_and_cuda_says_what_is_missing() {
    let builder = || Runtime::builder().environment(false);
    let auto = builder().build().unwrap();
    match builder().backend(Backend::Cuda).build() {
        Ok(_) => assert_eq!((auto.backend(), auto.fallback_reason()), (Backend::Cuda, None)),
        Err(Error::Unavailable(cause)) => {
            assert_eq!((auto.backend(), auto.fallback_reason()), (Backend::Host, Some(&*cause)));
        }
        Err(error) => panic!("{error}"),
    }
    assert!(matches!(
        builder().backend(Backend::Cuda).device(999).build(),
        Err(Error::Unavailable(_))
    ));
}

#[test]
fn the_environment_overrides_the_builder() {
    let builder = || Runtime::builder().backend(Backend::Host).budget(MIB);
    match role().as_deref() {
        None => {
            let good =
                [("GPUGC_BACKEND", "Sim"), ("GPUGC_BUDGET", "1.5 GiB"), ("GPUGC_STRESS", "1")];
            succeed(again("good").envs(good));
            for (name, _) in good {
                succeed(again(name).envs(good).env(name, "lots"));
            }
        }
        Some("good") => {
            let (rt, heap) = (builder().build().unwrap(), gpugc::Heap::new());
            let _attached = rt.attach(&heap);
            rt.array(vec![0]).unwrap();
            let stats = rt.stats();
            assert_eq!(
                (rt.backend(), stats.budget_bytes, stats.full_collections),
                (Backend::Sim, 1536 * MIB, 1)
            );
            assert_eq!(builder().environment(false).build().unwrap().backend(), Backend::Host);
        }
        Some(variable) => {
            let message = builder().build().unwrap_err().to_string();
            assert!(message.contains(variable) && message.contains("\"lots\""), "{message}");
        }
    }
}
