//! Pictures and files in requests. They come only as base64, since the server fetches nothing and opens no path.
//! An error's message goes on from the part's name.

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};

use super::content::Piece;
use crate::pictures::{PictureFile, media_type};

const REMEDY: &str = "Send the picture itself, as data:image/png;base64,… or the like.";

/// The stated media type is ignored, since clients often get it wrong.
fn payload(url: &str) -> Option<&str> {
    let (head, encoded) = url.trim_start().split_once(',')?;
    let head = head.to_ascii_lowercase();
    (head.starts_with("data:") && head.ends_with(";base64")).then_some(encoded)
}

/// Takes a `data:` URL, or bare base64.
pub fn decode(text: &str) -> Option<Vec<u8>> {
    // The `base64` command breaks its lines.
    let encoded = String::from_iter(payload(text).unwrap_or(text).split_ascii_whitespace());
    BASE64_STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).ok()
}

pub fn picture(url: &str) -> Result<Piece> {
    let encoded = payload(url).with_context(|| {
        format!("has no `data:` URL in base64, and millrace fetches nothing.\n{REMEDY}")
    })?;
    let bytes = decode(encoded);
    let bytes = bytes.ok_or_else(|| anyhow!("has a URL whose base64 is not valid.\n{REMEDY}"))?;
    Ok(Piece::Picture(PictureFile { name: String::new(), bytes: bytes.into() }))
}

/// A file as OpenAI's APIs have it.
pub fn file(name: String, file_data: Option<&str>) -> Result<Piece> {
    let file_data = file_data.context(
        "has no `file_data`, and millrace fetches nothing.\nSend the file itself, as data:application/pdf;base64,… or the like.",
    )?;
    let bytes = decode(file_data).context("has `file_data` that is not valid base64.")?;
    Ok(Piece::File { name, bytes })
}

pub fn write(file: &PictureFile) -> String {
    format!("data:{};base64,{}", media_type(&file.bytes), BASE64_STANDARD.encode(&file.bytes))
}
