//! A file that goes with a message, from `run --file` or `/file`. Its bytes say whether it is a picture.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::os::system::show_bytes;
use crate::os::{TextReader, unreadable};
use crate::pictures::{PictureFile, is_picture};
use crate::text::Part;

const LARGEST_PICTURE_BYTES: u64 = 100_000_000;
/// Enough to tell a picture's format.
const START_BYTES: u64 = 16;

pub fn read(path: &Path, reader: TextReader) -> Result<Part> {
    let name = path.display();
    let failed = |error| unreadable(&name, error);
    let mut file = File::open(path).map_err(failed)?;
    let mut bytes = Vec::new();
    (&mut file).take(START_BYTES).read_to_end(&mut bytes).map_err(failed)?;
    if is_picture(&bytes) {
        file.take(LARGEST_PICTURE_BYTES).read_to_end(&mut bytes).map_err(failed)?;
        ensure!(
            bytes.len() as u64 <= LARGEST_PICTURE_BYTES,
            "{name} is larger than the limit of {}.\nSave it at a smaller size, or as JPEG.",
            show_bytes(LARGEST_PICTURE_BYTES)
        );
        return Ok(Part::Picture(PictureFile { name: name.to_string(), bytes: bytes.into() }));
    }
    let text = reader.stream(bytes.chain(file), &name)?;
    ensure!(!text.trim().is_empty(), "{name} is empty.\nCheck that it is the right file.");
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Ok(Part::Text(format!("<file name=\"{name}\">\n{}\n</file>\n\n", text.trim_end_matches('\n'))))
}
