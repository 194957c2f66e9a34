//! Good inputs, from file to file.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use image::{DynamicImage, ImageFormat, RgbImage};

use super::{Folders, encode, jpeg_with_exif, palette_png, picture, png};

#[test]
fn every_png_layout_and_size_is_kept() {
    let (folders, mut images) = (Folders::new(), Vec::<DynamicImage>::new());
    for (width, height) in [(1, 1), (1, 9), (9, 1), (37, 21)] {
        let p = picture(width, height);
        images.extend([p.to_luma8().into(), p.to_luma_alpha8().into(), p.to_rgb8().into()]);
        images.extend([p.to_luma16().into(), p.to_luma_alpha16().into(), p.to_rgb16().into()]);
        images.extend([p.to_rgba8().into(), p]);
    }
    images.iter().enumerate().for_each(|(i, image)| folders.add(format!("{i}.png"), png(image)));
    // Where there is a GPU, `auto` runs every kernel.
    for backend in ["host", "sim", "auto"] {
        let outcome = folders.run_on(&["in"], backend, &["--check", "--backend", backend]).unwrap();
        assert_eq!(outcome.complaints, [""; 0]);
        assert!(outcome.log.contains("from the host back end: 0 "), "{}", outcome.log);
        for (i, image) in images.iter().enumerate() {
            folders.assert_result(format!("{backend}/{i}.png"), image);
        }
    }
}

#[test]
fn a_palette_becomes_rgb() {
    let folders = Folders::new();
    folders.add("palette.png", palette_png(2, 1, &[0, 0, 1]));
    folders.run(&[]);
    let colours = RgbImage::from_raw(2, 1, vec![40, 0, 0, 0, 0, 40]).unwrap();
    folders.assert_result("out/palette.png", &colours.into());
}

#[test]
fn contents_decide_the_format_and_any_name_will_do() {
    let (folders, image) = (Folders::new(), picture(20, 12));
    let colour = encode(&image.to_rgb8().into(), ImageFormat::Jpeg);
    let grey = encode(&image.to_luma8().into(), ImageFormat::Jpeg);
    folders.add("colour.JPG", &colour);
    folders.add("grey.png", &grey);
    folders.add("v1.2.dat", png(&image));
    folders.add(OsStr::from_bytes(b"caf\xE9.PNG"), png(&image));
    folders.add("notes.txt", "not an image, and not named like one");
    assert_eq!(folders.run(&[]).complaints, [""; 0]);
    folders.assert_result("out/colour.png", &image::load_from_memory(&colour).unwrap());
    folders.assert_result("out/grey.png", &image::load_from_memory(&grey).unwrap());
    folders.assert_result("out/v1.2.png", &image);
    folders.assert_result(OsStr::from_bytes(b"out/caf\xE9.png"), &image);
    assert_eq!(fs::read_dir(folders.path("out")).unwrap().count(), 4);
}

#[test]
fn exif_orientation_is_applied() {
    // One entry: tag 0x112, orientation, is 6, a quarter turn clockwise.
    let exif = b"MM\0\x2A\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let (folders, file) = (Folders::new(), jpeg_with_exif(&picture(24, 10), exif));
    folders.add("turned.jpg", &file);
    folders.run(&[]);
    folders.assert_result("out/turned.png", &image::load_from_memory(&file).unwrap().rotate90());
}

#[test]
fn no_output_replaces_another_or_an_input() {
    let (folders, first, second) = (Folders::new(), picture(3, 4), picture(5, 6));
    folders.add("a.jpg", png(&first));
    folders.add("a.png", png(&second));
    folders.run(&[]);
    folders.assert_result("out/a.png", &first);
    folders.assert_result("out/a-2.png", &second);

    folders.run_on(&["in"], "out/../in", &[]).unwrap();
    assert_eq!(fs::read(folders.path("in/a.png")).unwrap(), png(&second));
    folders.assert_result("in/a-2.png", &first);
    folders.assert_result("in/a-3.png", &second);
}

#[test]
fn frames_of_one_size_need_no_driver_allocation_after_warm_up() {
    let (folders, file) = (Folders::new(), png(&picture(64, 64)));
    (0..40).for_each(|i| folders.add(format!("{i}.png"), &file));
    let log = folders.run(&["--budget", "1MiB"]).log;
    assert!(log.contains("40 done") && log.contains(" 0 after warm-up"), "{log}");
}

#[test]
fn a_budget_of_two_frames_is_enough() {
    // 64 KiB a frame.
    let (folders, image) = (Folders::new(), picture(128, 64));
    (0..8).for_each(|i| folders.add(format!("{i}.png"), png(&image)));
    assert_eq!(folders.run(&["--budget", "128KiB"]).complaints, [""; 0]);
    (0..8).for_each(|i| folders.assert_result(format!("out/{i}.png"), &image));
}
