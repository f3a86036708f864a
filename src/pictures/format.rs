//! A picture's format, told by its first bytes.

use anyhow::{Result, bail};
use image::ImageFormat::{self, Avif, Gif, Jpeg, Png, Tiff, WebP};

/// The brands of HEIF files, which follow `ftyp`.
const HEIC_BRANDS: [&[u8]; 6] = [b"heic", b"heix", b"heim", b"hevc", b"mif1", b"msf1"];

fn supported(bytes: &[u8]) -> Option<ImageFormat> {
    image::guess_format(bytes).ok().filter(|format| [Png, Jpeg, WebP, Gif].contains(format))
}

fn unsupported(bytes: &[u8]) -> Option<&'static str> {
    let brand = bytes.get(4..12).and_then(|start| start.strip_prefix(b"ftyp"));
    match image::guess_format(bytes) {
        Ok(Avif) => Some("AVIF"),
        Ok(Tiff) => Some("TIFF"),
        _ if brand.is_some_and(|brand| HEIC_BRANDS.contains(&brand)) => Some("HEIC"),
        // A text may begin with the same two letters.
        _ if bytes.starts_with(b"BM") && bytes.get(6..10) == Some(&[0; 4]) => Some("BMP"),
        _ => None,
    }
}

/// Whether the file is meant as a picture, even if it cannot be read.
pub fn is_picture(bytes: &[u8]) -> bool {
    supported(bytes).is_some() || unsupported(bytes).is_some()
}

pub fn media_type(bytes: &[u8]) -> &'static str {
    supported(bytes).map_or("application/octet-stream", |format| format.to_mime_type())
}

pub fn format_of(bytes: &[u8]) -> Result<ImageFormat> {
    match (supported(bytes), unsupported(bytes)) {
        (Some(format), _) => Ok(format),
        (None, Some("HEIC")) => bail!(
            "is a HEIC picture, which millrace cannot read.\nConvert it to JPEG: on a Mac with `sips -s format \
             jpeg IN.heic --out OUT.jpg`, and elsewhere with `heif-convert IN.heic OUT.jpg`. An iPhone writes \
             JPEG with Settings > Camera > Formats > Most Compatible."
        ),
        (None, Some(name)) => {
            bail!("is in the {name} format, which millrace cannot read.\nSave it as PNG or JPEG.")
        }
        (None, None) if bytes.is_empty() => bail!("is empty.\nCheck that it is the right file."),
        (None, None) => bail!("is not a PNG, JPEG, WebP or GIF picture.\nSave it as one of those."),
    }
}
