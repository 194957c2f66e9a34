//! Planned failures, and life after a fault.

use super::*;

/// Repeats a call that was made to fail, which must have changed nothing.
fn retry<T>(sim: &Simulator, failures: &mut u32, call: impl Fn() -> Result<T>) -> T {
    let before = sim.usage(0);
    call().unwrap_or_else(|error| {
        assert!(matches!(error, Error::Driver { .. }), "{error}");
        assert_eq!(sim.usage(0), before);
        *failures += 1;
        call().unwrap()
    })
}

#[test]
fn every_kind_of_call_can_fail_once_without_effect() {
    for &kind in Call::ALL {
        let r = Rig::new();
        let (sim, mut failures) = (r.simulator(), 0);
        let before = sim.usage(0);
        macro_rules! call {
            ($call:expr) => {
                retry(sim, &mut failures, || $call)
            };
        }
        sim.fail_nth(kind, 1);
        r.leave(call!(r.enter()));
        call!(r.free_memory());
        let base = call!(r.reserve(PAGE)).unwrap();
        assert!(call!(r.map(base, PAGE)));
        let (slab, pinned) = (call!(r.allocate(LEN)), call!(r.allocate_page_locked(LEN)));
        let (stream, event) = (call!(r.create_stream()), call!(r.create_event()));
        let graph = call!(r.graph(stream, || Ok(())));
        call!(r.replay(graph, stream));
        call!(r.write(base, LEN, stream));
        call!(r.read(base, LEN, stream));
        call!(r.transfer(Direction::Within, base + LEN, base, LEN, stream));
        call!(r.record(event, stream));
        call!(r.wait(r.a, event));
        call!(r.is_capturing(stream));
        call!(r.is_complete(event));
        call!(r.synchronize(event));
        call!(r.host_access(base, LEN, true));
        call!(r.destroy_graph(graph));
        call!(r.destroy_event(event));
        call!(r.destroy_stream(stream));
        call!(r.free_page_locked(pinned.unwrap(), LEN));
        call!(r.free(slab.unwrap(), LEN));
        call!(r.unmap(base, PAGE));
        call!(r.unreserve(base, PAGE));
        assert_eq!((failures, sim.usage(0), sim.violation()), (1, before, None), "{kind:?}");
    }
}

#[test]
fn plans_count_only_their_own_kind() -> Result<()> {
    let r = Rig::new();
    let sim = r.simulator();
    sim.fail_nth(Call::CreateEvent, 2);
    sim.fail_nth(Call::Any, 0);
    sim.refuse_nth(Call::Any, 2);
    let calls = sim.calls(Call::Any);
    assert!(r.create_event().is_ok() && r.allocate(LEN)?.is_some());
    assert!(r.create_event().is_err() && r.allocate_page_locked(LEN)?.is_none());
    assert!(r.create_event().is_ok() && r.allocate_page_locked(LEN)?.is_some());
    assert_eq!((sim.calls(Call::CreateEvent), sim.calls(Call::Any) - calls), (3, 6));

    sim.refuse_nth(Call::Map, 1);
    let base = r.reserve(PAGE)?.unwrap();
    assert!(!r.map(base, PAGE)?);
    sim.fail_nth(Call::Map, 1);
    sim.clear_failures();
    assert!(r.map(base, PAGE)?);
    Ok(())
}

#[test]
fn after_a_fault_nothing_runs_and_everything_goes_back() -> Result<()> {
    let r = Rig::new();
    let base = r.reserve(2 * PAGE)?.unwrap();
    assert!(r.map(base, PAGE)? && r.map(base + PAGE, PAGE)?);
    let graph = r.graph(r.a, || Ok(()))?;
    r.fill(base, LEN, 1, r.a)?;
    let event = r.mark(r.a)?;
    r.begin_capture(r.a)?;
    assert!(r.write(base, LEN, r.b).is_err());
    let first = r.simulator().violation();

    assert!(matches!(r.synchronize(event), Err(Error::Fault(_))));
    assert_eq!(r.peek(base), 0);
    r.leave(r.enter()?);
    r.unmap(base, PAGE)?;
    r.unreserve(base, 2 * PAGE)?;
    r.free(r.slab, PAGE)?;
    r.free_page_locked(r.pinned, PAGE)?;
    r.destroy_graph(graph)?;
    r.destroy_event(event)?;
    r.destroy_stream(r.a)?;
    r.destroy_stream(r.b)?;
    assert_eq!((r.simulator().usage(0), r.simulator().violation()), (Usage::default(), first));
    Ok(())
}

#[test]
fn a_kernels_panic_is_a_fault_when_it_runs() -> Result<()> {
    let r = Rig::new();
    r.kernel(r.a, &[], &[], |_, _| panic!("component {} is lost", 7))?;
    r.fill(r.slab, LEN, 1, r.a)?;
    r.drain(r.b)?;
    assert!(
        matches!(r.drain(r.a), Err(Error::Fault(cause)) if cause.contains("component 7 is lost"))
    );
    assert!(matches!(r.create_event(), Err(Error::Fault(_))));
    assert_eq!(r.peek(r.slab), 0);
    r.free(r.slab, PAGE)?;
    assert_eq!(r.simulator().violation(), None);
    Ok(())
}
