//! Files as people save them, files that lie, and the rules of size.

use std::io::Cursor;

use hf2q_vision::{CellGrid, Error, Image, ImageSize, Interpolation, MAX_BYTES, Patching, ResizeRule};
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageBuffer, ImageEncoder, ImageFormat, Luma, LumaA, Rgb, Rgba};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];
const QWEN: ResizeRule = ResizeRule::Within { least: 65_536, most: 16_777_216 };
const GEMMA: ResizeRule = ResizeRule::Filling(280 * 48 * 48);
const MISTRAL: ResizeRule = ResizeRule::LongestSide(1540);

fn saved(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn plain(width: u32, height: u32, colour: [u8; 3]) -> DynamicImage {
    ImageBuffer::from_pixel(width, height, Rgb(colour)).into()
}

#[test]
fn every_kind_of_pixel_becomes_opaque_rgb() {
    let png = |image: DynamicImage| saved(image, ImageFormat::Png);
    let cases = [
        ("grey", png(ImageBuffer::from_pixel(2, 2, Luma([90_u8])).into()), [90; 3]),
        (
            "16 bits are scaled, not cut",
            png(ImageBuffer::from_pixel(2, 2, Luma([0x8080_u16])).into()),
            [128; 3],
        ),
        ("transparent", png(ImageBuffer::from_pixel(2, 2, Rgba([9_u8, 9, 9, 0])).into()), [255; 3]),
        ("half transparent", png(ImageBuffer::from_pixel(2, 2, LumaA([0_u8, 128])).into()), [127; 3]),
        ("WebP", saved(plain(2, 2, [1, 2, 3]), ImageFormat::WebP), [1, 2, 3]),
        ("GIF", saved(plain(2, 2, [1, 2, 3]), ImageFormat::Gif), [1, 2, 3]),
    ];
    for (why, file, colour) in cases {
        assert_eq!(Image::new(file).unwrap().decode().unwrap().rgb(), colour.repeat(4), "{why}");
    }
}

#[test]
fn a_photograph_is_turned_as_its_tags_say() {
    let left_is_white = ImageBuffer::from_fn(32, 16, |x, _| Rgb([if x < 16 { 255_u8 } else { 0 }; 3]));
    let turn_right = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    let mut file = Vec::new();
    let mut encoder = JpegEncoder::new(&mut file);
    encoder.set_exif_metadata(turn_right.to_vec()).unwrap();
    left_is_white.write_with_encoder(encoder).unwrap();

    let image = Image::new(file).unwrap();
    let pixels = image.decode().unwrap();
    assert_eq!([image.size(), pixels.size()], [ImageSize { width: 16, height: 32 }; 2]);
    let (top, bottom) = pixels.rgb().split_at(pixels.rgb().len() / 2);
    assert!(top.iter().all(|&value| value > 240) && bottom.iter().all(|&value| value < 15));
}

#[test]
fn limits_are_checked_from_the_header() {
    let mut boasting = saved(plain(1, 1, [0; 3]), ImageFormat::Gif);
    boasting[6..10].fill(0xff);
    assert!(matches!(Image::new(boasting), Err(Error::TooManyPixels { .. })));
    assert!(matches!(Image::new(vec![0; MAX_BYTES + 1]), Err(Error::TooManyBytes)));
    for other in [&b""[..], b"<svg/>", b"BM\0\0\0\0\0\0\0\0\0\0\0\0"] {
        assert!(matches!(Image::new(other.to_vec()), Err(Error::UnknownFormat)));
    }
}

#[test]
fn grids_are_those_of_the_processors() {
    let cases = [
        ("halves go to the even cell", QWEN, 32, [1040, 1072], [32, 34]),
        ("small", QWEN, 32, [10, 20], [6, 12]),
        ("too large", QWEN, 32, [6000, 8000], [110, 147]),
        ("a screen", GEMMA, 48, [1080, 1920], [12, 22]),
        ("small", GEMMA, 48, [3, 3], [16, 16]),
        ("a line", GEMMA, 48, [2, 4000], [1, 280]),
        ("a screen", MISTRAL, 28, [1080, 1920], [31, 55]),
        ("up to whole cells", MISTRAL, 28, [29, 3], [2, 1]),
        ("a line", MISTRAL, 28, [2, 4000], [1, 55]),
        ("any shape", ResizeRule::Square(16), 56, [2, 4000], [16, 16]),
    ];
    for (why, sizing, side, [height, width], [rows, columns]) in cases {
        assert_eq!(sizing.grid(ImageSize { width, height }, side), CellGrid { rows, columns }, "{why}");
    }
}

#[test]
fn a_cells_patches_are_neighbours() {
    let patching = Patching {
        patch: 1,
        merge: 2,
        sizing: QWEN,
        interpolation: Interpolation::Bicubic,
        mean: [0.0; 3],
        deviation: [1.0 / 255.0; 3],
    };
    let places = ImageBuffer::from_fn(4, 2, |x, y| Rgb([y as u8, x as u8, 7]));
    let grid = CellGrid { rows: 1, columns: 2 };
    let pixels = patching.pixels(&Image::new(saved(places, ImageFormat::Png)).unwrap(), grid).unwrap();
    for (patch, [y, x]) in
        [[0, 0], [0, 1], [1, 0], [1, 1], [0, 2], [0, 3], [1, 2], [1, 3]].into_iter().enumerate()
    {
        let mut values = [0.0; 3];
        patching.read(&pixels, patching.place(grid, patch), &mut values);
        assert_eq!(values.map(|value| value.round() as u8), [y, x, 7]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_grid_is_within_its_budget(shifts in [0..26_u32, 0..26_u32], odd in 0..999_usize, cells in 1..5000_usize) {
        let size = ImageSize { width: (1 << shifts[0]) + odd, height: 1 << shifts[1] };
        for sizing in [QWEN, GEMMA, MISTRAL] {
            let grid = sizing.with_cells(cells, 32).grid(size, 32);
            prop_assert!((1..=cells).contains(&grid.cells()), "{sizing:?} gave {grid:?}");
        }
    }

    #[test]
    fn resizing_keeps_a_plain_colour(from in [1..90_u32, 1..90_u32], to in [1..90_usize, 1..90_usize], colour: [u8; 3], is_cubic: bool) {
        let pixels = Image::new(saved(plain(from[0], from[1], colour), ImageFormat::Png)).unwrap().decode().unwrap();
        let kind = if is_cubic { Interpolation::Bicubic } else { Interpolation::Bilinear };
        let resized = pixels.resized(ImageSize { width: to[0], height: to[1] }, kind);
        prop_assert_eq!(resized.rgb(), colour.repeat(to[0] * to[1]));
    }

    #[test]
    fn a_damaged_file_is_refused_or_has_its_stated_size(format in 0..4_usize, at: usize, value: u8, is_cut: bool) {
        let mut file = saved(ImageBuffer::from_fn(9, 7, |x, y| Rgb([(x * y) as u8; 3])), FORMATS[format]);
        let at = at % file.len();
        if is_cut { file.truncate(at) } else { file[at] = value }
        if let Ok((image, pixels)) = Image::new(file).and_then(|image| Ok((image.clone(), image.decode()?))) {
            prop_assert_eq!((pixels.size(), pixels.rgb().len()), (image.size(), 3 * image.size().area()));
        }
    }
}
