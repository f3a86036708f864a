//! Text files as people really save them.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use encoding_rs::ISO_2022_JP;

use super::encoding::{Encoding, choose_encoding, detect_encoding, undecodable};
use super::system::show_bytes;

/// Reads a whole file in the encoding that its bytes suggest.
pub fn read_text(path: &Path, largest_bytes: u64) -> Result<String> {
    TextReader { largest_bytes, encoding: None }.file(path)
}

pub fn unreadable(name: &dyn Display, error: impl Display) -> anyhow::Error {
    anyhow!("cannot read {name}: {error}.\nCheck the path and its permissions.")
}

/// Reads texts whole. A byte-order mark is dropped, and a text whose every line ends in CRLF or CR reads as
/// if it had LF; nothing else is changed.
#[derive(Clone, Copy)]
pub struct TextReader {
    pub largest_bytes: u64,
    /// The encoding that the user has stated. A command reads several files with one `--encoding`, so
    /// it is not applied to one that is valid UTF-8, such as a saved conversation.
    pub encoding: Option<&'static Encoding>,
}

impl TextReader {
    pub fn file(self, path: &Path) -> Result<String> {
        let file = File::open(path).map_err(|error| unreadable(&path.display(), error))?;
        self.stream(file, &path.display())
    }

    pub fn stream(self, source: impl Read, name: &dyn Display) -> Result<String> {
        let mut bytes = Vec::new();
        let mut source = source.take(self.largest_bytes + 1);
        source.read_to_end(&mut bytes).map_err(|error| unreadable(name, error))?;
        ensure!(
            bytes.len() as u64 <= self.largest_bytes,
            "{name} is larger than the limit of {}.\nCheck that it is the right file.",
            show_bytes(self.largest_bytes)
        );
        let is_utf8 = !bytes.contains(&0) && str::from_utf8(&bytes).is_ok();
        // ISO-2022-JP has only 7 bits, so its escapes are all that tells it from UTF-8.
        let has_escapes = |stated| stated == ISO_2022_JP && bytes.contains(&0x1b);
        let stated = self.encoding.filter(|&stated| !is_utf8 || has_escapes(stated));
        let encoding = choose_encoding(&bytes, stated, detect_encoding(&*bytes)?, name)?;
        let (text, is_malformed) = encoding.decode_with_bom_removal(&bytes);
        // In UTF-16 the only fault is half a surrogate pair, which becomes U+FFFD.
        if is_malformed && encoding.is_ascii_compatible() {
            let line = 1 + text.lines().take_while(|line| !line.contains('\u{fffd}')).count();
            bail!("line {line} of {name} {}", undecodable(encoding));
        }
        let has_only_crlf = text.matches('\n').count() == text.matches("\r\n").count();
        let line_end = if text.contains('\n') { "\r\n" } else { "\r" };
        Ok(if has_only_crlf { text.replace(line_end, "\n") } else { text.into_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String> {
        TextReader { largest_bytes: 100, encoding: None }.stream(bytes, &"it")
    }

    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    }

    #[test]
    fn marks_encodings_and_crlf_read_like_the_clean_file() {
        let clean = "café 🌊\nend\n";
        let windows = "\u{feff}café 🌊\r\nend\r\n";
        let saved = [
            windows.into(),
            utf16(windows, u16::to_le_bytes),
            utf16(windows, u16::to_be_bytes),
            utf16(clean, u16::to_le_bytes),
        ];
        for bytes in saved {
            assert_eq!(read(&bytes).unwrap(), clean);
        }
        assert_eq!(read(b"one\r\ncaf\xe9").unwrap(), "one\ncafé");
        assert_eq!(read(b"\xff\xfea\0\x3c\xd8b\0").unwrap(), "a\u{fffd}b");
        assert_eq!(read(b"old\rMac\r").unwrap(), "old\nMac\n");
        assert_eq!(read(b"mixed\r\nendings\n").unwrap(), "mixed\r\nendings\n");
    }

    #[test]
    fn a_stated_encoding_is_used() {
        let reader = TextReader { largest_bytes: 9, encoding: Some(encoding_rs::WINDOWS_1251) };
        assert_eq!(reader.stream(&b"caf\xe9"[..], &"it").unwrap(), "cafй");
        let reader = TextReader { largest_bytes: 99, encoding: Some(ISO_2022_JP) };
        for bytes in [&*ISO_2022_JP.encode("家賃").0, "家賃".as_bytes()] {
            assert_eq!(reader.stream(bytes, &"it").unwrap(), "家賃");
        }
    }

    #[test]
    fn what_cannot_be_read_for_certain_is_refused_with_the_cause() {
        let refusal = |bytes: &[u8]| read(bytes).unwrap_err().to_string();
        assert!(refusal(b"caf\xc3\xa9\ncaf\xe9").contains("line 2 of it is not UTF-8"));
        assert!(refusal(&utf16("Да, plain words", u16::to_le_bytes)).contains("UTF-16 without"));
        assert!(refusal(b"%PDF-1.7").contains("is a PDF"));
        assert!(refusal(&[b'a'; 101]).contains("limit of 100 bytes"));
    }
}
