//! A PDF's pages, each as text or as a picture.

mod layout;
mod marks;

use std::io::Cursor;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Result, ensure};
use hayro::hayro_interpret::{InterpreterCache, InterpreterSettings, InterpreterWarning};
use hayro::hayro_syntax::object::{self, Array, Dict, Stream};
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{DecryptionError, LoadPdfError, Pdf};
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::{PixmapSettings, RenderCache, RenderSettings};
use image::{ImageFormat, RgbImage};

use super::{Output, Piece, damaged, locked};
use crate::pictures::PictureFile;
use marks::Marks;

const MOST_PAGES: usize = 10_000;
/// More would not fit in K3's context.
const MOST_PICTURES: usize = 400;
/// 150 dots an inch make an A4 page 2,835 tokens, and its small print legible.
const PIXELS_A_POINT: f32 = 150.0 / 72.0;
/// Scanners give pages any size, so the longer side is kept within these.
const SIDE_PIXELS: [f32; 2] = [1000.0, 2500.0];
const TIME_FOR_TEXT: Duration = Duration::from_millis(100);
const TIME_FOR_PICTURE: Duration = Duration::from_secs(5);

pub fn read(bytes: Vec<u8>, pages_as_pictures: bool, out: &mut Output) -> Result<()> {
    let pdf = open(bytes)?;
    let pages = pdf.pages();
    let cache = InterpreterCache::new();
    let mut texts = Vec::new();
    let mut pictures = 0;
    for (page, number) in pages.iter().zip(1..) {
        ensure!(has_its_contents(page), damaged(format!("page {number} cannot be unpacked")));
        let text = if pages_as_pictures { None } else { text_of(page, &cache) };
        pictures += usize::from(text.is_none());
        ensure!(
            pictures <= MOST_PICTURES,
            "has more than {MOST_PICTURES} pages to show as pictures.\nSplit it."
        );
        out.allowance.add(TIME_FOR_TEXT);
        texts.push(text);
    }
    for ((page, text), number) in pages.iter().zip(texts).zip(1..) {
        match text {
            Some(text) if text.is_empty() => {}
            Some(text) => out.piece(Piece::Text(text))?,
            None => {
                let bytes = render(page)
                    .ok_or_else(|| damaged(format!("page {number} cannot be drawn")))?;
                out.allowance.add(TIME_FOR_PICTURE);
                out.piece(Piece::Picture(PictureFile {
                    name: format!("page {number}"),
                    bytes: bytes.into(),
                }))?;
            }
        }
    }
    Ok(())
}

/// The parser makes the best of a damaged file, and the model would then read a part of it as the whole.
fn open(bytes: Vec<u8>) -> Result<Pdf> {
    let end = bytes.iter().rposition(|byte| byte.is_ascii_graphic()).unwrap_or(0);
    let has_end = bytes[end.saturating_sub(4096)..].windows(5).any(|word| word == b"%%EOF");
    ensure!(has_end, damaged("its end is missing"));
    let pdf = Pdf::new(bytes).map_err(|error| match error {
        LoadPdfError::Decryption(
            DecryptionError::PasswordProtected | DecryptionError::UnsupportedAlgorithm,
        ) => locked(),
        error => damaged(error),
    })?;
    let found = pdf.pages().len();
    let catalog = pdf.xref().get::<Dict>(pdf.xref().root_id());
    let stated =
        catalog.and_then(|it| it.get::<Dict>(b"Pages")?.get::<usize>(b"Count")).unwrap_or(0);
    ensure!(found.max(stated) <= MOST_PAGES, "has more than {MOST_PAGES} pages.\nSplit it.");
    ensure!(found >= stated, damaged(format!("{found} of its {stated} pages are there")));
    Ok(pdf)
}

fn has_its_contents(page: &Page) -> bool {
    match page.raw().get::<Array>(b"Contents") {
        Some(parts) => {
            let sound = parts.filter_iter::<Stream>().filter(|part| part.decoded_data().is_ok());
            sound.count() == parts.raw_iter().count()
        }
        None => !page.raw().contains_key(b"Contents") || page.page_stream().is_some(),
    }
}

/// Settings that tell whether the interpreter has given that warning.
fn watching_for(is_it: fn(InterpreterWarning) -> bool) -> (InterpreterSettings, Arc<AtomicBool>) {
    let has_come = Arc::new(AtomicBool::new(false));
    let flag = Arc::clone(&has_come);
    let warning_sink = Arc::new(move |warning| _ = flag.fetch_or(is_it(warning), Relaxed));
    (InterpreterSettings { warning_sink, ..InterpreterSettings::default() }, has_come)
}

/// `None` if the page has to be seen. A blank page's text is empty.
fn text_of<'a>(page: &Page<'a>, cache: &InterpreterCache<'a>) -> Option<String> {
    let (settings, lacks_font) =
        watching_for(|it| matches!(it, InterpreterWarning::UnsupportedFont));
    let marks = Marks::of(page, cache, settings);
    let is_usable = marks.text_is_usable() && !lacks_font.load(Relaxed);
    is_usable.then(|| layout::text_of(marks.glyphs) + &undrawn_fields(page))
}

/// Some programs fill in a form and leave its drawing to the viewer.
fn undrawn_fields(page: &Page) -> String {
    let text = |field: &Dict, key: &[u8]| {
        let own =
            field.get::<object::String>(key).or_else(|| field.get::<Dict>(b"Parent")?.get(key))?;
        Some(encoding_rs::WINDOWS_1252.decode(own.as_bytes()).0.into_owned())
            .filter(|it| !it.is_empty())
    };
    let line = |field: Dict| Some(format!("{}: {}\n", text(&field, b"T")?, text(&field, b"V")?));
    let Some(all) = page.raw().get::<Array>(b"Annots") else { return String::new() };
    all.filter_iter::<Dict>().filter(|field| !field.contains_key(b"AP")).filter_map(line).collect()
}

/// As PNG.
fn render<'a>(page: &'a Page<'a>) -> Option<Vec<u8>> {
    let (width, height) = page.render_dimensions();
    let side = width.max(height);
    let scale = (side * PIXELS_A_POINT).clamp(SIDE_PIXELS[0], SIDE_PIXELS[1]) / side;
    let (settings, lacks_image) =
        watching_for(|it| matches!(it, InterpreterWarning::ImageDecodeFailure));
    let target = PixmapSettings { x_scale: scale, y_scale: scale, bg_color: WHITE };
    let pixmap =
        hayro::render(page, &RenderCache::new(), &settings, &RenderSettings::default(), &target);
    let rgb = pixmap.data().iter().flat_map(|pixel| [pixel.r, pixel.g, pixel.b]).collect();
    let image = RgbImage::from_raw(pixmap.width().into(), pixmap.height().into(), rgb)?;
    let mut png = Cursor::new(Vec::new());
    image.write_to(&mut png, ImageFormat::Png).ok()?;
    (!lacks_image.load(Relaxed)).then(|| png.into_inner())
}
