//! A job's input file, read as a stream of text however it was saved.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs::{Encoding, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use sha2::{Digest, Sha256};

use crate::checkpoint::hex;
use crate::io::system::show_bytes;

const LARGEST_BYTES: u64 = 4_000_000_000;
pub const LONGEST_LINE_BYTES: usize = 16_000_000;

pub struct Input {
    pub path: PathBuf,
    pub sha256: String,
    file: File,
    stamp: (u64, Option<SystemTime>),
    /// If it is not read as UTF-8.
    encoding: Option<&'static Encoding>,
    has_mark: bool,
    /// Whether it has characters beyond ASCII in UTF-8, and the first line that is not UTF-8.
    utf8: (bool, Option<usize>),
}

/// Reads without moving the file's own position.
pub struct At<'a>(pub &'a File, pub u64);

impl Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|&count| self.1 += count as u64)
    }
}

/// A line that is not blank: its number, and its text or why it has none.
pub type Line = (usize, Result<String, String>);

fn stamp(file: &File) -> io::Result<(u64, Option<SystemTime>)> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}

impl Input {
    pub fn open(path: &Path) -> Result<Self> {
        let (name, unreadable) = (path.display(), |error| unreadable(path, error));
        ensure!(
            path.metadata().map_err(unreadable)?.is_file(),
            "{name} is not a file, and a job reads its input more than once.\nSave it to a file first."
        );
        let file = File::open(path).map_err(unreadable)?;
        let (stamp, mut start) = (stamp(&file).map_err(unreadable)?, Vec::new());
        ensure!(
            stamp.0 <= LARGEST_BYTES,
            "{name} is larger than the limit of {}.\nSplit it.",
            show_bytes(LARGEST_BYTES)
        );
        At(&file, 0).take(4096).read_to_end(&mut start).map_err(unreadable)?;
        let zeros =
            |parity| start.iter().skip(parity).step_by(2).filter(|&&byte| byte == 0).count();
        let encoding = match start[..] {
            [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
                bail!("{name} is a workbook or an archive, not text.\nSave it as CSV.")
            }
            [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
                bail!("{name} is in UTF-32.\nSave it as UTF-8.")
            }
            [0xff, 0xfe, ..] => Some(UTF_16LE),
            [0xfe, 0xff, ..] => Some(UTF_16BE),
            _ if 4 * zeros(1) > start.len() && zeros(0) < zeros(1) / 8 + 1 => Some(UTF_16LE),
            _ if 4 * zeros(0) > start.len() && zeros(1) < zeros(0) / 8 + 1 => Some(UTF_16BE),
            _ if zeros(0) + zeros(1) > 8 => {
                bail!("{name} is full of zero bytes, so it is not text.\nSave it as UTF-8 text.")
            }
            _ => None,
        };

        let (mut hash, mut reader, mut utf8) =
            (Sha256::new(), BufReader::new(At(&file, 0)), (false, None));
        let mut line = Vec::new();
        for number in 1.. {
            line.clear();
            if reader
                .by_ref()
                .take(LONGEST_LINE_BYTES as u64)
                .read_until(b'\n', &mut line)
                .map_err(unreadable)?
                == 0
            {
                break;
            }
            hash.update(&line);
            match str::from_utf8(&line) {
                Ok(text) => utf8.0 |= !text.is_ascii(),
                Err(_) => utf8.1 = utf8.1.or(Some(number)),
            }
        }
        drop(reader);
        Ok(Self {
            path: path.to_owned(),
            sha256: hex(&hash.finalize()),
            file,
            stamp,
            encoding,
            has_mark: Encoding::for_bom(&start).is_some(),
            utf8,
        })
    }

    /// For a file that a spreadsheet may have saved: what is not UTF-8 at all is Windows-1252.
    pub fn allow_legacy_encoding(&mut self) -> Result<()> {
        if let (None, (has_utf8, Some(line))) = (self.encoding, self.utf8) {
            let name = self.path.display();
            ensure!(
                !has_utf8,
                "{name} mixes encodings: line {line} is not UTF-8, and other lines are.\nSave it as UTF-8."
            );
            tracing::warn!("{name} is not UTF-8 (line {line}), so it is read as Windows-1252");
            self.encoding = Some(WINDOWS_1252);
        }
        Ok(())
    }

    /// Whether its owner's programs are unlikely to take unmarked text for UTF-8.
    pub fn needs_mark(&self) -> bool {
        self.has_mark || self.encoding.is_some()
    }

    /// From the start, as UTF-8 without a byte-order mark.
    pub fn reader(&self) -> impl BufRead {
        BufReader::new(
            DecodeReaderBytesBuilder::new()
                .encoding(self.encoding)
                .utf8_passthru(true)
                .strip_bom(true)
                .build(At(&self.file, 0)),
        )
    }

    /// Without their ends, which may be LF, CRLF or CR.
    pub fn lines(&self) -> impl Iterator<Item = Result<Line>> {
        let (mut reader, mut number) = (self.reader(), 0);
        let lines = std::iter::from_fn(move || {
            number += 1;
            let bytes = read_line(&mut reader)
                .map_err(|error| unreadable(&self.path, error))
                .transpose()?;
            let text = |bytes: Vec<u8>| match bytes.len() {
                ..=LONGEST_LINE_BYTES => String::from_utf8(bytes).map_err(|_| {
                    "it is not UTF-8; it may be in Windows-1252.\nSave the file as UTF-8.".into()
                }),
                _ => Err(format!(
                    "it is longer than the limit of {}.",
                    show_bytes(LONGEST_LINE_BYTES as u64)
                )),
            };
            // Files that were joined have marks in their middle.
            Some(bytes.map(|bytes| {
                (number, text(bytes).map(|text| text.trim_start_matches('\u{feff}').to_owned()))
            }))
        });
        lines.filter(|line| !matches!(line, Ok((_, Ok(text))) if text.trim().is_empty()))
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
    anyhow!("cannot read {}: {error}.\nCheck the path and its permissions.", path.display())
}

/// Keeps little more of it than the limit.
fn read_line(reader: &mut impl BufRead) -> io::Result<Option<Vec<u8>>> {
    let mut line = Vec::new();
    loop {
        let buffer = reader.fill_buf()?;
        if buffer.is_empty() {
            return Ok(Some(line).filter(|line| !line.is_empty()));
        }
        let end = buffer.iter().position(|byte| b"\r\n".contains(byte));
        let (count, is_return) =
            (end.unwrap_or(buffer.len()), end.is_some_and(|end| buffer[end] == b'\r'));
        if line.len() <= LONGEST_LINE_BYTES {
            line.extend(&buffer[..count]);
        }
        reader.consume(count + usize::from(end.is_some()));
        if is_return && reader.fill_buf()?.starts_with(b"\n") {
            reader.consume(1);
        }
        if end.is_some() {
            return Ok(Some(line));
        }
    }
}
