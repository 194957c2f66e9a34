//! Capturing and launching graphs.

use super::*;

#[test]
fn a_capturing_stream_forbids_some_calls() {
    type Forbidden = fn(&Rig, RawStream, RawEvent, RawGraph) -> Result<()>;
    let calls: [Forbidden; 4] = [
        |r, stream, _, _| r.destroy_stream(stream),
        |r, stream, _, _| r.begin_capture(stream),
        |r, stream, outside, _| r.wait(stream, outside),
        |r, stream, _, graph| r.replay(graph, stream),
    ];
    for call in calls {
        twins("is capturing", |r, right| {
            let (outside, graph) = (r.mark(r.a)?, r.graph(r.a, || Ok(()))?);
            r.begin_capture(r.a)?;
            r.synchronize(outside).unwrap();
            call(r, if right { r.b } else { r.a }, outside, graph)
        });
    }
    twins("is not capturing", |r, right| {
        when(right, || r.begin_capture(r.a))?;
        r.end_capture(r.a).map(drop)
    });
}

#[test]
fn a_captured_event_is_of_no_use_outside() {
    let uses: [fn(&Rig, RawEvent) -> Result<()>; 4] = [
        |r, event| r.is_complete(event).map(drop),
        |r, event| r.synchronize(event),
        |r, event| r.wait(r.b, event),
        |r, event| r.wait(r.a, event),
    ];
    for touch in uses {
        twins("inside a capture", |r, right| {
            let event = r.create_event()?;
            r.graph(r.a, || r.record(event, r.a).and_then(|()| r.wait(r.a, event))).unwrap();
            when(right, || r.record(event, r.a))?;
            touch(r, event)
        });
    }
}

#[test]
fn the_legacy_stream_stays_out_of_captures() {
    twins("capturing", |r, right| {
        assert!(matches!(r.begin_capture(RawStream::LEGACY), Err(Error::Driver { .. })));
        r.begin_capture(if right { r.a } else { RawStream::PER_THREAD })?;
        let answer = r.is_capturing(RawStream::LEGACY);
        assert!(matches!((right, answer), (true, Ok(false)) | (false, Err(Error::Capture(_)))));
        r.write(r.slab, LEN, RawStream::LEGACY)
    });
}

#[test]
fn a_graph_runs_at_each_launch_and_never_at_capture() -> Result<()> {
    let r = Rig::new();
    let graph = r.graph(r.a, || {
        r.kernel(r.a, &[], &[(r.slab + 256, 1)], |_, outputs| outputs[0][0] += 1)?;
        r.transfer(Direction::Down, r.pinned, r.slab + 256, 1, r.a)?;
        r.transfer(Direction::Within, r.slab, r.slab + 256, 512, r.a)?;
        r.transfer(Direction::Up, r.slab + 256, r.pinned, 1, r.a)
    })?;
    assert!(r.is_idle(r.a)?);
    assert_eq!(r.peek(r.slab), 0);
    (0..3).try_for_each(|_| r.replay(graph, r.b))?;
    r.destroy_graph(graph)?;
    r.drain(r.b)?;
    assert_eq!(r.peek(r.slab), 3);
    Ok(())
}

#[test]
fn a_graph_is_checked_at_each_launch() {
    twins("by a graph", |r, right| {
        r.write(r.slab, LEN, r.b)?;
        let graph = r.graph(r.a, || r.read(r.slab, LEN, r.a)).unwrap();
        r.replay(graph, if right { r.b } else { r.a })
    });
    twins("freed", |r, right| {
        let graph = r.graph(r.a, || r.write(r.slab, LEN, r.a))?;
        r.replay(graph, r.a)?;
        r.drain(r.a)?;
        when(!right, || r.free(r.slab, PAGE))?;
        r.replay(graph, r.a)
    });
}

#[test]
fn a_failed_end_still_ends_the_capture() -> Result<()> {
    let r = Rig::new();
    r.simulator().fail_nth(Call::EndCapture, 1);
    assert!(matches!(r.graph(r.a, || r.write(r.slab, LEN, r.a)), Err(Error::Driver { .. })));
    assert!(!r.is_capturing(r.a)?);
    assert_eq!(r.simulator().usage(0).graphs, 0);
    Ok(())
}
