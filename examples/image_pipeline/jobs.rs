//! From the command line's paths to a list of frames, each with an output name of its own.
//!
//! Names are given out before any work starts, in the order of the inputs, so they do not depend
//! on which thread finishes first.

use std::collections::HashSet;
use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use image::ImageFormat;

use crate::{Result, codec};

pub(crate) struct Job {
    pub(crate) source: Source,
    pub(crate) output: Option<PathBuf>,
}

pub(crate) enum Source {
    File(PathBuf),
    Generated(u32),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Generated(number) => write!(f, "frame {number}"),
        }
    }
}

/// `count` generated frames, of which the first `saved` go to `out`.
pub(crate) fn generated(count: u32, saved: u32, out: &Path) -> Vec<Job> {
    let job = |number| Job {
        source: Source::Generated(number),
        output: (number < saved).then(|| out.join(format!("frame-{number:04}.png"))),
    };
    (0..count).map(job).collect()
}

/// A job for each image among `inputs`. An input that gives none goes to `fail`, with the cause. A
/// folder's images in other formats are added to `skipped`.
pub(crate) fn from_files(
    inputs: &[PathBuf],
    out: &Path,
    skipped: &mut Vec<PathBuf>,
    mut fail: impl FnMut(String),
) -> Vec<Job> {
    let mut files = Vec::new();
    for input in inputs {
        match images_in(input, skipped) {
            Ok(found) => files.extend(found),
            Err(cause) => fail(format!("{}: {cause}", input.display())),
        }
    }

    // Inodes find an input under any spelling of its path, and through links.
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let originals: HashSet<_> = files.iter().filter_map(|file| identity(file)).collect();
    let mut taken = HashSet::new();
    let mut output_for = |file: &Path| {
        (1..).find_map(|copy| {
            let mut name = file.file_stem().unwrap_or_default().to_owned();
            name.push(if copy == 1 { ".png".into() } else { format!("-{copy}.png") });
            let path = out.join(&name);
            // Some file systems ignore case.
            let free = taken.insert(name.to_string_lossy().to_lowercase())
                && identity(&path).is_none_or(|existing| !originals.contains(&existing));
            free.then_some(path)
        })
    };
    let job = |file: PathBuf| Job { output: output_for(&file), source: Source::File(file) };
    files.into_iter().map(job).collect()
}

/// The file itself, or the images directly inside a folder.
fn images_in(input: &Path, skipped: &mut Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    if fs::metadata(input)?.is_file() {
        return Ok(vec![input.to_owned()]);
    }
    let entries = fs::read_dir(input)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<Result<Vec<_>>>()?;
    paths.sort();
    let mut images = Vec::new();
    for path in paths {
        if path.exists() && !path.is_file() {
            continue;
        }
        // The name counts too, so that a damaged image or a broken link is reported.
        let named =
            matches!(ImageFormat::from_path(&path), Ok(ImageFormat::Png | ImageFormat::Jpeg));
        if codec::sniff(&path).is_ok() || named && !is_sidecar(&path) {
            images.push(path);
        } else if !is_sidecar(&path) && codec::is_image(&path) {
            skipped.push(path);
        }
    }
    if images.is_empty() {
        return Err("the folder has no PNG or JPEG files".into());
    }
    Ok(images)
}

/// macOS keeps the metadata of `photo.jpg` in `._photo.jpg` on other systems' disks and in archives.
fn is_sidecar(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"._"))
}
