use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::backend::Driver;
use crate::backend::sim::Simulator;
use crate::order::Stamp;

const PAGE: usize = 4096;

fn order() -> Order {
    let simulator = Simulator::builder().granularity(PAGE).backed(false).build().unwrap();
    Order::new(Driver::new(Box::new(simulator.open(0).unwrap())))
}

fn pages(count: usize, virtual_memory: bool) -> Pages {
    Pages::new(Limits { budget: count * PAGE, headroom: 0, page: PAGE, virtual_memory })
}

/// Checks the tiling, the merging, the indexes and the totals.
fn check(space: &Space) {
    let (mut used, mut free, mut free_spans, mut holes) = (0, 0, 0, 0);
    for (&base, region) in &space.regions {
        let (mut id, mut previous, mut address) = (region.first, NIL, base);
        while id != NIL {
            let span = space.span(id);
            assert_eq!((span.address, span.previous), (address, previous));
            match span.kind {
                Kind::Used(_) => used += span.len,
                Kind::Free => {
                    assert!(!space.is(previous, Kind::Free));
                    assert!(space.fits(span.len).any(|fit| fit == id));
                    (free, free_spans) = (free + span.len, free_spans + 1);
                }
                Kind::Hole => {
                    assert!(!space.is(previous, Kind::Hole));
                    assert_eq!((space.holes[&address], (address - base) % PAGE), (id, 0));
                    holes += 1;
                }
            }
            (previous, id, address) = (id, span.next, address + span.len);
        }
        assert_eq!(address, base + region.len);
    }
    assert_eq!((used, free), (space.used_bytes, space.free_bytes));
    assert_eq!(free_spans, space.free_span_count);
    assert_eq!((free_spans, holes), (space.free_spans().len(), space.holes.len()));
}

#[test]
fn a_merged_span_keeps_the_fences_of_all_its_parts() {
    let (order, mut pages) = (order(), pages(1, true));
    let streams = [(); 3].map(|()| order.open_owned().unwrap());
    pages.grow(PAGE, Fit::Quick, |_| true, &order).unwrap().unwrap();
    let [low, middle, high] = streams.map(|stream| {
        let span = pages.space.fits(1024).next().unwrap();
        Fenced { fences: order.stamp(stream).into(), ..pages.space.take(span, 1024, 0) }
    });
    for fenced in [low, high, middle] {
        pages.space.release(fenced, &order);
    }
    let whole = pages.space.fits(PAGE).next().unwrap();
    let kept: Vec<_> = pages.space.fences(whole).iter().map(Stamp::stream).collect();
    assert!(streams.iter().all(|stream| kept.contains(stream)), "{kept:?}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..Default::default() })]

    /// With blocks that never move, a request fails only if it does not fit beside their pages.
    #[test]
    fn remapping_uses_every_page_that_no_block_touches(
        virtual_memory in prop::bool::weighted(0.8),
        steps in prop::collection::vec((0..8u8, 1..100usize), 0..150),
    ) {
        const BUDGET: usize = 24;
        let (order, mut pages) = (order(), pages(BUDGET, virtual_memory));
        let mut blocks: Vec<Fenced> = Vec::new();
        for (step, number) in steps {
            if step == 0 {
                let stranded = pages.stranded();
                pages.trim(usize::MAX, &order).unwrap();
                prop_assert_eq!(pages.space.free_bytes(), stranded);
            } else if step < 4 && !blocks.is_empty() {
                pages.space.release(blocks.swap_remove(number % blocks.len()), &order);
            } else {
                let len = number * ALIGNMENT;
                let fit = pages.space.fits(len).next();
                let span = fit
                    .or_else(|| pages.grow(len, [Fit::Quick, Fit::Tight][usize::from(step % 3 == 0)], |_| step % 2 == 0, &order).unwrap())
                    .or_else(|| pages.remap(len, &order).unwrap());
                let touched: std::collections::BTreeSet<_> = (blocks.iter().map(|f| &f.block))
                    .flat_map(|block| block.address / PAGE..(block.address + block.len).div_ceil(PAGE))
                    .collect();
                match span {
                    Some(span) => blocks.push(pages.space.take(span, len, 0)),
                    None => prop_assert!(!virtual_memory || touched.len() + len.div_ceil(PAGE) > BUDGET),
                }
            }
            check(&pages.space);
            prop_assert!(pages.reserved() <= BUDGET * PAGE);
        }
    }
}
