//! The whole program on small files, and what its tests share.

mod bad_input;
mod bands;
mod formats;
mod stages;

use std::ffi::OsString;
use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use clap::Parser;
use gpugc::bytemuck::{cast_slice_mut, pod_collect_to_vec};
use image::{DynamicImage, ImageFormat, Rgba};
use tempfile::TempDir;

use crate::stages::{Shape, Stage, host};
use crate::{Options, Result, run};

/// A folder of inputs, `in`, beside one for outputs, `out`.
struct Folders(TempDir);

struct Outcome {
    log: String,
    complaints: Vec<String>,
}

impl Folders {
    fn new() -> Self {
        let folders = Self(TempDir::new().unwrap());
        fs::create_dir(folders.path("in")).unwrap();
        folders
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    fn add(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
        fs::write(self.path("in").join(name), contents).unwrap();
    }

    fn run(&self, flags: &[&str]) -> Outcome {
        self.run_on(&["in"], "out", flags).unwrap()
    }

    fn run_on(&self, inputs: &[&str], out: &str, flags: &[&str]) -> Result<Outcome> {
        let mut line = vec![OsString::from("test"), "--out".into(), self.path(out).into()];
        line.extend(inputs.iter().map(|input| self.path(input).into()));
        line.extend(flags.iter().map(OsString::from));
        if !flags.contains(&"--backend") {
            line.push("--backend=host".into());
        }
        let options = Options::try_parse_from(line)?;
        let (mut log, complaints) = (Vec::new(), Mutex::new(Vec::new()));
        let failed = run(&options, &mut log, |message| complaints.lock().unwrap().push(message))?;
        let complaints = complaints.into_inner()?;
        assert_eq!(failed, complaints.len());
        Ok(Outcome { log: String::from_utf8(log)?, complaints })
    }

    /// Checks that a file holds what the three stages make of `input`.
    #[track_caller]
    fn assert_result(&self, name: impl AsRef<Path>, input: &DynamicImage) {
        let shape = Shape::new(input.width(), input.height(), input.color()).unwrap();
        // Words, so that 16-bit samples are aligned.
        let mut words = pod_collect_to_vec::<u8, u16>(input.as_bytes());
        for stage in [Stage::Blur, Stage::Sharpen, Stage::Edges] {
            let mut from = words.clone();
            let [from, to] =
                [&mut from, &mut words].map(|w| &mut cast_slice_mut(w)[..shape.bytes()]);
            host::apply(stage, shape, from, to);
        }
        let (name, output) = (name.as_ref(), image::open(self.path(&name)).unwrap());
        let layout = |image: &DynamicImage| (image.width(), image.height(), image.color());
        assert_eq!(layout(&output), layout(input), "{name:?}");
        assert!(output.as_bytes() == &cast_slice_mut(&mut words)[..shape.bytes()], "{name:?}");
    }
}

/// 16-bit RGBA, with no symmetry.
fn picture(width: u32, height: u32) -> DynamicImage {
    let pixel = |x: u32, y: u32| {
        Rgba(
            [x * x * 37 + y * 501, y * y * 53 + x * 301, x * y * 97, x * 999 + y].map(|n| n as u16),
        )
    };
    image::ImageBuffer::from_fn(width, height, pixel).into()
}

fn encode(image: &DynamicImage, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn png(image: &DynamicImage) -> Vec<u8> {
    encode(image, ImageFormat::Png)
}

/// An RGB JPEG with an Exif segment.
fn jpeg_with_exif(image: &DynamicImage, exif: &[u8]) -> Vec<u8> {
    let file = encode(&image.to_rgb8().into(), ImageFormat::Jpeg);
    let len = (exif.len() as u16 + 8).to_be_bytes();
    [&file[..2], &[0xFF, 0xE1], &len, b"Exif\0\0", exif, &file[2..]].concat()
}

/// An 8-bit palette PNG of red and blue, which the encoder cannot write. `rows` are its filter
/// bytes and indices, stored without compression.
fn palette_png(width: u32, height: u32, rows: &[u8]) -> Vec<u8> {
    let chunk = |kind: &[u8], data: &[u8]| {
        let crc = !kind.iter().chain(data).fold(!0u32, |crc, &byte| {
            (0..8).fold(crc ^ u32::from(byte), |crc, _| (crc >> 1) ^ ((crc & 1) * 0xEDB8_8320))
        });
        [&(data.len() as u32).to_be_bytes(), kind, data, &crc.to_be_bytes()].concat()
    };
    let (a, b) = rows.iter().fold((1, 0), |(a, b), &n| (a + u16::from(n), b + a + u16::from(n)));
    let len = rows.len() as u8;
    let zlib = [&[0x78, 1, 1, len, 0, !len, 0xFF], rows, &b.to_be_bytes(), &a.to_be_bytes()];
    [
        b"\x89PNG\r\n\x1A\n".to_vec(),
        chunk(
            b"IHDR",
            &[&width.to_be_bytes()[..], &height.to_be_bytes(), &[8, 3, 0, 0, 0]].concat(),
        ),
        chunk(b"PLTE", &[40, 0, 0, 0, 0, 40]),
        chunk(b"IDAT", &zlib.concat()),
        chunk(b"IEND", &[]),
    ]
    .concat()
}
