//! Test frames: rings, tiles and stripes that move from one frame to the next.

use crate::stages::Shape;

/// Fills a frame of [`Shape::UHD`].
pub(crate) fn draw(number: u32, frame: &mut [u8]) {
    let (width, height, shift) = (Shape::UHD.width(), Shape::UHD.height(), number % 4096 * 7);
    for (y, row) in (0..height).zip(frame.chunks_exact_mut(width as usize * 3)) {
        for (x, pixel) in (0..width).zip(row.chunks_exact_mut(3)) {
            let distance = x.abs_diff(width / 2).pow(2) + y.abs_diff(height / 2).pow(2);
            let rings = distance / 1024 + shift;
            let tiles = (((x + shift) / 256) ^ (y / 256)) * 24;
            let stripes = (x + 2 * y + shift) / 4;
            pixel.copy_from_slice(&[rings as u8, tiles as u8, stripes as u8]);
        }
    }
}
