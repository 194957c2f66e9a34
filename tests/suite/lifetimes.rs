//! Streams, runtimes and handles that end in awkward places. Each of these broke a real system.

use std::cell::RefCell;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use gpugc::sim::{Simulator, Usage};
use gpugc::{Backend, Error, Heap, Runtime, Stream};

use crate::process::{Footprint, alone};
use crate::support::{Adopted, KIB, MIB, Rig, mib, tie};

cases! {
    a_destroyed_streams_block_is_reused_only_behind_its_work,
    the_per_thread_stream_is_a_different_stream_on_each_thread,
    the_per_thread_stream_serves_more_threads_than_it_remembers,
    short_lived_streams_leave_memory_flat,
    a_thread_that_never_touched_the_device_can_drop_everything,
    a_thousand_runtimes_leave_memory_and_threads_flat,
    handles_outlive_the_runtimes_handle,
    handles_sit_in_statics_and_thread_locals_at_exit,
    handles_drop_in_a_forked_child,
}
cases! { [sim, cuda] after_a_kernel_faults_calls_return_it_and_drops_stay_quiet }

/// The budget holds one block, so each round has to reuse the one that is still being written.
fn a_destroyed_streams_block_is_reused_only_behind_its_work(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let slow = rig.clone().slow(200);
    let adopted = [Adopted::New, Adopted::Raw, Adopted::Legacy, Adopted::PerThread];
    for kind in adopted.map(Some).into_iter().chain([None]) {
        for round in 0..1000 {
            let doomed = kind.map_or_else(|| rig.stream(), |kind| rig.adopted(kind).unwrap());
            let array = rig.rt.alloc::<u32>(mib(2), &doomed).unwrap().slice(..256).unwrap();
            slow.fill(&mut array.write(&doomed).unwrap(), !round, &doomed).unwrap();
            drop((array, doomed));
            let next = rig.stream();
            let array = rig.rt.alloc::<u32>(mib(2), &next).unwrap().slice(..256).unwrap();
            rig.fill(&mut array.write(&next).unwrap(), round, &next).unwrap();
            slow.fill(&mut array.slice(255..).unwrap().write(&next).unwrap(), 0, &next).unwrap();
            rig.check(&array.slice(..255).unwrap(), round, &next);
        }
    }
    drop(slow);
    rig.finish();
}

fn the_per_thread_stream_is_a_different_stream_on_each_thread(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.adopted(Adopted::PerThread).unwrap();
    let ((to_other, from_main), (to_main, from_other)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|scope| {
        let (slow, stream) = (rig.clone().slow(200), &stream);
        scope.spawn(move || {
            for round in from_main {
                let array = slow.filled(256, round, stream).unwrap();
                drop(slow.filled(512, !round, stream).unwrap());
                to_main.send((array.pin(stream).unwrap(), array)).unwrap();
            }
        });
        for round in 0..1000 {
            to_other.send(round).unwrap();
            let (pin, theirs) = from_other.recv().unwrap();
            drop(pin);
            let ours = rig.filled(512, round, stream).unwrap();
            rig.check(&theirs, round, stream);
            rig.check(&ours, round, stream);
        }
        drop(to_other);
    });
    drop(stream);
    rig.finish();
}

fn short_lived_streams_leave_memory_flat(backend: Backend) {
    alone(|| {
        let rig = Rig::with_budget(backend, 8 * MIB);
        let churn = |streams| {
            (0..streams).for_each(|seed| drop(rig.filled(KIB, seed, &rig.stream()).unwrap()))
        };
        churn(10_000);
        let (host, reserved) = (Footprint::now(), rig.rt.stats().reserved_bytes);
        churn(100_000);
        host.assert_flat();
        assert_eq!(rig.rt.stats().reserved_bytes, reserved);
        if let Some(usage) = rig.simulator.as_ref().map(|simulator| simulator.usage(0)) {
            assert!(usage.streams == 3 && usage.events < 4000, "{usage:?}");
        }
        rig.finish();
    });
}

/// One of each handle, with work still queued.
fn every_handle(rig: &Rig) -> impl Send + use<> {
    let (stream, adopted) = (rig.stream(), rig.adopted(Adopted::New).unwrap());
    let [array, spilled] = [1, 2].map(|seed| rig.filled(mib(1), seed, &stream).unwrap());
    assert!(spilled.evict().unwrap());
    let mut staging = rig.rt.staging(mib(1)).unwrap();
    let ticket = array.download(&mut staging, &adopted).unwrap();
    let graph = stream.capture(|| rig.step(&mut array.write(&stream)?, &stream)).ok();
    (
        array.pin(&adopted).unwrap(),
        array.downgrade(),
        stream,
        array,
        spilled,
        staging,
        ticket,
        graph,
        adopted,
    )
}

fn a_thread_that_never_touched_the_device_can_drop_everything(backend: Backend) {
    let witness = Rig::with_budget(backend, 8 * MIB);
    let round = || {
        let rig = Rig::with_budget(backend, 8 * MIB).slow(1000);
        let (handles, simulator) = (every_handle(&rig), rig.simulator.clone());
        let Rig { rt, .. } = { rig };
        thread::spawn(move || drop((rt, handles))).join().unwrap();
        if let Some(simulator) = simulator {
            assert_eq!((simulator.violation(), simulator.usage(0)), (None, Usage::default()));
        }
    };
    round();
    let before = witness.device_bytes();
    (0..10).for_each(|_| round());
    assert_eq!(witness.device_bytes(), before);
}

fn a_thousand_runtimes_leave_memory_and_threads_flat(backend: Backend) {
    alone(|| {
        let witness = Rig::with_budget(backend, 8 * MIB);
        let churn = |runtimes| {
            for _ in 0..runtimes {
                let builder = Runtime::builder().backend(backend).budget(8 * MIB);
                let builder =
                    witness.simulator.iter().fold(builder, |b, simulator| b.simulator(simulator));
                let rt = builder.idle_trim(Duration::from_secs(60)).build().unwrap();
                let (stream, heap) = (rt.stream().unwrap(), Heap::new());
                let _attached = rt.attach(&heap);
                let knot = tie(&heap, rt.array(vec![7; 64]).unwrap());
                drop(knot.array.write(&stream).unwrap());
            }
            // A joined thread takes a moment to leave the kernel's count.
            thread::sleep(Duration::from_millis(50));
        };
        churn(100);
        let (host, device) = (Footprint::now(), witness.device_bytes());
        churn(1000);
        host.assert_flat();
        assert_eq!(witness.device_bytes(), device);
        witness.finish();
    });
}

fn handles_outlive_the_runtimes_handle(backend: Backend) {
    let rig = Rig::with_budget(backend, 4 * MIB);
    let (stream, simulator) = (rig.stream(), rig.simulator.clone());
    let (written, waiting) =
        (rig.filled(mib(3), 1, &stream).unwrap(), rig.rt.array(vec![5u32; mib(3)]).unwrap());
    drop(rig);
    drop(waiting.read(&stream).unwrap());
    assert_eq!(written.slice(..1).unwrap().to_vec(&stream).unwrap(), [1]);
    drop(stream);
    assert!(waiting.evict().unwrap());
    drop((written, waiting));
    if let Some(simulator) = simulator {
        assert_eq!((simulator.violation(), simulator.usage(0)), (None, Usage::default()));
    }
}

fn handles_sit_in_statics_and_thread_locals_at_exit(backend: Backend) {
    static AT_EXIT: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());
    thread_local!(static LOCAL: RefCell<Vec<Box<dyn std::any::Any>>> = RefCell::default());
    extern "C" fn drop_statics() {
        AT_EXIT.lock().unwrap().clear();
    }
    alone(|| {
        // Registered before the driver loads, this runs after the driver has shut down. The
        // thread-local is likewise the first, so that it is destroyed after the runtime's own.
        // SAFETY: the handler is an ordinary function.
        assert_eq!(unsafe { libc::atexit(drop_statics) }, 0);
        LOCAL.with_borrow_mut(Vec::clear);
        let rig = Rig::with_budget(backend, 16 * MIB).slow(1000);
        AT_EXIT.lock().unwrap().push(Box::new(every_handle(&rig)));
        let heap = Heap::new();
        let knot = tie(&heap, rig.filled(64, 1, &rig.stream()).unwrap());
        let local = (rig.rt.attach(&heap), every_handle(&rig), knot, heap, rig.rt.clone());
        LOCAL.with_borrow_mut(|list| list.push(Box::new(local)));
    });
}

fn handles_drop_in_a_forked_child(backend: Backend) {
    alone(|| {
        let rig = Rig::new(backend, |builder| builder.idle_trim(Duration::from_secs(60)));
        let (stream, heap) = (rig.stream(), Heap::new());
        let (array, attached) = (rig.filled(64, 1, &stream).unwrap(), rig.rt.attach(&heap));
        let (handles, guard) = (every_handle(&rig), array.read(&stream).unwrap());
        // SAFETY: the child takes no lock but the allocator's, which the C library resets.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let calls = [
                rig.rt.alloc::<u8>(1, &stream).err(),
                array.to_vec(&stream).err(),
                rig.rt.perform_gc().err(),
            ];
            array.unsafe_free();
            drop((guard, handles, attached));
            drop((array, stream, rig.rt));
            // SAFETY: `_exit` has no preconditions.
            unsafe {
                libc::_exit(!calls.iter().all(|error| matches!(error, Some(Error::Forked))) as i32)
            };
        }
        let mut status = -1;
        // SAFETY: the pointer is to a live local.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        rig.check(&array, 1, &stream);
    });
}

fn after_a_kernel_faults_calls_return_it_and_drops_stay_quiet(backend: Backend) {
    alone(|| {
        let rig = Rig::with_budget(backend, 16 * MIB);
        let (stream, handles) = (rig.stream(), every_handle(&rig));
        let array = rig.filled(64, 1, &stream).unwrap();
        rig.fault(&stream).unwrap();
        let Err(Error::Fault(cause)) = stream.synchronize() else { panic!("no fault") };
        for error in [
            rig.rt.alloc::<u8>(256, &stream).err(),
            rig.rt.array(vec![0]).err(),
            rig.rt.stream().err(),
            rig.rt.perform_gc().err(),
            array.read(&stream).err(),
            array.to_vec(&stream).err(),
        ] {
            assert!(matches!(&error, Some(Error::Fault(same)) if *same == cause), "{error:?}");
        }
        let simulator = rig.simulator.clone();
        drop((handles, array, stream, rig));
        assert!(simulator.is_none_or(|simulator| simulator.usage(0) == Usage::default()));
    });
}

#[test]
fn with_two_devices_any_order_of_drops_frees_on_the_right_one() {
    const PARTS: usize = 6;
    for mut permutation in 0..(1..=PARTS).product::<usize>() {
        let simulator = Simulator::builder().devices(2).seed(permutation as u64).build().unwrap();
        let mut parts: Vec<Box<dyn Send>> = Vec::new();
        for device in 0..2 {
            let rt = Runtime::builder()
                .environment(false)
                .simulator(&simulator)
                .device(device)
                .build()
                .unwrap();
            let stream: Stream = rt.stream().unwrap();
            let array = rt.zeros::<u8>(64, &stream).unwrap();
            parts.extend([Box::new(rt) as Box<dyn Send>, Box::new(stream), Box::new(array)]);
        }
        assert!((0..2).all(|device| simulator.usage(device).device_bytes > 0));
        for left in (1..=PARTS).rev() {
            parts.remove(permutation % left);
            permutation /= left;
        }
        assert_eq!(simulator.violation(), None);
        assert_eq!([simulator.usage(0), simulator.usage(1)], [Usage::default(), Usage::default()]);
    }
}

fn the_per_thread_stream_serves_more_threads_than_it_remembers(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.adopted(Adopted::PerThread).unwrap();
    for seed in 0..150 {
        let fill = || rig.filled(KIB, seed, &stream).unwrap();
        rig.check(&thread::scope(|scope| scope.spawn(fill).join().unwrap()), seed, &stream);
    }
    drop(stream);
    rig.finish();
}
