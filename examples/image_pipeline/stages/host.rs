//! The stages on the host, with the same integer arithmetic as kernels.cu.
//!
//! Each is a formula over a 3x3 window in one channel. Rows are copied with their end pixels
//! repeated, so the inner loop has no border cases and the compiler can vectorise it.

use gpugc::bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::{Shape, Stage};

type Window = [[i32; 3]; 3];

/// A binomial blur, rounded to nearest.
fn blur([[nw, n, ne], [w, c, e], [sw, s, se]]: Window) -> i32 {
    (nw + ne + sw + se + 2 * (n + w + e + s) + 4 * c + 8) >> 4
}

/// The sample minus its Laplacian.
fn sharpen([[_, n, _], [w, c, e], [_, s, _]]: Window) -> i32 {
    5 * c - (n + w + e + s)
}

/// The sum of the two Sobel gradients' sizes.
fn edges([[nw, n, ne], [w, _, e], [sw, s, se]]: Window) -> i32 {
    let across = (ne + 2 * e + se) - (nw + 2 * w + sw);
    let down = (sw + 2 * s + se) - (nw + 2 * n + ne);
    across.abs() + down.abs()
}

pub(crate) fn apply(stage: Stage, shape: Shape, from: &[u8], to: &mut [u8]) {
    match stage {
        Stage::Blur => at_depth(shape, from, to, blur),
        Stage::Sharpen => at_depth(shape, from, to, sharpen),
        Stage::Edges => at_depth(shape, from, to, edges),
    }
}

fn at_depth(shape: Shape, from: &[u8], to: &mut [u8], formula: impl Fn(Window) -> i32) {
    if shape.is_16_bit() {
        let (from, to) = (cast_slice(from), cast_slice_mut(to));
        filter(shape, from, to, |window| formula(window).clamp(0, 0xFFFF) as u16);
    } else {
        filter(shape, from, to, |window| formula(window).clamp(0, 0xFF) as u8);
    }
}

fn filter<T: Pod + Into<i32>>(
    shape: Shape,
    from: &[T],
    to: &mut [T],
    sample: impl Fn(Window) -> T,
) {
    let (channels, last_row) = (shape.channels(), shape.height() as usize - 1);
    let len = shape.width() as usize * channels;
    let row = |y: usize| &from[y.min(last_row) * len..][..len];
    let padded = |y| [&row(y)[..channels], row(y), &row(y)[len - channels..]].concat();

    let mut rows = [Vec::new(), padded(0), padded(0)];
    for (y, to) in to.chunks_exact_mut(len).enumerate() {
        rows.rotate_left(1);
        rows[2] = padded(y + 1);
        let shifted = |y: usize, x: usize| &rows[y][x * channels..][..len];
        let (nw, n, ne) = (shifted(0, 0), shifted(0, 1), shifted(0, 2));
        let (w, c, e) = (shifted(1, 0), shifted(1, 1), shifted(1, 2));
        let (sw, s, se) = (shifted(2, 0), shifted(2, 1), shifted(2, 2));
        for i in 0..len {
            to[i] = sample([
                [nw[i].into(), n[i].into(), ne[i].into()],
                [w[i].into(), c[i].into(), e[i].into()],
                [sw[i].into(), s[i].into(), se[i].into()],
            ]);
        }
        if shape.color().has_alpha() {
            (channels - 1..len).step_by(channels).for_each(|alpha| to[alpha] = c[alpha]);
        }
    }
}
