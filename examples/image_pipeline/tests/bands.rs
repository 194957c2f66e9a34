//! A frame that goes in bands comes out as it does whole.

use gpugc::sim::Simulator;
use gpugc::{Backend, Builder, Runtime};
use image::ColorType::{self, L8, L16, La8, La16, Rgb8, Rgb16, Rgba8, Rgba16};

use super::{Folders, picture, png};
use crate::pipeline::Pipeline;
use crate::stages::Shape;

const BUDGET: usize = 128 << 10;
const COLORS: [ColorType; 8] = [L8, La8, Rgb8, Rgba8, L16, La16, Rgb16, Rgba16];

fn on_host() -> Builder {
    Runtime::builder().environment(false).backend(Backend::Host)
}

/// Filters noise, and also returns how many blocks that took.
fn filter(rt: &Runtime, shape: Shape) -> (Vec<u8>, u64) {
    let (pipeline, mut kept) = (Pipeline::new(rt).unwrap(), None);
    let slot = pipeline.slot(shape, &mut kept).unwrap();
    let mut state = 1u32;
    slot.buffer.host_mut().unwrap().fill_with(|| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        // Stronger noise would saturate the edge filter, which would hide a wrong row.
        64 + (state >> 27) as u8
    });
    pipeline.submit(shape, slot).unwrap();
    (slot.buffer.host().unwrap().to_vec(), rt.stats().allocations)
}

#[track_caller]
fn assert_same_in_bands(width: u32, height: u32, color: ColorType, bands: u32) {
    let shape = Shape::new(width, height, color).unwrap();
    let (whole, blocks_per_pass) = filter(&on_host().build().unwrap(), shape);
    let simulator = Simulator::builder().granularity(16 << 10).build().unwrap();
    for builder in [on_host(), Runtime::builder().environment(false).simulator(&simulator)] {
        let rt = builder.budget(BUDGET).build().unwrap();
        let case = format!("{width}x{height} {color:?} on {}", rt.backend());
        let (banded, blocks) = filter(&rt, shape);
        // Each band is one pass, and loading an evicted array takes one more block.
        assert!(blocks >= blocks_per_pass * u64::from(bands), "{case}: {blocks} blocks");
        assert!(banded == whole, "{case}");
    }
    assert_eq!(simulator.violation(), None);
}

/// The most pixels in a row, if that many rows must fit in `bytes`.
fn width_for(rows: usize, bytes: usize, color: ColorType) -> u32 {
    (bytes / rows / usize::from(color.bytes_per_pixel())) as u32
}

#[test]
fn every_layout_is_the_same_in_bands() {
    for color in COLORS {
        // A band has 26 rows, of which it keeps 20. The last may be shorter than a halo.
        let width = width_for(26, BUDGET / 4, color);
        for height in [53, 60, 61, 83] {
            assert_same_in_bands(width, height, color, height.div_ceil(20));
        }
    }
}

#[test]
fn a_budget_of_18_rows_gives_bands_that_keep_three() {
    for color in COLORS {
        for height in [10, 11, 12, 19] {
            assert_same_in_bands(width_for(18, BUDGET, color), height, color, height.div_ceil(3));
        }
    }
}

#[test]
fn a_budget_of_less_than_18_rows_is_refused() {
    let pipeline = Pipeline::new(&on_host().budget(BUDGET).build().unwrap()).unwrap();
    for color in COLORS {
        let shape = Shape::new(width_for(18, BUDGET, color) + 1, 19, color).unwrap();
        let error = pipeline.admit(shape).unwrap_err().to_string();
        assert!(error.starts_with("a band of its rows needs"), "{error}");
    }
}

#[test]
fn a_column_one_pixel_over_half_the_budget_goes_in_bands() {
    assert_same_in_bands(1, BUDGET as u32 / 2 + 1, L8, 3);
}

#[test]
fn files_over_the_budget_share_it_with_small_ones() {
    let (folders, images) = (Folders::new(), [picture(201, 163), picture(64, 63)]);
    assert!(images[0].as_bytes().len() > BUDGET);
    (0..8).for_each(|i| folders.add(format!("{i}.png"), png(&images[i % 2])));
    assert_eq!(folders.run(&["--budget", &BUDGET.to_string()]).complaints, [""; 0]);
    (0..8).for_each(|i| folders.assert_result(format!("out/{i}.png"), &images[i % 2]));
}
