//! A message's content in any API: text, pictures, and files that are read as documents.

use anyhow::{Result, ensure};

use crate::documents::Reader;
use crate::pictures::PictureFile;
use crate::text::{Part, invalid};

/// Each file may take a parser's process and some seconds.
const MOST_FILES: usize = 200;
const MOST_UNPACKED_BYTES: usize = 256 << 20;

/// A part of a message as it was sent.
pub enum Piece {
    Text(String),
    Picture(PictureFile),
    File { name: String, bytes: Vec<u8> },
}

/// Reads the files of one request, within its limits.
#[derive(Default)]
pub struct Files {
    count: usize,
    unpacked_bytes: usize,
}

impl Files {
    /// `field` is the path to the list of `pieces`.
    pub fn parts(&mut self, pieces: Vec<Piece>, field: &str) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        for (place, piece) in pieces.into_iter().enumerate() {
            parts.extend(self.parts_of(piece, format!("{field}[{place}]"))?);
        }
        Ok(parts)
    }

    pub fn parts_of(&mut self, piece: Piece, field: String) -> Result<Vec<Part>> {
        let mut parts = match piece {
            Piece::Text(text) => vec![Part::Text(text)],
            Piece::Picture(file) => vec![Part::Picture(file)],
            Piece::File { name, bytes } => self.read(&name, bytes, &field)?,
        };
        for part in &mut parts {
            if let Part::Picture(file) = part {
                file.name.clone_from(&field);
            }
        }
        Ok(parts)
    }

    fn read(&mut self, name: &str, bytes: Vec<u8>, field: &str) -> Result<Vec<Part>> {
        self.count += 1;
        ensure!(
            self.count <= MOST_FILES && self.unpacked_bytes <= MOST_UNPACKED_BYTES,
            invalid(
                field,
                format!(
                    "is past the limit of {MOST_FILES} files and 256 MiB unpacked.\nSend fewer."
                )
            )
        );
        // The reader's notes go to the log, which must not have the file's name.
        let document = Reader::default().received("the file", bytes);
        let document =
            document.map_err(|error| invalid(field, format!("cannot be used: {error}")))?;
        self.unpacked_bytes += document.bytes();
        Ok(document.attached_as(name))
    }
}
