//! Each stage against values worked out from its formula.

use gpugc::bytemuck::{cast_slice, cast_slice_mut};
use image::ColorType::{self, L8, L16, La8, Rgb8};

use crate::stages::Stage::{self, Blur, Edges, Sharpen};
use crate::stages::{Shape, host};
use crate::worker::difference;

fn apply(stage: Stage, width: u32, height: u32, color: ColorType, from: &[u8]) -> Vec<u8> {
    let mut to = vec![0; from.len()];
    host::apply(stage, Shape::new(width, height, color).unwrap(), from, &mut to);
    to
}

#[test]
fn blur_spreads_a_point_and_rounds_to_nearest() {
    // 100/16 = 6.25, 200/16 = 12.5 and 400/16 = 25.
    let point = [0, 0, 0, 0, 100, 0, 0, 0, 0];
    assert_eq!(apply(Blur, 3, 3, L8, &point), [6, 13, 6, 13, 25, 13, 6, 13, 6]);
}

#[test]
fn the_border_repeats() {
    // A corner is four of its own window's nine samples, with weights 1 + 2 + 2 + 4.
    assert_eq!(apply(Blur, 2, 2, L8, &[16, 0, 0, 0]), [9, 3, 3, 1]);
    for (width, height) in [(3, 1), (1, 3)] {
        assert_eq!(apply(Blur, width, height, L8, &[0, 40, 80]), [10, 40, 70]);
    }
    assert_eq!([Blur, Sharpen, Edges].map(|stage| apply(stage, 1, 1, L8, &[77])[0]), [77, 77, 0]);
}

#[test]
fn sharpen_overshoots_a_step_and_saturates() {
    assert_eq!(apply(Sharpen, 4, 1, L8, &[50, 50, 80, 80]), [50, 20, 110, 80]);
    assert_eq!(apply(Sharpen, 1, 4, L8, &[10, 10, 200, 200]), [10, 0, 255, 200]);
}

#[test]
fn edges_add_both_gradients() {
    // Steps of 1 across and 10 down give 4 and 40 at the border, and twice that inside.
    let ramp = [0, 1, 2, 10, 11, 12, 20, 21, 22];
    assert_eq!(apply(Edges, 3, 3, L8, &ramp), [44, 48, 44, 84, 88, 84, 44, 48, 44]);
    assert_eq!(apply(Edges, 3, 1, L8, &[200, 0, 0]), [255, 255, 0]);
}

#[test]
fn channels_stay_apart_and_alpha_passes_through() {
    assert_eq!(apply(Blur, 2, 1, Rgb8, &[40, 0, 8, 0, 80, 8]), [30, 20, 8, 10, 60, 8]);
    assert_eq!(apply(Blur, 2, 1, La8, &[40, 255, 0, 3]), [30, 255, 10, 3]);
}

#[test]
fn sixteen_bits_keep_their_range() {
    let (from, mut to) = ([1000u16, 1000, 40000, 40000], [0u16; 4]);
    let shape = Shape::new(4, 1, L16).unwrap();
    host::apply(Sharpen, shape, cast_slice(&from), cast_slice_mut(&mut to));
    assert_eq!(to, [1000, 0, 65535, 40000]);
}

#[test]
fn the_check_compares_whole_samples() {
    assert_eq!(difference(Shape::new(2, 1, L8).unwrap(), &[9, 0], &[8, 3]), 3);
    let shape = Shape::new(1, 1, L16).unwrap();
    assert_eq!(difference(shape, cast_slice(&[255u16]), cast_slice(&[256u16])), 1);
}
