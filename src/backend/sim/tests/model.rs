//! The clocks and the shadow, with all their pruning, against a model that forgets nothing.

use std::collections::BTreeSet;
use std::ops::Range;

use proptest::prelude::*;

use super::*;

const STREAMS: usize = 5;
const BYTES: usize = 48;

#[derive(Clone, Debug)]
enum Step {
    Touch(usize, Range<usize>, bool),
    Record(usize, usize),
    Wait(usize, usize),
    Query(usize),
    Replace(usize),
    Sweep,
}

fn step() -> impl Strategy<Value = Step> {
    let index = || 0..STREAMS;
    prop_oneof![
        8 => (index(), 0..BYTES, 1..12usize, prop::bool::weighted(0.3))
            .prop_map(|(stream, at, len, write)| Step::Touch(stream, at..at + len, write)),
        3 => (index(), index()).prop_map(|(event, stream)| Step::Record(event, stream)),
        3 => (index(), index()).prop_map(|(stream, event)| Step::Wait(stream, event)),
        1 => index().prop_map(Step::Query),
        1 => index().prop_map(Step::Replace),
        1 => Just(Step::Sweep),
    ]
}

/// Each set holds the indices of the accesses that are certain to come before.
#[derive(Default)]
struct Model {
    accesses: Vec<(Range<usize>, bool)>,
    streams: [BTreeSet<usize>; STREAMS],
    events: [BTreeSet<usize>; STREAMS],
    host: BTreeSet<usize>,
}

impl Model {
    fn races(&self, stream: usize, range: &Range<usize>, write: bool) -> bool {
        self.accesses.iter().enumerate().any(|(index, (other, wrote))| {
            (write || *wrote)
                && other.start.max(range.start) < other.end.min(range.end)
                && !(self.streams[stream].contains(&index) || self.host.contains(&index))
        })
    }
}

/// Skips the steps that race, until the first at or after `patience`, which must be reported.
fn compare(seed: u64, steps: Vec<Step>, patience: usize) -> Result<()> {
    let (r, mut model) = (Rig::with(Simulator::builder().seed(seed)), Model::default());
    let mut streams = [(); STREAMS].map(|()| r.create_stream().unwrap());
    let events = [(); STREAMS].map(|()| r.create_event().unwrap());
    for (index, step) in steps.into_iter().enumerate() {
        match step {
            Step::Touch(stream, range, write) => {
                let touch = if write { Rig::write } else { Rig::read };
                let touch = || touch(&r, r.slab + range.start, range.len(), streams[stream]);
                if !model.races(stream, &range, write) {
                    touch()?;
                    model.streams[stream].insert(model.accesses.len());
                    model.accesses.push((range, write));
                } else if index >= patience {
                    assert!(touch().is_err(), "the race at step {index} was missed");
                    break;
                }
            }
            Step::Record(event, stream) => {
                r.record(events[event], streams[stream])?;
                model.events[event] = model.streams[stream].clone();
            }
            Step::Wait(stream, event) => {
                r.wait(streams[stream], events[event])?;
                model.streams[stream].extend(&model.events[event]);
            }
            Step::Query(event) => {
                if r.is_complete(events[event])? {
                    model.host.extend(&model.events[event]);
                }
            }
            Step::Replace(stream) => {
                r.destroy_stream(streams[stream])?;
                streams[stream] = r.create_stream()?;
                model.streams[stream].clear();
            }
            Step::Sweep => {
                let gpu = &mut r.simulator().lock().gpus[0];
                gpu.shadow.sweep(&mut gpu.streams.components);
            }
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(
        ProptestConfig { cases: 2000, failure_persistence: None, ..Default::default() }
    )]

    #[test]
    fn exactly_the_races_are_reported(
        seed: u64,
        steps in prop::collection::vec(step(), 300),
        patience in 0..280usize,
    ) {
        compare(seed, steps, patience).unwrap();
    }
}
