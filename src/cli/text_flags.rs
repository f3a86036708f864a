//! How the commands read a user's text files.

use std::path::Path;

use anyhow::{Result, anyhow};
use serde_json::Value;

use crate::os::TextReader;
use crate::os::encoding::{Encoding, parse_encoding};
use crate::text::json::mend_surrogates;

/// Several times what K3's context holds of ordinary text.
pub const LARGEST_TEXT_BYTES: u64 = 16_000_000;

#[derive(clap::Args)]
pub struct TextFlags {
    /// The encoding of the text that is read, such as windows-1250 or shift_jis [default: detected]
    #[arg(long, value_name = "NAME", value_parser = parse_encoding)]
    pub encoding: Option<&'static Encoding>,
}

impl TextFlags {
    pub fn reader(&self) -> TextReader {
        TextReader { largest_bytes: LARGEST_TEXT_BYTES, encoding: self.encoding }
    }

    pub fn read_json(&self, path: &Path) -> Result<Value> {
        self.read_json_up_to(path, 4 * LARGEST_TEXT_BYTES)
    }

    pub fn read_json_up_to(&self, path: &Path, largest_bytes: u64) -> Result<Value> {
        let reader = TextReader { largest_bytes, ..self.reader() };
        let text = reader.file(path)?;
        serde_json::from_str(&mend_surrogates(&text)).map_err(|error| {
            anyhow!("{} is not valid JSON: {error}.\nCorrect it there.", path.display())
        })
    }
}
