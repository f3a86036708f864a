//! Pictures in requests. They come only as `data:` URLs, since the server fetches nothing and opens no path.

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};

use crate::pictures::{PictureFile, media_type};

const REMEDY: &str = "Send the picture itself, as data:image/png;base64,… or the like.";

/// The stated media type is ignored, since clients often get it wrong. An error goes on from the part's name.
pub fn read(url: &str) -> Result<PictureFile> {
    let parts = url.trim_start().split_once(',');
    let is_base64 = |(head, _): &(&str, &str)| {
        let head = head.to_ascii_lowercase();
        head.starts_with("data:") && head.ends_with(";base64")
    };
    let (_, encoded) = parts.filter(is_base64).with_context(|| {
        format!("has no `data:` URL in base64, and millrace fetches nothing.\n{REMEDY}")
    })?;
    // The `base64` command breaks its lines.
    let encoded = String::from_iter(encoded.split_ascii_whitespace());
    let bytes = BASE64_STANDARD_NO_PAD.decode(encoded.trim_end_matches('='));
    let bytes = bytes.map_err(|_| anyhow!("has a URL whose base64 is not valid.\n{REMEDY}"))?;
    Ok(PictureFile { name: String::new(), bytes: bytes.into() })
}

pub fn write(file: &PictureFile) -> String {
    format!("data:{};base64,{}", media_type(&file.bytes), BASE64_STANDARD.encode(&file.bytes))
}
