//! A job's input file, read as a stream of text however it was saved.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use encoding_rs::{UTF_8, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::hashing::sha256_of;
use super::sheet::Sheet;
use crate::os::encoding::{
    Encoding, START_BYTES, choose_encoding, detect_encoding, is_unicode, undecodable,
};
use crate::os::system::show_bytes;

const LARGEST_BYTES: u64 = 4_000_000_000;
pub const LONGEST_LINE_BYTES: usize = 16_000_000;

pub struct Input {
    pub path: PathBuf,
    pub sha256: String,
    /// For a workbook. The lines are then those of this sheet.
    pub sheet: Option<Sheet>,
    file: File,
    stamp: Stamp,
    encoding: &'static Encoding,
    /// The encoding that a journal or a receipt means if it names none.
    implied_encoding: &'static Encoding,
    has_mark: bool,
}

/// A file's size and time of change.
type Stamp = (u64, Option<SystemTime>);

/// A reader at an offset, which leaves the file's own position alone.
pub struct At<'a>(pub &'a File, pub u64);

impl Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}

/// A line that is not blank: its number, and its text or why it has none.
pub type Line = (usize, Result<String, String>);

/// Any line, blank or not.
pub struct RawLine {
    pub number: usize,
    pub text: Result<String, BadLine>,
    /// LF, CRLF, CR, or nothing at the end of the file.
    pub ending: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub enum BadLine {
    TooLong,
    Undecodable,
}

fn stamp(file: &File) -> io::Result<Stamp> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_as(path, None)
    }

    /// `stated` is the encoding that the user has named.
    pub fn open_as(path: &Path, stated: Option<&'static Encoding>) -> Result<Self> {
        let name = path.display();
        let unreadable = |error| unreadable(path, error);
        ensure!(
            path.metadata().map_err(unreadable)?.is_file(),
            "{name} is not a file, and a job reads its input more than once.\nSave it to a file first."
        );
        let file = File::open(path).map_err(unreadable)?;
        let stamp = stamp(&file).map_err(unreadable)?;
        ensure!(
            stamp.0 <= LARGEST_BYTES,
            "{name} is larger than the limit of {}.\nSplit it.",
            show_bytes(LARGEST_BYTES)
        );
        let mut start = Vec::new();
        At(&file, 0).take(START_BYTES as u64).read_to_end(&mut start).map_err(unreadable)?;
        let detected = detect_encoding(BufReader::new(At(&file, 0))).map_err(unreadable)?;
        Ok(Self {
            encoding: choose_encoding(&start, stated, detected, &name)?,
            implied_encoding: if is_unicode(detected) { detected } else { WINDOWS_1252 },
            has_mark: Encoding::for_bom(&start).is_some(),
            sha256: sha256_of(At(&file, 0)).map_err(unreadable)?,
            path: path.to_owned(),
            sheet: None,
            file,
            stamp,
        })
    }

    /// `lines` are those of the `sheet` that was unpacked from the workbook at `path`.
    pub(super) fn of_sheet(path: &Path, sheet: Sheet, lines: File) -> Result<Self> {
        let unreadable = |error| unreadable(path, error);
        Ok(Self {
            path: path.to_owned(),
            sha256: File::open(path).and_then(sha256_of).map_err(unreadable)?,
            sheet: Some(sheet),
            stamp: stamp(&lines).map_err(unreadable)?,
            file: lines,
            encoding: UTF_8,
            implied_encoding: UTF_8,
            // Whoever keeps workbooks opens a CSV in a spreadsheet.
            has_mark: true,
        })
    }

    /// The encoding's name, if a job's terms must hold it.
    pub fn encoding_term(&self) -> Option<&'static str> {
        (self.encoding != self.implied_encoding).then(|| self.encoding.name())
    }

    /// Whether its owner's programs are unlikely to take unmarked text for UTF-8.
    pub fn needs_mark(&self) -> bool {
        self.has_mark || self.encoding != UTF_8
    }

    pub fn raw_lines(&self) -> impl Iterator<Item = Result<RawLine>> {
        // UTF-8 passes through unchecked, so that a bad byte can be told from a U+FFFD that was typed.
        let decoder = DecodeReaderBytesBuilder::new()
            .encoding(Some(self.encoding).filter(|&encoding| encoding != UTF_8))
            .utf8_passthru(true)
            .strip_bom(true)
            .build(At(&self.file, 0));
        let mut reader = BufReader::new(decoder);
        (1..).map_while(move |number| {
            let line = read_line(&mut reader).map_err(|error| unreadable(&self.path, error));
            let raw = |(bytes, ending)| RawLine { number, text: self.text_of(bytes), ending };
            line.map(|line| line.map(raw)).transpose()
        })
    }

    fn text_of(&self, line: Vec<u8>) -> Result<String, BadLine> {
        if line.len() > LONGEST_LINE_BYTES {
            return Err(BadLine::TooLong);
        }
        let mut text = String::from_utf8(line).map_err(|_| BadLine::Undecodable)?;
        if !is_unicode(self.encoding) && text.contains('\u{fffd}') {
            return Err(BadLine::Undecodable);
        }
        // Files that were joined have marks in their middle.
        text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
        Ok(text)
    }

    /// The cause and the remedy, to follow the line as their subject.
    pub fn explain(&self, fault: BadLine) -> String {
        match fault {
            BadLine::TooLong => format!(
                "is longer than the limit of {}.\nShorten it.",
                show_bytes(LONGEST_LINE_BYTES as u64)
            ),
            BadLine::Undecodable => undecodable(self.encoding),
        }
    }

    /// The lines that are not blank, without their endings.
    pub fn lines(&self) -> impl Iterator<Item = Result<Line>> {
        let explained = |line: RawLine| {
            (line.number, line.text.map_err(|fault| format!("it {}", self.explain(fault))))
        };
        let lines = self.raw_lines().map(move |line| line.map(explained));
        lines.filter(|line| !matches!(line, Ok((_, Ok(text))) if text.trim().is_empty()))
    }

    /// Checks the encoding of a whole table, whose rows are written back and so must all be
    /// legible.
    pub fn check_encoding(&self) -> Result<()> {
        for line in self.raw_lines() {
            if let RawLine { number, text: Err(fault @ BadLine::Undecodable), .. } = line? {
                bail!("line {number} of {} {}", self.path.display(), self.explain(fault));
            }
        }
        Ok(())
    }

    pub fn check_unchanged(&self) -> Result<()> {
        ensure!(
            stamp(&self.file).is_ok_and(|stamp| stamp == self.stamp),
            "{} has changed while the job ran.\nPut it back as it was and run the same command, or add --restart.",
            self.path.display()
        );
        Ok(())
    }
}

pub fn unreadable(path: &Path, error: impl std::fmt::Display) -> anyhow::Error {
    crate::os::unreadable(&path.display(), error)
}

/// A line and its ending. Of a line past the limit, little more than the limit is kept.
fn read_line(reader: &mut impl BufRead) -> io::Result<Option<(Vec<u8>, &'static str)>> {
    let mut line = Vec::new();
    loop {
        let buffer = reader.fill_buf()?;
        if buffer.is_empty() {
            return Ok((!line.is_empty()).then_some((line, "")));
        }
        let count = buffer.iter().take_while(|byte| !b"\r\n".contains(byte)).count();
        let stop = buffer.get(count).copied();
        if line.len() <= LONGEST_LINE_BYTES {
            line.extend(&buffer[..count]);
        }
        reader.consume(count + usize::from(stop.is_some()));
        let ending = match stop {
            None => continue,
            Some(b'\n') => "\n",
            Some(_) if reader.fill_buf()?.starts_with(b"\n") => {
                reader.consume(1);
                "\r\n"
            }
            Some(_) => "\r",
        };
        return Ok(Some((line, ending)));
    }
}
