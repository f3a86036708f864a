//! The encoding of a user's text. Every reader asks here, so all of them read a file alike.

use std::fmt::Display;
use std::io::{self, BufRead, Read};

use anyhow::{Result, bail};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
pub use encoding_rs::Encoding;
use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

/// The detector reads a few megabytes a second, and has long made up its mind by then.
const MOST_DETECTED_BYTES: usize = 1 << 20;
const LONGEST_LINE_BYTES: u64 = 16 << 20;
/// How much of a file's start [`choose_encoding`] looks at.
pub const START_BYTES: usize = 4096;

/// Parses the value of `--encoding`.
pub fn parse_encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("expected a name such as utf-8, utf-16le, windows-1250, koi8-r, shift_jis or gbk")
}

pub fn is_unicode(encoding: &'static Encoding) -> bool {
    [UTF_8, UTF_16LE, UTF_16BE].contains(&encoding)
}

/// What the bytes alone suggest.
///
/// One line of UTF-8 beyond ASCII settles it, so that a stray byte elsewhere is an error with a line
/// and does not garble the whole file.
pub fn detect_encoding(mut text: impl BufRead) -> io::Result<&'static Encoding> {
    let start = text.fill_buf()?;
    match (Encoding::for_bom(start), start) {
        (Some((marked, _)), _) => return Ok(marked),
        (_, [1..=255, 0, 1..=255, 0, ..]) => return Ok(UTF_16LE),
        (_, [0, 1..=255, 0, 1..=255, ..]) => return Ok(UTF_16BE),
        _ => {}
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    let mut detected_bytes = 0;
    let mut line = Vec::new();
    while text.by_ref().take(LONGEST_LINE_BYTES).read_until(b'\n', &mut line)? > 0 {
        if !line.is_ascii() {
            if str::from_utf8(&line).is_ok() {
                return Ok(UTF_8);
            }
            hide_pound_signs(&mut line);
            let piece = &line[..line.len().min(MOST_DETECTED_BYTES - detected_bytes)];
            detector.feed(piece, false);
            detected_bytes += piece.len();
        }
        line.clear();
    }
    // A line end, so that a last letter is not taken for half of a UTF-8 character.
    if detected_bytes < MOST_DETECTED_BYTES {
        detector.feed(b"\n", true);
    }
    Ok(match detector.guess(None, Utf8Detection::Deny) {
        _ if detected_bytes == 0 => UTF_8,
        legacy => legacy,
    })
}

/// The detector takes a ledger's `£12` for the Polish `Ł12`, though no word goes on with a digit.
fn hide_pound_signs(line: &mut [u8]) {
    for at in 0..line.len() {
        let starts_word = at == 0 || line[at - 1] <= 0x3f;
        if starts_word && matches!(line[at..], [0xa3, b'0'..=b'9', ..]) {
            line[at] = b'$';
        }
    }
}

/// A byte-order mark decides, then the user, then the detector. What is no text at all is refused.
pub fn choose_encoding(
    start: &[u8],
    stated: Option<&'static Encoding>,
    detected: &'static Encoding,
    name: &dyn Display,
) -> Result<&'static Encoding> {
    let start = &start[..start.len().min(START_BYTES)];
    let marked = Encoding::for_bom(start).map(|(marked, _)| marked);
    let encoding = marked.or(stated).unwrap_or(detected);
    let zeros = start.iter().filter(|&&byte| byte == 0).count();
    let is_full_of_zeros = zeros > 8 || (zeros > 1 && 3 * zeros >= start.len());
    match start {
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] => {
            bail!("{name} is a workbook, a document or an archive.\nSave it as CSV or plain text.")
        }
        [b'%', b'P', b'D', b'F', b'-', ..] => bail!("{name} is a PDF.\nSave it as plain text."),
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            bail!("{name} is in UTF-32.\nSave it as UTF-8.")
        }
        _ if is_full_of_zeros && encoding.is_ascii_compatible() => bail!(
            "{name} is full of zero bytes, so it is binary, or UTF-16 without a byte-order mark.\n\
             Save it as UTF-8 text, or add --encoding utf-16le."
        ),
        _ => {}
    }
    if stated.is_none() && !is_unicode(encoding) {
        tracing::warn!(
            "{name} is not UTF-8, and is read as {}; if its letters come out wrong, add --encoding",
            encoding.name()
        );
    }
    Ok(encoding)
}

/// The cause and the remedy for text that cannot be decoded, to follow its subject.
pub fn undecodable(encoding: &'static Encoding) -> String {
    format!(
        "is not {}, in which the file is read.\n\
         Save the whole file as UTF-8, or name its encoding with --encoding.",
        encoding.name()
    )
}

#[cfg(test)]
mod tests {
    use encoding_rs::*;

    use super::*;

    #[test]
    fn short_exports_in_legacy_encodings_are_read_as_typed() {
        let exports = [
            (WINDOWS_1252, "memo\nCafé"),
            (WINDOWS_1252, "Day,Item,Paid\n1,Taxi,£12.50\n"),
            (WINDOWS_1252, "Paid,Item\n£12.50,Taxi\n"),
            (WINDOWS_1252, "Tag;Text;Betrag\n1;Büromiete für März;900 €\n"),
            (WINDOWS_1252, "jour;libellé\n1;Déjeuner à la crêperie, deuxième étage\n"),
            (WINDOWS_1252, "memo\nClient’s lunch – “Le Pont”\n"),
            (WINDOWS_1250, "Datum;Popis;Částka\n1;Nájemné kanceláře za květen;-18000\n"),
            (WINDOWS_1250, "Data;Tytuł;Kwota\n1;Opłata za wynajęcie biura, Łódź;-96 zł\n"),
            (WINDOWS_1251, "Дата;Назначение;Сумма\n1;Аренда офиса за май;-18000\n"),
            (KOI8_R, "Дата;Назначение;Сумма\n1;Аренда офиса за май;-18000\n"),
            (WINDOWS_1253, "Ημέρα;Περιγραφή\n1;Ενοίκιο γραφείου\n"),
            (WINDOWS_1254, "Tarih;Açıklama\n1;Mayıs ayı ofis kirası, öğle yemeği\n"),
            (SHIFT_JIS, "日付,内容,金額\n1,五月分の事務所家賃,120000\n"),
            (GBK, "日期,摘要,金额\n1,五月份办公室租金,12000\n"),
            (EUC_KR, "날짜,내용,금액\n1,오월 사무실 임대료,120000\n"),
        ];
        for (encoding, text) in exports {
            let bytes = encoding.encode(text).0;
            let detected = detect_encoding(&*bytes).unwrap();
            assert_eq!(detected.decode(&bytes).0, text, "{} as {detected:?}", encoding.name());
        }
    }

    #[test]
    fn a_mark_outranks_the_flag_and_the_flag_the_detector() {
        let chosen = |start: &[u8]| choose_encoding(start, Some(KOI8_R), GBK, &"it").unwrap();
        assert_eq!(chosen(b"\xef\xbb\xbfmemo"), UTF_8);
        assert_eq!(chosen(b"memo"), KOI8_R);
    }
}
