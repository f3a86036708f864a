//! Text files as people really save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};

use super::system::show_bytes;

/// Reads UTF-8, or UTF-16 with a byte-order mark. The mark is dropped, and a file whose every line
/// ends in CRLF reads as if it had LF; nothing else is changed.
pub fn read_text(path: &Path, largest_bytes: u64) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(largest_bytes + 1).read_to_end(&mut bytes))
        .map_err(|error| {
            anyhow!("cannot read {}: {error}.\nCheck the path and its permissions.", path.display())
        })?;
    ensure!(
        bytes.len() as u64 <= largest_bytes,
        "{} is larger than the limit of {}.\nCheck that it is the right file.",
        path.display(),
        show_bytes(largest_bytes)
    );
    text_of(&bytes, &path.display())
}

/// As [`read_text`], for bytes that came from `source`.
pub fn text_of(bytes: &[u8], source: &dyn std::fmt::Display) -> Result<String> {
    let text =
        decode(bytes).map_err(|cause| anyhow!("{source} {cause}.\nSave it as UTF-8 text."))?;
    let only_crlf = text.matches('\n').count() == text.matches("\r\n").count();
    Ok(if only_crlf { text.replace("\r\n", "\n") } else { text })
}

fn decode(bytes: &[u8]) -> Result<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, odd) = rest.as_chunks();
        let text =
            char::decode_utf16(units.iter().copied().map(unit)).collect::<Result<String, _>>();
        text.ok().filter(|_| odd.is_empty()).ok_or_else(|| anyhow!("is not valid UTF-16"))
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => match str::from_utf8(rest) {
            Ok(text) => text.to_owned(),
            Err(error) => {
                let line =
                    1 + rest[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
                bail!(
                    "is not UTF-8 (line {line}); it may be in a legacy encoding such as Windows-1252"
                )
            }
        },
    };
    // Unmarked UTF-16 is also valid UTF-8, and would be misread without a word.
    let zeros = text.bytes().filter(|&byte| byte == 0).count();
    ensure!(
        zeros < 2 || 3 * zeros < text.len(),
        "is full of zero bytes; it may be binary, or UTF-16 without a byte-order mark"
    );
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_text(file.path(), 100)
    }

    fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(bytes).collect()
    }

    #[test]
    fn marks_utf16_and_crlf_read_like_the_clean_file() {
        let (clean, windows) = ("café 🌊\nend\n", "\u{feff}café 🌊\r\nend\r\n");
        for saved in
            [windows.into(), utf16(windows, u16::to_le_bytes), utf16(windows, u16::to_be_bytes)]
        {
            assert_eq!(read(&saved).unwrap(), clean);
        }
        assert_eq!(read(b"mixed\r\nendings\n").unwrap(), "mixed\r\nendings\n");
    }

    #[test]
    fn what_cannot_be_read_for_certain_is_refused_with_the_cause() {
        let refusal = |bytes: &[u8]| read(bytes).unwrap_err().to_string();
        assert!(refusal(b"one\ncaf\xe9").contains("line 2"));
        assert!(refusal(&utf16("plain words", u16::to_le_bytes)).contains("UTF-16 without"));
        assert!(refusal(b"\xff\xfea").contains("not valid UTF-16"));
        assert!(refusal(&[b'a'; 101]).contains("limit of 100 bytes"));
    }
}
