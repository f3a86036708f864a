use std::io::Cursor;

use image::codecs::png::PngEncoder;
use image::{DynamicImage, ImageBuffer, ImageEncoder, ImageFormat, Luma, Rgb, RgbImage};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::fixtures::*;
use super::*;
use crate::checkpoint::hex;
use crate::checkpoint::vision::PatchLimits;
use crate::compute::testing::{Random, seeded};

fn size(pair: &Value) -> Size {
    let [width, height] = serde_json::from_value(pair.clone()).unwrap();
    Size { width, height }
}

fn file(bytes: &[u8]) -> PictureFile {
    PictureFile { name: "it".into(), bytes: bytes.into() }
}

fn encoded(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn decoded(bytes: &[u8]) -> Result<Pixels> {
    Header::read(bytes).and_then(|header| header.decode(header.size))
}

/// Few colours, so that a palette holds them all.
fn stripes() -> RgbImage {
    RgbImage::from_fn(37, 20, |x, y| Rgb([(x / 5 * 30) as u8, (y / 4 * 50) as u8, 200]))
}

#[test]
fn the_golden_pictures_give_their_pinned_patches() {
    let limits = PatchLimits { in_all: 160, on_one_side: 24 };
    for case in vision_json("pictures")["pictures"].as_array().unwrap() {
        let file = golden_file(case["file"].as_str().unwrap());
        let header = Header::read(&file.bytes).unwrap();
        let resized = header.size.within(limits);
        assert_eq!([header.size, resized], [size(&case["size"]), size(&case["resized"])]);
        let pixels = header.decode(resized).unwrap();
        let grid = resized.grid();
        let mut hash = Sha256::new();
        for index in 0..grid.area() {
            let patch = pixels.patch(index / grid.width, index % grid.width);
            hash.update(bytemuck::cast_slice::<_, u8>(&patch));
        }
        assert_eq!(hex(&hash.finalize()), case["patches_sha256"], "{}", file.name);
    }
}

#[test]
fn the_releases_limits_give_the_golden_sizes() {
    let limits = PatchLimits::from_settings(&Value::Null).unwrap();
    for case in vision_json("release")["sizes"].as_array().unwrap() {
        let resized = size(&case["size"]).within(limits);
        assert_eq!(resized, size(&case["resized"]));
        assert_eq!(resized.grid(), size(&json!([case["grid_cols"], case["grid_rows"]])));
        assert_eq!(resized.tokens(), case["tokens"]);
    }
}

#[test]
fn the_same_pixels_have_one_digest_in_every_lossless_format() {
    let model = seeing();
    let digest = |image: RgbImage, format| {
        reader(model.path()).read(&file(&encoded(image, format))).unwrap().digest
    };
    let expected = digest(stripes(), ImageFormat::Png);
    for format in [ImageFormat::WebP, ImageFormat::Gif] {
        assert_eq!(digest(stripes(), format), expected, "{format:?}");
    }
    let mut changed = stripes();
    changed[(36, 19)].0[2] += 1;
    assert_ne!(digest(changed, ImageFormat::Png), expected);
}

#[test]
fn sixteen_bits_keep_their_upper_eight() {
    let grey = ImageBuffer::from_pixel(1, 1, Luma([0x12ff_u16]));
    assert_eq!(decoded(&encoded(grey, ImageFormat::Png)).unwrap().rgb, [0x12; 3]);
}

#[test]
fn all_eight_orientations_are_turned_upright() {
    let expected: [&[u8]; 8] = [
        &[1, 2, 3, 4, 5, 6],
        &[3, 2, 1, 6, 5, 4],
        &[6, 5, 4, 3, 2, 1],
        &[4, 5, 6, 1, 2, 3],
        &[1, 4, 2, 5, 3, 6],
        &[4, 1, 5, 2, 6, 3],
        &[6, 3, 5, 2, 4, 1],
        &[3, 6, 2, 5, 1, 4],
    ];
    for (orientation, levels) in (1..).zip(expected) {
        let exif = [b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0", &[orientation, 0, 0, 0][..]];
        let mut png = Vec::new();
        let mut encoder = PngEncoder::new(&mut png);
        encoder.set_exif_metadata(exif.concat()).unwrap();
        encoder.write_image(expected[0], 3, 2, image::ExtendedColorType::L8).unwrap();
        let pixels = decoded(&png).unwrap();
        assert_eq!(pixels.size.width, if orientation <= 4 { 3 } else { 2 });
        assert_eq!(Vec::from_iter(pixels.rgb.into_iter().step_by(3)), levels, "{orientation}");
    }
}

#[test]
fn what_cannot_be_read_is_refused_with_its_cause_and_a_remedy() {
    let model = seeing();
    // The size in a GIF's header has no checksum.
    let gif_of = |side: u16| {
        let mut gif = encoded(stripes(), ImageFormat::Gif);
        gif.splice(6..10, side.to_le_bytes().repeat(2));
        gif
    };
    let cases: [(&[u8], &str, &str); 7] = [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is a HEIC picture", "sips -s format jpeg"),
        (b"II*\0\x08\0\0\0", "TIFF format", "Save it as PNG"),
        (b"BMW, November's invoice", "is not a PNG", "Save it"),
        (b"", "is empty", "Check"),
        (&golden_file("photo.jpg").bytes[..2000], "cut short", "Copy it again"),
        (&gif_of(60_000), "60000x60000 pixels, past the limit", "smaller size"),
        (&gif_of(10_000), "1.2 GB to decode", "--memory"),
    ];
    for (bytes, cause, remedy) in cases {
        let message = reader(model.path()).read(&file(bytes)).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains(remedy), "{message}");
    }
    assert!(is_picture(cases[0].0) && !is_picture(cases[2].0));
}

fn samples() -> Vec<Vec<u8>> {
    let golden = ["photo.jpg", "turned.jpg", "chart.png", "glass.png"].map(golden_file);
    let others = [ImageFormat::WebP, ImageFormat::Gif].map(|format| encoded(stripes(), format));
    golden.iter().map(|file| file.bytes.to_vec()).chain(others).collect()
}

#[test]
fn a_cut_picture_is_refused_or_has_all_its_pixels() {
    let mut random = Random::new(1);
    for (number, whole) in samples().iter().enumerate() {
        let expected = decoded(whole).unwrap().rgb;
        let anywhere = Vec::from_iter((0..100).map(|_| random.below(whole.len())));
        for length in anywhere.into_iter().chain(whole.len() - 30..whole.len()) {
            let is_sound = decoded(&whole[..length]).map_or(true, |pixels| pixels.rgb == expected);
            assert!(is_sound, "sample {number}, cut to {length} of {} bytes", whole.len());
        }
    }
}

#[test]
fn an_altered_picture_never_panics_and_keeps_the_size_that_was_planned_for() {
    let model = seeing();
    let reader = PictureReader::new(places(model.path()), None, 12 << 20);
    let mut random = Random::new(2);
    let mut accepted = 0;
    for whole in samples() {
        for round in 0..400 {
            let mut bytes = whole.clone();
            // Every other round aims at the header.
            let reach = if round % 2 == 0 { bytes.len() } else { bytes.len().min(200) };
            for _ in 0..=random.below(3) {
                bytes[random.below(reach)] = random.below(256) as u8;
            }
            let Ok(picture) = reader.read(&file(&bytes)) else { continue };
            assert_eq!(picture.pixels().unwrap().rgb.len(), 3 * picture.resized.area());
            accepted += 1;
        }
    }
    assert!(accepted > 100, "only {accepted} were decoded");
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_ceiling_on_tokens_holds_for_any_shape(width in 1..9000usize, height in 1..9000usize, thin in 0..14u32, most in 1..3000usize) {
        let limits = PatchLimits::from_settings(&Value::Null).unwrap();
        let size = Size { width, height: (height >> thin).max(1) };
        let resized = size.within_tokens(limits, most);
        prop_assert!(resized.tokens() <= most);
        prop_assert!(2 * resized.tokens() >= most.min(size.within(limits).tokens()));
    }
}
