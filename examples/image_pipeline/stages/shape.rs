//! The layout of a frame: rows of pixels with no padding, and samples in the host's byte order.

use gpugc::Bytes;
use image::ColorType;

/// Keeps a header from claiming all the host's memory, and the kernels' indices within 31 bits.
const LARGEST_FRAME: usize = 512 << 20;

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
        } else if pixels > LARGEST_FRAME / usize::from(color.bytes_per_pixel()) {
            let limit = Bytes(LARGEST_FRAME);
            Err(format!("{width}x{height} pixels are over the limit of {limit} a decoded frame"))
        } else {
            Ok(Self { width, height, color })
        }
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
