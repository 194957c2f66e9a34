//! The layout of a frame: rows of pixels with no padding, and samples in the host's byte order.

use gpugc::Bytes;
use image::ColorType;

/// Keeps a header from claiming all the host's memory.
const LARGEST_FRAME: usize = 2 << 30;
/// The kernels' indices have 31 bits.
const MOST_SAMPLES: usize = i32::MAX as usize;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    width: u32,
    height: u32,
    color: ColorType,
}

impl Shape {
    pub(crate) const UHD: Self = Self { width: 3840, height: 2160, color: ColorType::Rgb8 };

    pub(crate) fn new(width: u32, height: u32, color: ColorType) -> Result<Self, String> {
        let pixels = width as usize * height as usize;
        if pixels == 0 {
            Err("it has no pixels".into())
        } else if pixels > LARGEST_FRAME / usize::from(color.bytes_per_pixel())
            || pixels > MOST_SAMPLES / usize::from(color.channel_count())
        {
            let limit = Bytes(LARGEST_FRAME);
            Err(format!("{width}x{height} pixels are over the limit of {limit} a decoded frame"))
        } else {
            Ok(Self { width, height, color })
        }
    }

    /// The shape of those of the rows that it has. They start at one that it has.
    pub(crate) fn rows(self, rows: std::ops::Range<usize>) -> Self {
        Self { height: (rows.end.min(self.height as usize) - rows.start) as u32, ..self }
    }

    pub(crate) fn width(self) -> u32 {
        self.width
    }

    pub(crate) fn height(self) -> u32 {
        self.height
    }

    pub(crate) fn color(self) -> ColorType {
        self.color
    }

    pub(crate) fn channels(self) -> usize {
        self.color.channel_count().into()
    }

    pub(crate) fn is_16_bit(self) -> bool {
        self.color.bytes_per_pixel() == 2 * self.color.channel_count()
    }

    pub(crate) fn bytes(self) -> usize {
        self.width as usize * self.height as usize * usize::from(self.color.bytes_per_pixel())
    }
}
