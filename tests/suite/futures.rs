//! Tickets as futures, with no executor but a waker made by hand.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use gpugc::sim::Usage;
use gpugc::{Backend, Error, Result, Stream, Ticket};

use crate::support::{MIB, Rig, assert_words, pattern};

cases! { an_async_block_awaits_a_download }

cases! { [sim, cuda]
    a_pending_ticket_wakes_its_latest_waker_with_no_host_wait,
    clones_wake_their_own_tasks_and_a_dropped_one_lets_go_of_its_waker,
    a_ticket_is_woken_after_its_runtime_and_stream_are_dropped,
}

cases! { [sim] a_fault_wakes_the_task_with_the_error }

const PATIENCE: Duration = Duration::from_secs(30);

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        _ = self.0.send(());
    }
}

/// Polls once with a new waker. The receiver gets its wakes, and is cut off once it is dropped.
fn poll<F: Future>(future: Pin<&mut F>) -> (Poll<F::Output>, mpsc::Receiver<()>) {
    let (sender, wakes) = mpsc::channel();
    let waker = Waker::from(Arc::new(Signal(sender)));
    (future.poll(&mut Context::from_waker(&waker)), wakes)
}

fn block_on<F: Future>(future: F) -> F::Output {
    let mut future = std::pin::pin!(future);
    loop {
        match poll(future.as_mut()) {
            (Poll::Ready(output), _) => return output,
            (Poll::Pending, wakes) => wakes.recv_timeout(PATIENCE).unwrap(),
        }
    }
}

#[track_caller]
fn pending(ticket: &mut Ticket) -> mpsc::Receiver<()> {
    let (outcome, wakes) = poll(Pin::new(ticket));
    assert!(outcome.is_pending(), "{outcome:?}");
    wakes
}

#[track_caller]
fn when_woken(ticket: &mut Ticket, wakes: &mpsc::Receiver<()>) -> Result<()> {
    wakes.recv_timeout(PATIENCE).unwrap();
    let Poll::Ready(outcome) = poll(Pin::new(ticket)).0 else { panic!("woken too early") };
    outcome
}

/// A ticket for work that takes a while on a GPU, and on the simulator until `resume`.
fn unfinished(rig: &Rig, stream: &Stream) -> Ticket {
    rig.simulator.iter().for_each(|simulator| simulator.pause(true));
    rig.clone().slow(200_000).filled(9, 1, stream).unwrap();
    stream.ticket().unwrap()
}

fn resume(rig: &Rig) {
    rig.simulator.iter().for_each(|simulator| simulator.pause(false));
}

/// The thread that polls for tickets may hold the runtime for a moment after the last has gone.
fn finish(mut rig: Rig) {
    let (simulator, began) = (rig.simulator.take(), Instant::now());
    rig.finish();
    while simulator.as_ref().is_some_and(|it| it.usage(0) != Usage::default()) {
        assert!(began.elapsed() < PATIENCE);
        thread::yield_now();
    }
    assert_eq!(simulator.and_then(|simulator| simulator.violation()), None);
}

fn an_async_block_awaits_a_download(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB).slow(5000);
    let task = async {
        let (stream, mut staging) = (rig.stream(), rig.rt.staging(1000)?);
        for seed in 0..5 {
            let array = rig.filled(1000, seed, &stream)?;
            array.download(&mut staging, &stream)?.await?;
            assert_words(staging.host()?, &pattern(1000, seed));
        }
        Ok::<_, Error>(())
    };
    // An executor with several threads needs the task to be `Send`.
    thread::scope(|scope| scope.spawn(|| block_on(task)).join().unwrap()).unwrap();
    assert_eq!(rig.rt.stats().host_waits, 0);
    finish(rig);
}

fn a_pending_ticket_wakes_its_latest_waker_with_no_host_wait(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    // By the second round the polling thread has had time to end.
    for _ in 0..2 {
        let mut ticket = unfinished(&rig, &stream);
        let (first, latest) = (pending(&mut ticket), pending(&mut ticket));
        assert_eq!(first.try_recv(), Err(mpsc::TryRecvError::Disconnected));
        let early = latest.recv_timeout(Duration::from_millis(10));
        assert_eq!(early, Err(mpsc::RecvTimeoutError::Timeout));
        resume(&rig);
        when_woken(&mut ticket, &latest).unwrap();
        assert!(ticket.is_done().unwrap());
        thread::sleep(Duration::from_millis(10));
    }
    assert_eq!(rig.rt.stats().host_waits, 0);
    drop(stream);
    finish(rig);
}

fn clones_wake_their_own_tasks_and_a_dropped_one_lets_go_of_its_waker(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    let mut cancelled = unfinished(&rig, &stream);
    let never = pending(&mut cancelled);
    let mut clones = vec![cancelled.clone(); 100];
    let wakes: Vec<_> = clones.iter_mut().map(pending).collect();
    drop(cancelled);
    assert_eq!(never.recv_timeout(PATIENCE), Err(mpsc::RecvTimeoutError::Disconnected));
    resume(&rig);
    clones.into_iter().zip(wakes).for_each(|(mut it, wakes)| when_woken(&mut it, &wakes).unwrap());
    drop(stream);
    finish(rig);
}

fn a_ticket_is_woken_after_its_runtime_and_stream_are_dropped(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let (stream, simulator) = (rig.stream(), rig.simulator.clone());
    let mut ticket = unfinished(&rig, &stream);
    let wakes = pending(&mut ticket);
    // On a GPU, this keeps the running kernel's module loaded.
    let _kernel = (backend == Backend::Cuda).then(|| rig.kernel("fill"));
    drop((stream, rig));
    simulator.iter().for_each(|simulator| simulator.pause(false));
    when_woken(&mut ticket, &wakes).unwrap();
}

fn a_fault_wakes_the_task_with_the_error(backend: Backend) {
    let rig = Rig::with_budget(backend, 2 * MIB);
    let stream = rig.stream();
    drop(unfinished(&rig, &stream));
    rig.fault(&stream).unwrap();
    let mut ticket = stream.ticket().unwrap();
    let wakes = pending(&mut ticket);
    resume(&rig);
    assert!(matches!(when_woken(&mut ticket, &wakes), Err(Error::Fault(_))));
}
