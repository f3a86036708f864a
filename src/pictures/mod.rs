//! From a picture's file to the patches that the model sees.

#![forbid(unsafe_code)]

mod decode;
#[cfg(test)]
pub mod fixtures;
mod format;
mod pixels;
mod resize;
mod size;
#[cfg(test)]
mod tests;

use std::collections::hash_map::{Entry, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest as _, Sha256};

use crate::checkpoint::vision::{PatchLimits, VisionPlaces};
use crate::os::system::show_bytes;
use decode::Header;
pub use format::{is_picture, media_type};
pub use pixels::Pixels;
pub use size::Size;

/// The most pictures whose digests a reader remembers.
const MOST_REMEMBERED: usize = 16_384;

/// SHA-256 of all that the model is told of a picture.
pub type Digest = [u8; 32];

fn digest_of(size: Size, resized: Size, bytes: &[u8]) -> Digest {
    Sha256::new_with_prefix(format!("{size} {resized} ")).chain_update(bytes).finalize().into()
}

/// A picture as it was given.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PictureFile {
    /// What messages call it: its path, or its place in a request.
    pub name: String,
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub bytes: Arc<[u8]>,
}

impl fmt::Debug for PictureFile {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} ({} bytes)", self.name, self.bytes.len())
    }
}

fn to_base64<S: Serializer>(bytes: &[u8], out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'a, D: Deserializer<'a>>(input: D) -> Result<Arc<[u8]>, D::Error> {
    let bytes = BASE64_STANDARD.decode(String::deserialize(input)?);
    bytes.map(Arc::from).map_err(serde::de::Error::custom)
}

/// A picture that is known to be sound. It keeps its file and not its pixels, since it may wait for hours.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Picture {
    pub file: PictureFile,
    /// Upright, before shrinking.
    pub size: Size,
    pub resized: Size,
    pub digest: Digest,
    /// A bound on the memory that [`Picture::pixels`] takes.
    pub decoding_bytes: usize,
}

impl Picture {
    /// For a look at a picture without a model that sees. An error's message goes on from the picture's name.
    pub fn as_released(file: &PictureFile, most_tokens: Option<usize>) -> Result<Self> {
        let header = Header::read(&file.bytes)?;
        let limits = PatchLimits::from_settings(&serde_json::Value::Null)?;
        let size = header.size;
        let resized = size.within_tokens(limits, most_tokens.unwrap_or(usize::MAX));
        let digest = digest_of(size, resized, &header.decode(resized)?.rgb);
        Ok(Self {
            file: file.clone(),
            size,
            resized,
            digest,
            decoding_bytes: header.decoding_bytes(),
        })
    }

    pub fn tokens(&self) -> usize {
        self.resized.tokens()
    }

    pub fn pixels(&self) -> Result<Pixels> {
        let pixels = Header::read(&self.file.bytes).and_then(|header| header.decode(self.resized));
        pixels.map_err(|error| anyhow!("`{}` {error}", self.file.name))
    }
}

/// Checks and measures pictures for one model. An error's message goes on from the picture's name.
pub struct PictureReader {
    vision: Arc<VisionPlaces>,
    most_tokens: Option<usize>,
    /// The memory that decoding may take.
    most_bytes: usize,
    /// The pictures' digests by those of their files, since each turn of a chat brings them all again. The lock
    /// also has them decoded one at a time, so that many requests take no more memory than one.
    checked: Mutex<HashMap<Digest, Digest>>,
}

impl PictureReader {
    pub fn new(vision: Arc<VisionPlaces>, most_tokens: Option<usize>, most_bytes: usize) -> Self {
        Self { vision, most_tokens, most_bytes, checked: Mutex::default() }
    }

    /// From the header alone.
    pub fn tokens(&self, file: &PictureFile) -> Result<usize> {
        Ok(self.resized(&Header::read(&file.bytes)?)?.tokens())
    }

    pub fn read(&self, file: &PictureFile) -> Result<Picture> {
        let header = Header::read(&file.bytes)?;
        let resized = self.resized(&header)?;
        let size = header.size;
        let decoding_bytes = header.decoding_bytes();
        ensure!(
            decoding_bytes <= self.most_bytes,
            "has {size} pixels, which take {} to decode, and memory allows {}.\nSave it at a smaller size, or raise --memory.",
            show_bytes(decoding_bytes as u64),
            show_bytes(self.most_bytes as u64)
        );
        let of_file = digest_of(size, resized, &file.bytes);
        let mut checked = self.checked.lock().unwrap_or_else(PoisonError::into_inner);
        if checked.len() == MOST_REMEMBERED {
            checked.clear();
        }
        let digest = match checked.entry(of_file) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(place) => {
                *place.insert(digest_of(size, resized, &header.decode(resized)?.rgb))
            }
        };
        Ok(Picture { file: file.clone(), size, resized, digest, decoding_bytes })
    }

    fn resized(&self, header: &Header) -> Result<Size> {
        let vision = self.vision.open().map_err(|error| anyhow!("is a picture, but {error:#}"))?;
        Ok(header.size.within_tokens(vision.limits, self.most_tokens.unwrap_or(usize::MAX)))
    }
}
