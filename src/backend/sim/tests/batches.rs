//! Many copies in one call.

use super::*;

/// Downloads of `LEN` bytes, each from and to an offset.
fn downloads(r: &Rig, host: Address, offsets: &[(usize, usize)]) -> Vec<Transfer> {
    let down = |&(from, to)| Transfer::with_host(Direction::Down, host + to, r.slab + from, LEN);
    offsets.iter().map(down).collect()
}

#[test]
fn a_batch_is_one_call_that_makes_every_copy() -> Result<()> {
    let r = Rig::new();
    r.fill(r.slab, LEN, 1, r.a)?;
    r.fill(r.slab + LEN, LEN, 2, r.a)?;
    r.batch(&downloads(&r, r.pinned, &[(0, 3 * LEN), (LEN, 0), (0, LEN)]), r.a)?;
    r.drain(r.a)?;
    assert_eq!([0, 1, 2, 3].map(|at| r.peek(r.pinned + at * LEN)), [2, 1, 0, 1]);
    assert_eq!(r.simulator().calls(Call::Copy), 1);
    Ok(())
}

#[test]
fn each_rule_of_a_batch_is_checked() {
    let second_at = |r: &Rig, to| downloads(r, r.pinned, &[(0, 0), (0, to)]);
    twins("conflict", |r, right| r.batch(&second_at(r, if right { LEN } else { 256 }), r.a));
    twins("aligned", |r, right| r.batch(&second_at(r, LEN + if right { 256 } else { 16 }), r.a));
    twins("unmapped", |r, right| r.batch(&second_at(r, PAGE - if right { LEN } else { 256 }), r.a));
    twins("pageable", |r, right| {
        let host = if right { r.pinned } else { r.allocate_pageable(PAGE)?.unwrap() };
        r.batch(&downloads(r, host, &[(0, LEN)]), r.a)
    });
    twins("all go up", |r, right| {
        let direction = if right { Direction::Down } else { Direction::Up };
        let mut copies = second_at(r, LEN);
        copies.push(Transfer::with_host(direction, r.pinned + 2 * LEN, r.slab + LEN, LEN));
        r.batch(&copies, r.a)
    });
    twins("race", |r, right| {
        r.write(r.slab + LEN, LEN, r.a)?;
        when(right, || r.order(r.a, r.b))?;
        r.batch(&downloads(r, r.pinned, &[(0, 0), (LEN, LEN)]), r.b)
    });
}
