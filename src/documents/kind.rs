//! What a file is, by its first bytes.

use crate::pictures::is_picture;

/// Enough to tell the kind.
pub const START_BYTES: u64 = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Text,
    Picture,
    Pdf,
    /// As of `.xlsx`, `.ods` and `.docx`.
    Zip,
    /// Microsoft's older container: `.xls`, `.doc`, and any Office file with a password.
    Compound,
    RichText,
}

impl Kind {
    pub fn of(start: &[u8]) -> Self {
        // Some servers put a mark or empty lines before a PDF.
        let trimmed = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
        match start {
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Zip,
            [0xd0, 0xcf, 0x11, 0xe0, ..] => Self::Compound,
            _ if trimmed.starts_with(b"%PDF-") => Self::Pdf,
            _ if trimmed.starts_with(b"{\\rtf") => Self::RichText,
            _ if is_picture(start) => Self::Picture,
            _ => Self::Text,
        }
    }
}
