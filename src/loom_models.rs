//! Every interleaving of two or three threads on one array, on the simulator, which also checks the
//! order of their device work. `scripts/loom` runs these.

use std::convert::identity;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use loom::sync::Mutex;
use loom::thread;

use crate::memory::Residency;
use crate::sim::{Simulator, Usage};
use crate::{Array, Builder, Error, Output, ReadGuard, Runtime, Stream, WriteGuard};

const PAGE: usize = 16 << 10;
const STACK: usize = 1 << 18;

#[derive(Clone)]
struct World {
    rt: Runtime,
    streams: [Stream; 2],
}

impl World {
    fn filled(&self, len: usize, byte: u8, stream: usize) -> Array<u8> {
        let array = self.rt.alloc(len, &self.streams[stream]).unwrap();
        self.fill(&array, byte, stream).unwrap();
        array
    }

    fn fill(&self, array: &Array<u8>, byte: u8, stream: usize) -> Result<(), Error> {
        let stream = &self.streams[stream];
        stream.simulate().output(&mut array.write(stream)?).run(move |_, to| to[0].fill(byte))
    }

    /// An array that is dropped, and whose recipe adds one to each byte of `input`.
    fn dropped_successor(&self, input: &Array<u8>) -> Array<u8> {
        let work = |from: ReadGuard<u8>, mut to: WriteGuard<u8>, stream: &Stream| {
            let launch = stream.simulate().input(&from).output(&mut to);
            launch.run(|from, to| to[0].fill(from[0][0] + 1))
        };
        let (output, stream) = (Output::new(input.len()), &self.streams[0]);
        let made = self.rt.compute_with_cost(input.reading(), output, Duration::ZERO, stream, work);
        let made = made.unwrap();
        assert!(made.evict().unwrap() && made.header().lock().is_dropped());
        made
    }

    /// A stream whose guards wait. No deadline passes here, so loom reports a lost wake-up as a deadlock.
    fn patient(&self, stream: usize) -> Stream {
        self.streams[stream].with_patience(Duration::MAX)
    }

    fn check(&self, array: &Array<u8>, byte: u8) {
        assert!(array.to_vec(&self.streams[0]).unwrap().iter().all(|&seen| seen == byte));
    }

    fn spawn<R: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> R + Send + 'static,
    ) -> thread::JoinHandle<R> {
        let world = self.clone();
        thread::Builder::new().stack_size(STACK).spawn(move || work(world)).unwrap()
    }
}

/// Explores `case` under a budget of `pages`, and checks that everything comes back.
fn model(pages: usize, case: fn(&World)) {
    model_with(3, pages, identity, case);
}

/// For cases that take so many locks that three preemptions would take far too long.
fn long_model(pages: usize, case: fn(&World)) {
    model_with(2, pages, identity, case);
}

fn model_with(
    preemptions: usize,
    pages: usize,
    configure: fn(Builder) -> Builder,
    case: fn(&World),
) {
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(preemptions);
    explorer.max_branches = 20_000;
    let run = move || {
        let simulator = Simulator::builder().granularity(PAGE).build().unwrap();
        let builder = Runtime::builder().environment(false).simulator(&simulator);
        let rt = builder.budget(pages * PAGE).spill_limit(4 * PAGE).patience(Duration::MAX);
        let rt = configure(rt).build().unwrap();
        let world = World { streams: [(); 2].map(|()| rt.stream().unwrap()), rt };
        case(&world);
        assert_eq!(world.rt.stats().live_bytes, 0);
        drop(world);
        assert_eq!((simulator.violation(), simulator.usage(0)), (None, Usage::default()));
    };
    // The first thread's own stack is too small.
    explorer.check(move || {
        thread::Builder::new().stack_size(STACK).spawn(run).unwrap().join().unwrap()
    });
}

#[test]
fn drop_against_allocate() {
    model(1, |world| {
        let array = world.filled(PAGE, 1, 0);
        let dropper = world.spawn(move |_| drop(array));
        world.check(&world.filled(PAGE, 2, 1), 2);
        dropper.join().unwrap();
    });
}

#[test]
fn drop_against_allocate_on_the_same_stream() {
    model(2, |world| {
        let array = world.filled(PAGE, 1, 0);
        let other = world.spawn(move |world| {
            drop(array);
            world.filled(PAGE, 3, 0)
        });
        let own = world.filled(PAGE, 2, 0);
        world.check(&other.join().unwrap(), 3);
        world.check(&own, 2);
    });
}

#[test]
fn drop_against_purge() {
    model(1, |world| {
        let array = world.filled(PAGE, 1, 0);
        let dropper = world.spawn(move |_| drop(array));
        let first = world.rt.purge_nursery().unwrap();
        dropper.join().unwrap();
        assert_eq!(first + world.rt.purge_nursery().unwrap(), PAGE);
    });
}

#[test]
fn drop_against_weak_upgrade() {
    model(2, |world| {
        let array = world.filled(PAGE, 1, 0);
        let weak = array.downgrade();
        let reuser = world.spawn(move |world| {
            drop(array);
            world.filled(PAGE, 2, 0)
        });
        let upgraded = weak.upgrade();
        world.check(&reuser.join().unwrap(), 2);
        upgraded.inspect(|array| world.check(array, 1));
    });
}

#[test]
fn the_last_handles_against_the_last_guard() {
    model(2, |world| {
        let array = world.filled(PAGE, 1, 0);
        let guard = array.read(&world.streams[0]).unwrap();
        let droppers = [array.clone(), array].map(|array| world.spawn(move |_| drop(array)));
        drop(guard);
        droppers.into_iter().for_each(|dropper| dropper.join().unwrap());
        assert_eq!(world.rt.stats().nursery_bytes, PAGE);
    });
}

#[test]
fn drop_against_the_end_of_its_stream() {
    model(1, |world| {
        let stream = world.rt.stream().unwrap();
        let array = world.rt.zeros::<u8>(PAGE, &stream).unwrap();
        let dropper = world.spawn(move |_| drop(array));
        drop(stream);
        dropper.join().unwrap();
        world.check(&world.filled(PAGE, 2, 0), 2);
    });
}

#[test]
fn a_guard_against_a_move() {
    model(2, |world| {
        let [gap, array] = [0, 1].map(|byte| world.filled(PAGE * 3 / 4, byte, 0));
        drop(gap);
        let mover = world.spawn(|world| world.rt.perform_gc().unwrap());
        world.fill(&array, 2, 1).unwrap();
        mover.join().unwrap();
        world.check(&array, 2);
    });
}

#[test]
fn a_guard_against_an_eviction() {
    model(1, |world| {
        let array = world.filled(PAGE, 1, 0);
        let evicter = world.spawn(|world| world.rt.release_all().unwrap());
        world.fill(&array.slice(..1).unwrap(), 2, 1).unwrap();
        evicter.join().unwrap();
        world.check(&array.slice(..1).unwrap(), 2);
        world.check(&array.slice(1..).unwrap(), 1);
    });
}

#[test]
fn a_guard_against_unsafe_free() {
    model(2, |world| {
        let array = world.filled(PAGE, 1, 0);
        let same = array.clone();
        let reuser = world.spawn(move |world| {
            same.unsafe_free();
            world.filled(PAGE, 3, 0)
        });
        assert!(matches!(world.fill(&array, 2, 1), Ok(()) | Err(Error::Freed)));
        world.check(&reuser.join().unwrap(), 3);
    });
}

/// The first drop opens the remote-free list, and the second may use it.
fn drops_on_another_thread(world: &World, stream: &Stream) -> thread::JoinHandle<()> {
    let arrays = [(); 2].map(|()| world.rt.zeros::<u8>(PAGE / 2, stream).unwrap());
    world.spawn(move |_| drop(arrays))
}

#[test]
fn drop_against_pressure_through_the_remote_frees() {
    model(1, |world| {
        let dropper = drops_on_another_thread(world, &world.streams[0]);
        world.check(&world.filled(PAGE, 2, 1), 2);
        dropper.join().unwrap();
    });
}

#[test]
fn drop_against_the_end_of_its_stream_through_the_remote_frees() {
    model(1, |world| {
        let stream = world.rt.stream().unwrap();
        let dropper = drops_on_another_thread(world, &stream);
        drop(stream);
        dropper.join().unwrap();
        assert_eq!(world.rt.purge_nursery().unwrap(), PAGE);
    });
}

#[test]
fn a_guard_against_another_streams_guard() {
    model(1, |world| {
        let array = world.filled(PAGE, 1, 0);
        let [low, high] = [0..PAGE / 2, PAGE / 2..PAGE].map(|half| array.slice(half).unwrap());
        let other = world.spawn(move |world| world.fill(&high, 3, 1).unwrap());
        world.fill(&low, 2, 0).unwrap();
        other.join().unwrap();
        world.check(&low, 2);
        world.check(&array.slice(PAGE / 2..).unwrap(), 3);
    });
}

#[test]
fn a_first_upload_against_a_guard_and_an_eviction() {
    static SEEN_IN_TRANSIT: OnceLock<()> = OnceLock::new();
    model(2, |world| {
        let array = world.rt.array(vec![1u8; PAGE]).unwrap();
        let same = array.clone();
        let other = world.spawn(move |world| {
            if matches!(same.header().lock().residency, Residency::InTransit) {
                SEEN_IN_TRANSIT.get_or_init(|| ());
            }
            world.fill(&same.slice(..1).unwrap(), 2, 1).unwrap();
            same.evict().unwrap();
        });
        drop(array.slice(1..).unwrap().read(&world.streams[0]).unwrap());
        other.join().unwrap();
        world.check(&array.slice(..1).unwrap(), 2);
        world.check(&array.slice(1..).unwrap(), 1);
    });
    assert!(SEEN_IN_TRANSIT.get().is_some());
}

#[test]
fn a_first_upload_against_discard() {
    model(1, |world| {
        let array = world.rt.array(vec![1u8; PAGE]).unwrap();
        let same = array.clone();
        let other = world.spawn(move |_| same.discard());
        assert!(matches!(array.read(&world.streams[0]).map(drop), Ok(()) | Err(Error::Freed)));
        other.join().unwrap();
        assert!(!array.is_resident() && array.to_vec(&world.streams[0]).is_err());
    });
}

#[test]
fn a_first_upload_against_a_capture_on_its_stream() {
    model(1, |world| {
        let array = world.rt.array(vec![1u8; PAGE]).unwrap();
        let other = world.spawn(|world| world.streams[0].capture(|| Ok::<_, Error>(())).map(drop));
        let read = array.read(&world.streams[0]).map(drop);
        for result in [read, other.join().unwrap()] {
            assert!(matches!(result, Ok(()) | Err(Error::Capture(_))));
        }
        world.check(&array, 1);
    });
}

/// Each needs the whole budget, so they go through the admission queue.
#[test]
fn two_guards_that_cannot_both_fit() {
    model(1, |world| {
        let [own, theirs] = [1u8, 2].map(|byte| world.rt.array(vec![byte; PAGE]).unwrap());
        let other = world.spawn(move |world| theirs.read(&world.streams[1]).map(drop));
        drop(own.read(&world.streams[0]).unwrap());
        other.join().unwrap().unwrap();
    });
}

#[test]
fn a_recomputation_against_another() {
    long_model(4, |world| {
        let made = world.dropped_successor(&world.rt.array(vec![1; PAGE]).unwrap());
        let same = made.clone();
        let other = world.spawn(move |world| world.fill(&same.slice(..1).unwrap(), 3, 1).unwrap());
        drop(made.slice(1..).unwrap().read(&world.streams[0]).unwrap());
        other.join().unwrap();
        world.check(&made.slice(..1).unwrap(), 3);
        world.check(&made.slice(1..).unwrap(), 2);
    });
}

#[test]
fn a_recomputation_against_a_write_to_its_input() {
    long_model(4, |world| {
        let input = world.filled(PAGE, 1, 0);
        let made = world.dropped_successor(&input);
        let other = world.spawn(move |world| world.fill(&input, 7, 1).unwrap());
        world.check(&made, 2);
        other.join().unwrap();
    });
}

#[test]
fn a_recomputation_against_freeing_its_input_and_its_output() {
    long_model(4, |world| {
        let input = world.filled(PAGE, 1, 0);
        let made = world.dropped_successor(&input);
        let same = made.clone();
        let other = world.spawn(move |_| [input, same].iter().for_each(Array::discard));
        match made.to_vec(&world.streams[0]) {
            Ok(seen) => assert!(seen.iter().all(|&byte| byte == 2)),
            Err(error) => assert!(matches!(error, Error::Freed)),
        }
        other.join().unwrap();
        assert_eq!(world.rt.stats().live_bytes, 0);
    });
}

fn add_one(guard: &mut WriteGuard<u8>, stream: &Stream) {
    let launch = stream.simulate().output(guard);
    launch.run(|_, to| to[0].iter_mut().for_each(|byte| *byte += 1)).unwrap();
}

/// Ends a guard that another thread wants, at any moment from when `is_due` says so.
fn hand_over(world: &World, is_due: fn(&Array<u8>) -> bool) {
    // The array is ready for this stream, so the guard may end on the fast path.
    let array = world.filled(PAGE, 1, 0);
    let mut guard = array.write(&world.streams[0]).unwrap();
    add_one(&mut guard, &world.streams[0]);
    let same = array.clone();
    let waiter = world.spawn(move |world| {
        let stream = world.patient(1);
        add_one(&mut same.write(&stream).unwrap(), &stream);
    });
    while !is_due(&array) {
        thread::yield_now();
    }
    drop(guard);
    waiter.join().unwrap();
    assert!(!array.header().memory.has_waiters());
    world.check(&array, 3);
}

#[test]
fn a_waiting_guard_against_the_end_of_its_blocker() {
    model(1, |world| hand_over(world, |_| true));
    model(1, |world| hand_over(world, |array| array.header().memory.has_waiters()));
}

#[test]
fn a_waiting_copy_against_a_write() {
    model(1, |world| {
        let array = world.filled(PAGE, 1, 0);
        let mut guard = array.write(&world.streams[1]).unwrap();
        let same = array.clone();
        let copier = world.spawn(move |world| world.check(&same, 2));
        add_one(&mut guard, &world.streams[1]);
        drop(guard);
        copier.join().unwrap();
    });
}

#[test]
fn a_waiting_writer_against_another() {
    model(1, |world| {
        let (array, inside) = (world.filled(PAGE, 1, 0), Arc::new(Mutex::new(())));
        let same = array.clone();
        let write = move |stream: Stream| {
            let mut guard = same.write(&stream).unwrap();
            let _alone = inside.try_lock().expect("two write guards are open");
            add_one(&mut guard, &stream);
        };
        let theirs = write.clone();
        let other = world.spawn(move |world| theirs(world.patient(1)));
        write(world.patient(0));
        other.join().unwrap();
        world.check(&array, 3);
    });
}

/// The later waiter defers to the earlier, and must get its turn afterwards.
#[test]
fn a_waiting_guard_against_one_ahead_of_it() {
    long_model(1, |world| {
        let array = world.filled(PAGE, 1, 0);
        let guard = array.read(&world.streams[0]).unwrap();
        let waiters = [(0, array.clone()), (1, array.clone())].map(|(stream, array)| {
            world.spawn(move |world| {
                let stream = world.patient(stream);
                add_one(&mut array.write(&stream).unwrap(), &stream);
            })
        });
        drop(guard);
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
        world.check(&array, 3);
    });
}

/// A reader may defer to a writer that then gives up. No guard ends, so giving up must wake it.
#[test]
fn a_waiting_guard_against_one_that_gives_up() {
    model(1, |world| {
        let array = world.filled(PAGE, 1, 0);
        let _own = array.read(&world.streams[0]).unwrap();
        let same = array.clone();
        let reader = world.spawn(move |world| same.read(&world.patient(1)).map(drop));
        assert!(matches!(array.write(&world.patient(0)).map(drop), Err(Error::Conflict)));
        reader.join().unwrap().unwrap();
    });
}

/// Each holds one array and waits for the other. One may give up, but never both.
#[test]
fn a_waiting_guard_against_one_that_waits_for_it() {
    static SEEN_GIVING_UP: [OnceLock<()>; 2] = [const { OnceLock::new() }; 2];
    fn gives_up(wanted: &Array<u8>, world: &World, side: usize) -> bool {
        let Err(error) = wanted.write(&world.patient(side)).map(drop) else { return false };
        assert!(matches!(error, Error::Conflict));
        SEEN_GIVING_UP[side].get_or_init(|| ());
        true
    }
    model(2, |world| {
        let arrays = [0, 1].map(|stream| world.filled(PAGE, 1, stream));
        let held = arrays[0].write(&world.streams[0]).unwrap();
        let same = arrays.clone();
        let other = world.spawn(move |world| {
            let stream = world.patient(1);
            let _held = same[1].write(&stream).unwrap();
            gives_up(&same[0], &world, 1)
        });
        let gave_up = gives_up(&arrays[1], world, 0);
        drop(held);
        assert!(!(other.join().unwrap() && gave_up));
    });
    assert!(SEEN_GIVING_UP.iter().all(|seen| seen.get().is_some()));
}

/// The array is over the budget, so each view gets a window, and the later must see the earlier's write.
#[test]
fn a_waiting_guard_against_an_overlapping_window() {
    const PART: usize = PAGE / 4;
    let with_windows = |builder: Builder| builder.largest_loaded_whole(0);
    model_with(2, 1, with_windows, |world| {
        let array = world.rt.array(vec![1u8; 2 * PAGE]).unwrap();
        let [low, high] = [0, PART].map(|start| array.slice(start..start + 2 * PART).unwrap());
        let write = |view: Array<u8>, stream| add_one(&mut view.write(&stream).unwrap(), &stream);
        let other = world.spawn(move |world| write(high, world.patient(1)));
        write(low, world.patient(0));
        other.join().unwrap();
        let seen = array.slice(..4 * PART).unwrap().to_vec(&world.streams[0]).unwrap();
        assert!(seen == [[2; PART], [3; PART], [2; PART], [1; PART]].concat());
    });
}
