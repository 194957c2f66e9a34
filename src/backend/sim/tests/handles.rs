//! Handles, contexts, devices and settings.

use super::*;

#[test]
fn destroyed_handles_are_reported() {
    twins("was destroyed", |r, right| {
        r.destroy_stream(if right { r.b } else { r.a })?;
        r.write(r.slab, LEN, r.a)
    });
    let uses: [fn(&Rig, RawEvent) -> Result<()>; 5] = [
        |r, event| r.record(event, r.a),
        |r, event| r.wait(r.b, event),
        |r, event| r.is_complete(event).map(drop),
        |r, event| r.synchronize(event),
        |r, event| r.destroy_event(event),
    ];
    for touch in uses {
        twins("was destroyed", |r, right| {
            let event = r.mark(r.a)?;
            when(!right, || r.destroy_event(event))?;
            touch(r, event)
        });
    }
    twins("was destroyed", |r, right| {
        let graph = r.graph(r.a, || r.write(r.slab, LEN, r.a))?;
        when(!right, || r.destroy_graph(graph))?;
        r.replay(graph, r.a)
    });
    twins("cannot be", |r, right| r.destroy_stream(if right { r.a } else { RawStream::LEGACY }));
}

#[test]
fn a_call_needs_its_own_context() {
    twins("no context", |r, right| {
        let call = || when(right, || r.enter().map(drop)).and_then(|()| r.create_event().map(drop));
        std::thread::scope(|scope| scope.spawn(call).join().unwrap())
    });
    twins("another device's context", |r, right| {
        let other = Rig::new();
        if right {
            drop(other);
        }
        r.create_event().map(drop)
    });
}

#[test]
fn devices_share_no_handles_memory_or_faults() {
    type Mistake = fn(&Rig, &Rig, RawEvent) -> Result<()>;
    let mistakes: [Mistake; 4] = [
        |first, second, _| second.write(second.slab, LEN, first.a),
        |first, second, _| second.write(first.slab, LEN, second.a),
        |first, second, _| second.free(first.slab, PAGE),
        |_, second, event| second.wait(second.a, event),
    ];
    for (mistake, backed) in mistakes.into_iter().flat_map(|m| [(m, true), (m, false)]) {
        let sim = Simulator::builder().devices(2).backed(backed).build().unwrap();
        let first = Rig::on(&sim, 0);
        let event = first.mark(first.a).unwrap();
        let second = Rig::on(&sim, 1);
        assert!(matches!(mistake(&first, &second, event), Err(Error::Fault(_))));
        assert!(sim.violation().unwrap().contains("device 1"));
        drop(second);
        first.write(first.slab, LEN, first.a).unwrap();
    }
}

#[test]
fn a_callers_stream_lives_as_long_as_its_clones() -> Result<()> {
    let sim = Simulator::builder().devices(2).build()?;
    let r = Rig::on(&sim, 0);
    sim.fail_nth(Call::DestroyStream, 1);
    let stream = sim.stream(0)?;
    let (clone, raw) = (stream.clone(), stream.raw());
    assert!(stream.belongs_to(&r) && sim.per_thread_stream(0)?.belongs_to(&r));
    assert!(!sim.legacy_stream(1)?.belongs_to(&r) && !Simulator::new(0).stream(0)?.belongs_to(&r));
    drop(stream);
    clone.begin_capture()?;
    assert!(r.is_capturing(raw)?);
    r.fill(r.slab, LEN, 1, raw)?;
    clone.end_capture()?;
    assert!(r.is_idle(raw)?);
    clone.begin_capture()?;
    std::thread::spawn(move || drop(clone)).join().unwrap();
    assert_eq!((sim.usage(0).streams, sim.usage(0).graphs, sim.violation()), (2, 0, None));
    assert_eq!(sim.stream(0)?.raw(), raw);
    Ok(())
}

#[test]
fn bad_settings_and_ordinals_are_errors() {
    let builder = Simulator::builder;
    for settings in [
        builder().devices(0),
        builder().devices(65),
        builder().memory(0),
        builder().granularity(0),
        builder().granularity(3 << 20),
        builder().granularity(256),
        builder().granularity(128).backed(false),
    ] {
        assert!(matches!(settings.build(), Err(Error::BadSetting { .. })));
    }
    let sim = builder().granularity(256).backed(false).build().unwrap();
    assert!(sim.open(1).is_err() && sim.stream(1).is_err() && sim.legacy_stream(1).is_err());
    sim.set_foreign_memory(1, 1);
    assert_eq!(sim.usage(1), Usage::default());
}
