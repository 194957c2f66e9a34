//! Reading PNG and JPEG files, and writing PNG.
//!
//! Opening a file gives its shape from the header, so that the caller can refuse it or find a
//! buffer for it. The decoder then writes straight into that buffer, unless the image is rotated.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use image::codecs::png::PngEncoder;
use image::metadata::Orientation::{self, *};
use image::{DynamicImage, ImageDecoder, ImageEncoder, ImageFormat, ImageReader};

use crate::Result;
use crate::stages::Shape;

/// Image formats that the `image` crate does not know, cameras' raw files among them.
const OTHER_EXTENSIONS: [&str; 19] = [
    "heic", "heif", "hif", "jxl", "jp2", "j2k", "jxr", "psd", "xcf", "svg", "dng", "cr2", "cr3",
    "nef", "arw", "orf", "raf", "rw2", "pef",
];

fn first_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    File::open(path)?.take(16).read_to_end(&mut start)?;
    Ok(start)
}

/// The format that a file's first bytes show, whatever its name.
pub(crate) fn sniff(path: &Path) -> Result<ImageFormat> {
    match image::guess_format(&first_bytes(path)?) {
        Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg)) => Ok(format),
        _ => Err("not a PNG or JPEG file".into()),
    }
}

/// Whether a file's name or first bytes show an image of any format, readable here or not.
pub(crate) fn is_image(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    let start = first_bytes(path).unwrap_or_default();
    ImageFormat::from_extension(extension).is_some()
        || OTHER_EXTENSIONS.iter().any(|other| extension.eq_ignore_ascii_case(other))
        || image::guess_format(&start).is_ok()
        // HEIF, JPEG XL and JPEG 2000 name themselves after the length of their first box.
        || matches!(
            start.get(4..12),
            Some(b"ftypheic" | b"ftypheix" | b"ftypmif1" | b"JXL \r\n\x87\n" | b"jP  \r\n\x87\n")
        )
}

pub(crate) struct Decoder {
    /// Of the upright image.
    pub(crate) shape: Shape,
    orientation: Orientation,
    decoder: Box<dyn ImageDecoder>,
}

impl Decoder {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let format = sniff(path)?;
        if format == ImageFormat::Jpeg && !jpeg_is_whole(&fs::read(path)?) {
            return Err("the JPEG data is truncated".into());
        }
        let mut reader = ImageReader::open(path)?;
        reader.set_format(format);
        let mut decoder = Box::new(reader.into_decoder()?);
        let (orientation, (width, height)) = (decoder.orientation()?, decoder.dimensions());
        let shape = match orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => {
                Shape::new(height, width, decoder.color_type())?
            }
            _ => Shape::new(width, height, decoder.color_type())?,
        };
        Ok(Self { shape, orientation, decoder })
    }

    pub(crate) fn read_into(self, buffer: &mut [u8]) -> Result<()> {
        if self.orientation == NoTransforms {
            return Ok(self.decoder.read_image(buffer)?);
        }
        let mut image = DynamicImage::from_decoder(self.decoder)?;
        image.apply_orientation(self.orientation);
        buffer.copy_from_slice(image.as_bytes());
        Ok(())
    }
}

/// Whether the end marker is there. Without it, the decoder would silently invent the missing rows.
fn jpeg_is_whole(mut data: &[u8]) -> bool {
    loop {
        data = match data {
            [0xFF, 0xD9, ..] => return true,
            // A segment is skipped by its length, since it may hold a thumbnail with its own end.
            [0xFF, 0xC0..=0xCF | 0xDA..=0xFE, high, low, ..] => {
                data.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, rest @ ..] => rest,
            [] => return false,
        };
    }
}

/// Writes under a temporary name first, so that a failure leaves no partial file.
pub(crate) fn save(path: &Path, shape: Shape, frame: &[u8]) -> Result<()> {
    let folder = path.parent().ok_or("the path has no folder")?;
    let file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    let mut writer = BufWriter::new(file.as_file());
    let (width, height, color) = (shape.width(), shape.height(), shape.color().into());
    PngEncoder::new(&mut writer).write_image(frame, width, height, color)?;
    writer.flush()?;
    drop(writer);
    file.persist(path).map_err(|failure| failure.error)?;
    Ok(())
}
