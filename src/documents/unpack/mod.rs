//! PDFs, workbooks and Word's documents. Their parsers run in a process of their own, so that one which panics,
//! hangs or swells costs a single file. An error's message goes on from the file's name.

mod archive;
mod child;
mod pdf;
mod word;
mod workbook;

use std::fmt::Display;
use std::fs::File;
use std::io::{BufReader, Read, Seek, Write};

use anyhow::{Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::kind::{Kind, START_BYTES};
use super::sheet::Sheet;
use crate::os::system::show_bytes;
use crate::pictures::PictureFile;
use archive::Archive;
use child::Allowance;
pub use child::{COMMAND, answer_parent, in_child};
use workbook::Workbook;

pub const LARGEST_FILE_BYTES: u64 = 500_000_000;
/// Several times what K3's context holds.
pub const MOST_TEXT_BYTES: usize = 16_000_000;
const MOST_PICTURE_BYTES: usize = 200_000_000;
pub const SAVE_AS_KNOWN: &str = "Save it as PDF, .docx, .xlsx or plain text.";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Options {
    pub sheet: Option<String>,
    pub pages_as_pictures: bool,
    /// Whether only the names of the sheets are wanted. It is absent from a job's terms.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lists_sheets: bool,
}

/// What the unpacked lines are.
#[derive(Serialize, Deserialize)]
pub enum Content {
    Sheet(Sheet),
    Pieces,
    /// There are no lines.
    SheetNames(Vec<String>),
}

#[derive(Serialize, Deserialize)]
pub enum Piece {
    Text(String),
    /// Its name is its place in the document.
    Picture(PictureFile),
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub content: Content,
    /// What the user should know. Each goes on from the file's name.
    pub notes: Vec<String>,
}

/// Where a parser puts what it finds.
struct Output<'a> {
    lines: &'a mut dyn Write,
    allowance: &'a Allowance,
    notes: Vec<String>,
    text_bytes: usize,
    picture_bytes: usize,
}

impl Output<'_> {
    fn line(&mut self, value: &impl Serialize) -> Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        self.lines.write_all(&line).map_err(no_room)
    }

    fn piece(&mut self, piece: Piece) -> Result<()> {
        match &piece {
            Piece::Text(text) => self.text_bytes += text.len(),
            Piece::Picture(file) => self.picture_bytes += file.bytes.len(),
        }
        ensure!(self.text_bytes <= MOST_TEXT_BYTES, too_much_text());
        ensure!(
            self.picture_bytes <= MOST_PICTURE_BYTES,
            "has over {} of pictures.\nSplit it.",
            show_bytes(MOST_PICTURE_BYTES as u64)
        );
        self.line(&piece)
    }
}

pub fn too_much_text() -> String {
    format!("has over {} of text.\nSplit it.", show_bytes(MOST_TEXT_BYTES as u64))
}

fn damaged(cause: impl Display) -> anyhow::Error {
    let cause = format!("{:.200}", cause.to_string()).replace('\n', " ");
    anyhow!(
        "is damaged or cut short ({}).\nCopy it again, or open it and save it anew.",
        cause.trim_end_matches('.')
    )
}

fn locked() -> anyhow::Error {
    anyhow!("needs a password.\nOpen it, and save a copy without one.")
}

fn no_room(error: impl Display) -> anyhow::Error {
    anyhow!("cannot be unpacked into a temporary file: {error}.\nMake room there, or set TMPDIR.")
}

fn unpack(mut file: File, options: &Options, out: &mut Output) -> Result<Content> {
    let bytes = file.metadata()?.len();
    ensure!(
        bytes <= LARGEST_FILE_BYTES,
        "is larger than the limit of {}.\nSplit it.",
        show_bytes(LARGEST_FILE_BYTES)
    );
    out.allowance.add_for_bytes(bytes);
    let mut start = Vec::new();
    (&mut file).take(START_BYTES).read_to_end(&mut start).map_err(damaged)?;
    let mut workbook = match Kind::of(&start) {
        Kind::Pdf => {
            file.read_to_end(&mut start).map_err(damaged)?;
            return pdf::read(start, options.pages_as_pictures, out).map(|()| Content::Pieces);
        }
        Kind::Compound => Workbook::open_compound(&file)?,
        _ => {
            let mut archive = Archive::open(BufReader::new(file.try_clone()?), out.allowance)?;
            if let Some(main) = word::main_part(&mut archive)? {
                return word::read(&mut archive, &main, out).map(|()| Content::Pieces);
            }
            let Some(format) = workbook::format_of(&mut archive)? else {
                bail!(
                    "is an archive, or a kind of document that millrace does not read.\nUnpack an archive. {SAVE_AS_KNOWN}"
                );
            };
            file.rewind()?;
            Workbook::open(format, &file)?
        }
    };
    if options.lists_sheets {
        return Ok(Content::SheetNames(
            workbook.with_data()?.into_iter().map(|sheet| sheet.name).collect(),
        ));
    }
    workbook.read(options.sheet.as_deref(), out).map(Content::Sheet)
}
