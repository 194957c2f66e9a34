//! Bad files, flags and output folders.

use std::fs;
use std::os::unix::fs::symlink;

use super::{Folders, jpeg_with_exif, palette_png, picture, png};

#[test]
fn bad_files_are_named_and_skipped() {
    let (folders, image) = (Folders::new(), picture(40, 40));
    // The Exif data holds an end marker, as a thumbnail would.
    let (good, jpeg) = (png(&image), jpeg_with_exif(&image, &[0xFF, 0xD9]));
    let mut corrupt = good.clone();
    corrupt[good.len() / 2] ^= 0xFF;
    folders.add("good.png", &good);
    folders.add("corrupt.png", corrupt);
    folders.add("short.png", &good[..good.len() / 2]);
    folders.add("short.jpg", &jpeg[..jpeg.len() - 20]);
    folders.add("nothing.png", "");
    folders.add("huge.png", palette_png(100_000, 100_000, &[0]));
    folders.add("wide.png", png(&picture(2048, 16)));
    symlink("nowhere", folders.path("in/link.png")).unwrap();
    fs::create_dir(folders.path("empty")).unwrap();

    let outcome = folders.run_on(&["in", "empty", "absent"], "out", &["--budget", "128KiB"]);
    let complaints = outcome.unwrap().complaints;
    let expected = [
        "corrupt.png: Format error",
        "short.png: unexpected end of file",
        "short.jpg: the JPEG data is truncated",
        "nothing.png: not a PNG or JPEG file",
        "huge.png: 100000x100000 pixels are over the limit of 2.00 GiB",
        "wide.png: a band of its rows needs 288.00 KiB, but the budget is 128.00 KiB",
        "link.png: No such file",
        "empty: the folder has no PNG or JPEG files",
        "absent: No such file",
    ];
    for text in expected {
        assert!(complaints.iter().any(|line| line.contains(text)), "{text}: {complaints:#?}");
    }
    assert_eq!(complaints.len(), expected.len());
    folders.assert_result("out/good.png", &image);
    assert_eq!(fs::read_dir(folders.path("out")).unwrap().count(), 1);
}

#[test]
fn a_folders_other_images_are_named_and_its_sidecars_are_not() {
    let (folders, image) = (Folders::new(), picture(4, 4));
    for name in ["photo.png", "._real.png"] {
        folders.add(name, png(&image));
    }
    for name in ["._photo.jpg", "._photo.png", "._a.webp", ".DS_Store", "notes.txt"] {
        folders.add(name, b"\0\x05\x16\x07\0\x02\0\0Mac OS X        ");
    }
    let others: [(&str, &[u8]); 7] = [
        ("a.webp", b"RIFF\0\0\0\0WEBPVP8 "),
        ("b.TIFF", b"II*\0"),
        ("c.gif", b""),
        ("d.HEIC", b""),
        ("e.cr3", b""),
        ("gif-by-content", b"GIF89a"),
        ("heic-by-content", b"\0\0\0\x18ftypheic"),
    ];
    others.iter().for_each(|(name, contents)| folders.add(name, contents));
    fs::create_dir(folders.path("in/folder.gif")).unwrap();

    let outcome = folders.run(&[]);
    assert_eq!(outcome.complaints, [""; 0]);
    let skipped: Vec<_> = outcome.log.lines().filter(|line| line.starts_with("Skipping")).collect();
    assert_eq!(skipped.len(), others.len(), "{skipped:#?}");
    for (line, (name, _)) in skipped.iter().zip(others) {
        assert!(line.contains(&format!("{name}: only PNG and JPEG")), "{line}");
    }
    assert!(outcome.log.contains("2 done, 0 failed"), "{}", outcome.log);
    folders.assert_result("out/._real.png", &image);
}

#[test]
fn an_output_that_cannot_be_written_is_reported() {
    let folders = Folders::new();
    folders.add("a.png", png(&picture(2, 2)));
    let error = folders.run_on(&["in"], "in/a.png/out", &[]).err().unwrap();
    assert!(error.to_string().starts_with("cannot write to the folder"), "{error}");

    fs::create_dir_all(folders.path("out/a.png")).unwrap();
    assert!(folders.run(&[]).complaints[0].contains("a.png: cannot write"));
    assert_eq!(fs::read_dir(folders.path("out")).unwrap().count(), 1);
}

#[test]
fn bad_flags_are_explained() {
    for (flags, text) in [
        (["--budget", "lots"], "not a size"),
        (["--budget", "128KiB"], "4K frames do not fit"),
        (["--backend", "tpu"], "not auto, cuda, host or sim"),
        (["--frames", "0"], "not in 1.."),
    ] {
        let error = Folders::new().run_on(&[], "out", &flags).err().unwrap();
        assert!(error.to_string().contains(text), "{error}");
    }
}
