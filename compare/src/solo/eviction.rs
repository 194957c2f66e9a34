//! Writing in turn to arrays of twice the budget, so that each is uploaded and another downloaded,
//! against bare copies of the same bytes between page-locked memory and the device, both ways at
//! once. The policy is LRU, since the default would keep some of the arrays and copy less.

use gpugc::Eviction;

use super::{Paired, add_unrivalled, fill, seconds};
use crate::peers::Contender;
use crate::results::{Cell, Results, Row, Unit};
use crate::{Result, device};

const DATA: usize = 2 << 30;
const ARRAY_BYTES: usize = 64 << 20;
const ARRAYS: usize = DATA / ARRAY_BYTES;

pub(super) fn measure(rounds: usize, results: &mut Results) {
    let mut row = Row::new("eviction", "Evicting, 2 GiB in 1 GiB", Unit::GigabytesASecond);
    match results.no_gpu {
        None => row = fill(row, "bare copies", sample(rounds)),
        Some(_) => _ = row.cells.insert(Contender::Gpugc, Cell::Remark("needs a GPU".into())),
    }
    add_unrivalled(results, row, "cannot evict");
}

fn sample(rounds: usize) -> Result<Paired> {
    let rt = device::with_budget(DATA / 2)?.eviction(Eviction::Lru).build()?;
    let stream = rt.stream()?;
    let arrays = (0..ARRAYS).map(|_| rt.zeros::<u8>(ARRAY_BYTES, &stream));
    let arrays = arrays.collect::<gpugc::Result<Vec<_>>>()?;
    let sweep = || {
        arrays.iter().try_for_each(|array| array.write(&stream).map(drop))?;
        Ok(stream.synchronize()?)
    };

    let bare = device::open()?;
    let (up, down) = (bare.stream()?, bare.stream()?);
    let (to, from) = (bare.zeros::<u8>(ARRAY_BYTES, &up)?, bare.zeros::<u8>(ARRAY_BYTES, &down)?);
    let (mut source, mut target) = (bare.staging(ARRAY_BYTES)?, bare.staging(ARRAY_BYTES)?);
    let mut copy = || {
        for _ in 0..ARRAYS {
            to.upload(&mut source, &up)?;
            from.download(&mut target, &down)?;
        }
        Ok(up.synchronize().and(down.synchronize())?)
    };

    let rate = |bytes: usize, seconds: f64| bytes as f64 / seconds / 1e9;
    let mut round = || {
        let (before, time) = (rt.stats().evicted_bytes, seconds(sweep)?);
        Ok((rate(rt.stats().evicted_bytes - before, time), rate(DATA, seconds(&mut copy)?)))
    };
    round()?;
    (0..rounds).map(|_| round()).collect()
}
