//! What a page draws: its glyphs with their places, and how much else.

use hayro::hayro_interpret::font::{self, GlyphRun};
use hayro::hayro_interpret::hayro_cmap::{BfString, WritingMode};
use hayro::hayro_interpret::{
    BlendMode, ClipPath, Context, Device, DrawMode, DrawProps, Image, ImageDrawProps,
    InterpreterCache, InterpreterSettings, SoftMask, TransformExt, interpret_page,
};
use hayro::hayro_syntax::page::Page;
use hayro::kurbo::{BezPath, Point, Rect};
use unicode_normalization::UnicodeNormalization;

use super::layout::Glyph;

/// A glyph's own units.
const EM: f64 = 1000.0;
/// A scan may carry a stamp or a page number as text. Fewer glyphs than this do not stand for a page.
const LEAST_GLYPHS: usize = 200;
/// Letters that were turned into outlines take this many curves for a few lines.
const OUTLINED_TEXT_SEGMENTS: usize = 5000;

pub struct Marks {
    page: Rect,
    pub glyphs: Vec<Glyph>,
    /// Glyphs that cannot be put into words.
    illegible: usize,
    image_area: f64,
    path_segments: usize,
}

/// A PDF holds Hebrew and Arabic in the order of drawing, from which that of reading cannot be told for certain.
fn is_legible(character: char) -> bool {
    let is_private = ('\u{e000}'..='\u{f8ff}').contains(&character);
    let is_right_to_left = matches!(character, '\u{590}'..='\u{8ff}' | '\u{fb1d}'..='\u{fdff}' | '\u{fe70}'..='\u{fefc}');
    !(is_private || is_right_to_left || character == '\u{fffd}')
}

/// Without ligatures, and with U+FFFD for what has no meaning.
fn plain(meaning: Option<BfString>) -> String {
    let text = match meaning {
        Some(BfString::Char(character)) => character.into(),
        Some(BfString::String(text)) => text,
        None => "\u{fffd}".into(),
    };
    let spell = |character: char| match character {
        '\u{fb00}'..='\u{fb06}' => character.nfkc().collect(),
        '\u{ad}' => "-".into(),
        _ if character.is_control() && !character.is_whitespace() => "\u{fffd}".into(),
        _ => String::from(character),
    };
    text.chars().map(spell).collect()
}

impl Marks {
    pub fn of<'a>(
        page: &Page<'a>,
        cache: &InterpreterCache<'a>,
        settings: InterpreterSettings,
    ) -> Self {
        let (width, height) = page.render_dimensions();
        let area = Rect::new(0.0, 0.0, width.into(), height.into());
        let upright = page.initial_transform(true).to_kurbo();
        let mut marks = Self {
            page: area,
            glyphs: Vec::new(),
            illegible: 0,
            image_area: 0.0,
            path_segments: 0,
        };
        interpret_page(
            page,
            &mut Context::new(upright, area, cache, page.xref(), settings),
            &mut marks,
        );
        marks
    }

    /// Whether the glyphs say all that the page does.
    pub fn text_is_usable(&self) -> bool {
        let count = self.glyphs.iter().filter(|glyph| !glyph.is_space()).count();
        if count == 0 {
            // A blank page may still be filled with white.
            return self.image_area == 0.0 && self.path_segments <= 10;
        }
        let is_mostly_drawn =
            self.image_area > self.page.area() / 4.0 || self.path_segments > OUTLINED_TEXT_SEGMENTS;
        self.illegible <= count / 20 && (count >= LEAST_GLYPHS || !is_mostly_drawn)
    }
}

impl Device<'_> for Marks {
    fn draw_glyph_run(&mut self, run: &GlyphRun<'_, '_>, props: DrawProps<'_>, _: &DrawMode) {
        for glyph in run.glyphs() {
            let place = props.transform * glyph.transform();
            let origin = place * Point::ZERO;
            let along = place * Point::new(EM, 0.0) - origin;
            let size = (place * Point::new(0.0, EM) - origin).length();
            if !(self.page.inflate(size, size).contains(origin) && size.is_normal()) {
                continue;
            }
            let text = plain(glyph.as_unicode());
            let is_across = run.writing_mode() != WritingMode::Vertical;
            self.illegible += usize::from(!(is_across && text.chars().all(is_legible)));
            let advance = match &**glyph {
                font::Glyph::Outline(glyph) => glyph.advance_width(),
                font::Glyph::Type3(glyph) => glyph.advance_width(),
            };
            let width = advance.map_or(0.5, |width| f64::from(width) / EM) * along.length();
            self.glyphs.push(Glyph { text, origin, angle: along.atan2(), width, size });
        }
    }

    fn draw_image(&mut self, image: Image<'_, '_>, props: ImageDrawProps<'_>) {
        let pixels = Rect::new(0.0, 0.0, image.width().into(), image.height().into());
        self.image_area += props.transform.transform_rect_bbox(pixels).intersect(self.page).area();
    }

    fn draw_path(&mut self, path: &BezPath, _: DrawProps<'_>, _: &DrawMode) {
        self.path_segments += path.elements().len();
    }

    fn push_clip_path(&mut self, _: &ClipPath) {}

    fn pop_clip(&mut self) {}

    fn push_transparency_group(
        &mut self,
        _: f32,
        _: Option<SoftMask<'_>>,
        _: BlendMode,
        _: bool,
        _: bool,
    ) {
    }

    fn pop_transparency_group(&mut self) {}
}
