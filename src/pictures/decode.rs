//! From a file's bytes to upright 8-bit pixels. An error's message goes on from the picture's name.

use std::fmt::Display;
use std::io::Cursor;

use anyhow::{Result, anyhow, ensure};
use image::metadata::Orientation::{self, Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage, RgbaImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::format::format_of;
use super::resize::Raster;
use super::{Pixels, Size};

/// Pillow's ceiling, and so that of Moonshot's own code.
const MOST_PIXELS: usize = 178_956_970;
/// JPEG's own limit.
const LONGEST_SIDE: usize = 65_535;
/// What a decoder may take besides its pixels: profiles, comments, tables and rows.
const OTHER_BYTES: usize = 8 << 20;
/// Beside the decoded pixels there are a decoder's coefficients or frame, and later two copies in 8 bits.
const FURTHER_BYTES_A_PIXEL: usize = 8;

/// What a file says of itself before it is decoded.
pub struct Header<'a> {
    bytes: &'a [u8],
    format: ImageFormat,
    orientation: Orientation,
    decoded_bytes: usize,
    /// Upright.
    pub size: Size,
}

fn damaged(cause: impl Display) -> anyhow::Error {
    let cause = cause.to_string().replace('\n', " ");
    let cause = cause.trim().trim_end_matches('.');
    anyhow!("is damaged or cut short ({cause}).\nCopy it again, or save it anew as PNG or JPEG.")
}

fn decoder(bytes: &[u8], format: ImageFormat, most_bytes: usize) -> Result<impl ImageDecoder> {
    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(most_bytes as u64);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    reader.into_decoder().map_err(damaged)
}

impl<'a> Header<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        let format = format_of(bytes)?;
        let mut decoder = decoder(bytes, format, OTHER_BYTES + bytes.len())?;
        let (width, height) = decoder.dimensions();
        let orientation = decoder.orientation().map_err(damaged)?;
        let is_on_its_side =
            matches!(orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
        let [width, height] = if is_on_its_side { [height, width] } else { [width, height] };
        let size = Size { width: width as usize, height: height as usize };
        ensure!(size.area() > 0, damaged("it has no pixels"));
        ensure!(
            size.area() <= MOST_PIXELS && size.width.max(size.height) <= LONGEST_SIDE,
            "has {size} pixels, past the limit of {MOST_PIXELS} in all and {LONGEST_SIDE} on a side.\nSave it at a smaller size."
        );
        Ok(Self { bytes, format, orientation, decoded_bytes: decoder.total_bytes() as usize, size })
    }

    /// A bound on the memory that [`Header::decode`] takes.
    pub fn decoding_bytes(&self) -> usize {
        self.decoded_bytes
            + FURTHER_BYTES_A_PIXEL * self.size.area()
            + self.bytes.len()
            + OTHER_BYTES
    }

    pub fn decode(&self, resized: Size) -> Result<Pixels> {
        let mut image = match self.format {
            ImageFormat::Jpeg => decode_jpeg(self.bytes)?,
            format => {
                let decoder =
                    decoder(self.bytes, format, self.decoding_bytes() - self.decoded_bytes)?;
                in_eight_bits(DynamicImage::from_decoder(decoder).map_err(damaged)?)
            }
        };
        image.apply_orientation(self.orientation);
        let channels = image.color().channel_count().into();
        let raster = Raster { size: self.size, channels, samples: image.into_bytes() };
        ensure!(raster.samples.len() == channels * self.size.area(), damaged("its size changes"));
        let raster = match self.has_palette() {
            _ if resized == self.size => raster,
            true => raster.picked(resized),
            false => raster.filtered(resized),
        };
        Ok(Pixels::from(raster))
    }

    /// Pillow does not filter these, nor pictures of one bit. The decoder hides both.
    fn has_palette(&self) -> bool {
        const DEPTH_AND_COLOUR: std::ops::Range<usize> = 24..26;
        match self.format {
            ImageFormat::Png => matches!(self.bytes[DEPTH_AND_COLOUR], [1, _] | [_, 3]),
            format => format == ImageFormat::Gif,
        }
    }
}

/// `image` would fill in what a cut or damaged JPEG lacks, and the model would read half a receipt.
fn decode_jpeg(bytes: &[u8]) -> Result<DynamicImage> {
    let options = DecoderOptions::default()
        .set_strict_mode(true)
        // Without its SIMD code, every machine gets the same pixels.
        .set_use_unsafe(false)
        .set_max_width(LONGEST_SIDE)
        .set_max_height(LONGEST_SIDE)
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
    let rgb = decoder.decode().map_err(damaged)?;
    let (width, height) = decoder.dimensions().unwrap_or_default();
    let image = RgbImage::from_raw(width as u32, height as u32, rgb);
    image.map(DynamicImage::from).ok_or_else(|| damaged("it has too few pixels"))
}

/// RGB or RGBA. Of 16 bits it keeps the upper 8, where `image` would round.
fn in_eight_bits(image: DynamicImage) -> DynamicImage {
    let colour = image.color();
    if colour.bytes_per_pixel() == colour.channel_count() {
        return if colour.has_alpha() {
            image.into_rgba8().into()
        } else {
            image.into_rgb8().into()
        };
    }
    let (width, height) = (image.width(), image.height());
    let upper = |samples: Vec<u16>| samples.iter().map(|sample| (sample >> 8) as u8).collect();
    let narrow = if colour.has_alpha() {
        RgbaImage::from_raw(width, height, upper(image.into_rgba16().into_raw())).map(Into::into)
    } else {
        RgbImage::from_raw(width, height, upper(image.into_rgb16().into_raw())).map(Into::into)
    };
    narrow.expect("it has as many samples as before")
}
