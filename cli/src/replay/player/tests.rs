//! `--verify` finds damage that is done behind the player's back.

use gpugc::{Backend, Error};

use super::*;
use crate::log::Launch;

const BYTES: usize = (3 << 20) + 5;

/// Lines 2 to 4 allocate, with room for two. Then come `before`, `harm` on the arrays, and `after`.
fn verdicts_around(
    before: &[Step],
    harm: impl Fn(&[Array<u8>], &Stream),
    after: &[Step],
) -> Vec<Result<(), Failure>> {
    let mut schedule = Schedule::default();
    for step in before.iter().chain(after) {
        if let Op::Launch { nanoseconds } = step.op {
            let (line, at) = (step.line, Duration::ZERO);
            schedule.push(&Launch { line, at, stream: 0, nanoseconds, uses: Vec::new() }).unwrap();
        }
    }
    let verdict = |backend| {
        let builder = Runtime::builder().environment(false).backend(backend);
        let rt = match builder.budget(8 << 20).build() {
            Err(Error::Unavailable(_)) => return None,
            built => built.unwrap(),
        };
        let mut options = Options { verify: true, ..Options::default() };
        options.log.path = "a.csv".into();
        let mut player = Player::new(&rt, 2, &schedule, &options, "line").unwrap();
        let allocate = |slot| Step {
            line: slot as u64 + 2,
            stream: 0,
            op: Op::Allocate { slot, bytes: BYTES },
        };
        player.play(&[0, 1, 2].map(allocate)).unwrap();
        player.play(before).unwrap();
        let arrays: Vec<_> = player.blocks.iter().flatten().map(|b| b.array.clone()).collect();
        harm(&arrays, &player.streams[0]);
        drop(arrays);
        player.play(after).unwrap();
        println!("played on {backend}");
        Some(player.finish_pass().map(drop))
    };
    [Backend::Host, Backend::Sim, Backend::Cuda].into_iter().filter_map(verdict).collect()
}

/// Line 5 frees the first array.
fn verdicts(harm: impl Fn(&[Array<u8>], &Stream)) -> Vec<Result<(), Failure>> {
    verdicts_around(&[], harm, &[Step { line: 5, stream: 1, op: Op::Free { slot: 0 } }])
}

fn launch(line: u64, uses: &[(usize, Access)]) -> Vec<Step> {
    let uses = uses.iter().map(|&(slot, access)| Op::Use { slot, access });
    let ops = uses.chain([Op::Launch { nanoseconds: 100_000 }]);
    ops.map(|op| Step { line, stream: line as usize % 2, op }).collect()
}

fn flip(array: &Array<u8>, at: usize, stream: &Stream) {
    let byte = array.slice(at..=at).unwrap();
    byte.copy_from(&[byte.to_vec(stream).unwrap()[0] ^ 0x10], stream).unwrap();
}

fn assert_fails(verdicts: Vec<Result<(), Failure>>, line: usize, detail: &str) {
    for verdict in verdicts {
        let Failure { status, message } = verdict.unwrap_err();
        assert_eq!(status, 1);
        assert!(message.starts_with(&format!("a.csv, line {line}: verification failed")));
        assert!(message.contains(detail), "{message}");
    }
}

#[test]
fn untouched_arrays_pass() {
    verdicts(|_, _| ()).into_iter().for_each(Result::unwrap);
}

#[test]
fn one_wrong_bit_fails_whether_or_not_the_array_is_freed() {
    for (slot, at) in [(0, 0), (0, BYTES - 1), (1, 1 << 20), (2, BYTES - 6)] {
        assert_fails(verdicts(|arrays, on| flip(&arrays[slot], at, on)), slot + 2, "(1 in all");
    }
}

#[test]
fn bytes_from_another_array_or_position_fail() {
    let swap = |arrays: &[Array<u8>], stream: &Stream| {
        arrays[1].copy_from_array(&arrays[2], stream).unwrap();
    };
    assert_fails(verdicts(swap), 3, "");
    let shift = |arrays: &[Array<u8>], stream: &Stream| {
        let [to, from] = [0..256, 256..512].map(|range| arrays[2].slice(range).unwrap());
        to.copy_from_array(&from, stream).unwrap();
    };
    assert_fails(verdicts(shift), 4, "");
}

#[test]
fn a_launch_finds_a_wrong_bit_unless_it_overwrites() {
    let before =
        [launch(5, &[(0, Access::Write)]), launch(6, &[(1, Access::Write), (2, Access::Read)])];
    let verdicts = |access| {
        let after = [launch(7, &[(2, Access::Read), (0, access)]), launch(8, &[(1, Access::Read)])];
        verdicts_around(&before.concat(), |arrays, on| flip(&arrays[0], 9, on), &after.concat())
    };
    for access in [Access::Read, Access::Write] {
        assert_fails(verdicts(access), 7, "this launch is the first to find wrong bytes (1 in all");
    }
    verdicts(Access::Overwrite).into_iter().for_each(Result::unwrap);
}

#[test]
fn two_outputs_of_one_launch_differ() {
    let before = launch(5, &[(0, Access::Overwrite), (1, Access::Overwrite)]);
    let swap =
        |arrays: &[Array<u8>], on: &Stream| arrays[0].copy_from_array(&arrays[1], on).unwrap();
    assert_fails(verdicts_around(&before, swap, &launch(6, &[(0, Access::Read)])), 6, "");
}
