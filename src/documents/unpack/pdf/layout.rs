//! From glyphs to text in reading order. What shares a baseline shares a line, so a table keeps its rows. Only running
//! text on both sides of a gutter is read column by column.
//!
//! Distances are in ems, unless they are places on the page.

use std::collections::BTreeMap;

use hayro::kurbo::{Affine, Point};
use unicode_normalization::UnicodeNormalization;

const WORD_GAP: f64 = 0.15;
const CELL_GAP: f64 = 1.0;
const SAME_LINE: f64 = 0.5;
const PARAGRAPH_GAP: f64 = 1.9;
/// Columns end at an empty band across the whole page.
const BAND_GAP: f64 = 3.5;
const NARROWEST_PROSE: f64 = 8.0;
const LEAST_PROSE_LINES: usize = 2;
const MOST_GUTTERS: usize = 16;

pub struct Glyph {
    pub text: String,
    /// On its baseline. The page's `y` runs down.
    pub origin: Point,
    pub angle: f64,
    pub width: f64,
    pub size: f64,
}

impl Glyph {
    pub fn is_space(&self) -> bool {
        self.text.trim().is_empty()
    }
}

/// Words that were drawn one after another on a line.
#[derive(Clone)]
struct Span {
    text: String,
    left: f64,
    right: f64,
    baseline: f64,
    size: f64,
    /// Its place in the order of drawing.
    turn: usize,
}

type Row = Vec<Span>;

impl Span {
    fn is_prose(&self) -> bool {
        let letters = self.text.chars().filter(|character| character.is_alphabetic()).count();
        self.right - self.left >= NARROWEST_PROSE * self.size
            && 2 * letters > self.text.chars().count()
    }
}

/// Text that runs in another direction, such as a stamp, comes after the rest.
pub fn text_of(glyphs: Vec<Glyph>) -> String {
    let mut by_direction = BTreeMap::<i32, Vec<Glyph>>::new();
    for glyph in glyphs {
        let sixteenths = (glyph.angle / std::f64::consts::FRAC_PI_8).round() as i32;
        by_direction.entry(sixteenths.rem_euclid(16)).or_default().push(glyph);
    }
    let mut groups = Vec::from_iter(by_direction.into_values());
    groups.sort_by_key(|glyphs| std::cmp::Reverse(glyphs.len()));
    let mut text = String::new();
    for glyphs in groups {
        write_block(spans_of(&glyphs), &mut text);
    }
    text.nfc().collect()
}

fn spans_of(glyphs: &[Glyph]) -> Vec<Span> {
    let mut angles = Vec::from_iter(glyphs.iter().map(|glyph| glyph.angle));
    angles.sort_by(f64::total_cmp);
    let upright = Affine::rotate(-angles[angles.len() / 2]);
    let mut spans = Vec::<Span>::new();
    let mut previous: Option<(&str, Point)> = None;
    let mut space_at = None;
    for glyph @ Glyph { text, width, size, .. } in glyphs {
        let place = upright * glyph.origin;
        if glyph.is_space() {
            space_at = Some(place.x + width / 2.0);
            continue;
        }
        // Some programs make bold by drawing each glyph twice.
        if previous
            .replace((text, place))
            .is_some_and(|(its, at)| its == text && at.distance(place) < 0.1 * size)
        {
            continue;
        }
        let has_space = space_at.take().is_some_and(|middle| middle <= place.x);
        let goes_on = |span: &&mut Span| {
            let em = span.size.max(*size);
            (span.baseline - place.y).abs() < SAME_LINE * em
                && (-0.6..CELL_GAP).contains(&((place.x - span.right) / em))
        };
        let right = place.x + width;
        match spans.last_mut().filter(goes_on) {
            Some(span) => {
                let is_apart = has_space || place.x - span.right > WORD_GAP * size;
                span.text.extend([if is_apart { " " } else { "" }, text]);
                span.right = span.right.max(right);
                if *size > span.size {
                    span.size = *size;
                    span.baseline = place.y;
                }
            }
            None => {
                let turn = spans.len();
                spans.push(Span {
                    text: text.clone(),
                    left: place.x,
                    right,
                    baseline: place.y,
                    size: *size,
                    turn,
                });
            }
        }
    }
    spans
}

fn rows_of(mut spans: Vec<Span>) -> Vec<Row> {
    spans.sort_by(|a, b| a.baseline.total_cmp(&b.baseline));
    let mut rows = Vec::<Row>::new();
    for span in spans {
        match rows.last_mut() {
            Some(row)
                if span.baseline - row[0].baseline < SAME_LINE * span.size.min(row[0].size) =>
            {
                row.push(span)
            }
            _ => rows.push(vec![span]),
        }
    }
    for row in &mut rows {
        row.sort_by(|a, b| a.left.total_cmp(&b.left));
        row.dedup_by(|a, b| a.text == b.text && a.left - b.left < 0.1 * a.size);
    }
    rows
}

fn gap_between(above: &Row, below: &Row) -> f64 {
    (below[0].baseline - above[0].baseline) / above[0].size.max(below[0].size)
}

/// Just left of each place at which several lines of running text begin.
fn gutters(rows: &[Row]) -> impl Iterator<Item = f64> {
    let mut edges =
        Vec::from_iter(rows.iter().flatten().filter(|span| span.is_prose()).map(|span| span.left));
    edges.sort_by(f64::total_cmp);
    let shared =
        edges.chunk_by(|a, b| b - a < 1.0).filter(|edges| edges.len() >= LEAST_PROSE_LINES);
    Vec::from_iter(shared.take(MOST_GUTTERS).map(|edges| edges[0] - 2.0)).into_iter()
}

/// The two sides of the gutter, if they are columns of running text.
fn columns(rows: &[Row], gutter: f64) -> Option<[Vec<Span>; 2]> {
    let side = |is_on_it: &dyn Fn(&Span) -> bool| {
        Vec::from_iter(rows.iter().flatten().filter(|it| is_on_it(it)).cloned())
    };
    let sides = [side(&|span| span.right <= gutter), side(&|span| span.left >= gutter)];
    let prose =
        sides.each_ref().map(|side| Vec::from_iter(side.iter().filter(|span| span.is_prose())));
    let is_split = sides[0].len() + sides[1].len() == rows.iter().map(Vec::len).sum::<usize>();
    let are_prose = prose
        .iter()
        .zip(&sides)
        .all(|(prose, all)| prose.len() >= LEAST_PROSE_LINES && 5 * prose.len() > 3 * all.len());
    if !(is_split && are_prose) {
        return None;
    }
    // A table's long cells are drawn row by row, and each begins with a capital.
    let [left_turn, right_turn] =
        [prose[0][prose[0].len() * 2 / 3].turn, prose[1][prose[1].len() / 3].turn];
    let runs_on = |lines: &Vec<&Span>| {
        let within_sentence = |line: &&&Span| {
            line.text.starts_with(|it: char| it.is_alphabetic() && !it.is_uppercase())
        };
        3 * lines.iter().filter(within_sentence).count() >= lines.len()
    };
    let is_running_text = left_turn < right_turn || prose.iter().all(runs_on);
    is_running_text.then_some(sides)
}

fn write_block(spans: Vec<Span>, out: &mut String) {
    let rows = rows_of(spans);
    for gutter in gutters(&rows) {
        let is_clear =
            |row: &Row| row.iter().all(|span| span.right <= gutter || span.left >= gutter);
        let are_together =
            |a: &Row, b: &Row| is_clear(a) && is_clear(b) && gap_between(a, b) < BAND_GAP;
        let bands =
            Vec::from_iter(rows.chunk_by(are_together).map(|band| (band, columns(band, gutter))));
        if bands.iter().all(|(_, columns)| columns.is_none()) {
            continue;
        }
        let mut across = Vec::new();
        for (band, columns) in bands {
            match columns {
                Some(columns) => {
                    for block in [std::mem::take(&mut across)].into_iter().chain(columns) {
                        write_block(block, out);
                    }
                }
                None => across.extend(band.concat()),
            }
        }
        return write_block(across, out);
    }
    write_rows(&rows, out);
}

fn write_rows(rows: &[Row], out: &mut String) {
    for (index, row) in rows.iter().enumerate() {
        let is_apart = index == 0 || gap_between(&rows[index - 1], row) > PARAGRAPH_GAP;
        if is_apart && !out.is_empty() {
            out.push('\n');
        }
        *out += &row[0].text;
        for [before, span] in row.array_windows() {
            let joint = match (span.left - before.right) / span.size {
                CELL_GAP.. => "\t",
                -0.6..WORD_GAP => "",
                _ => " ",
            };
            out.extend([joint, &span.text]);
        }
        out.push('\n');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is drawn at its `x` and `y`, in letters 10 high and 5 wide.
    fn drawn(texts: &[(f64, f64, &str)]) -> String {
        let glyphs = texts.iter().flat_map(|&(x, y, text)| {
            text.chars().zip(0..).map(move |(letter, at)| Glyph {
                text: letter.into(),
                origin: Point::new(x + 5.0 * f64::from(at), y),
                angle: 0.0,
                width: 5.0,
                size: 10.0,
            })
        });
        text_of(glyphs.collect())
    }

    #[test]
    fn a_table_keeps_its_rows_in_whatever_order_it_is_drawn() {
        let names = [
            "Office chair with armrests",
            "Standing desk in solid oak",
            "Lamp with a weighted base",
        ];
        let makers =
            ["Norvel Furniture Limited", "Marlow Supplies and Sons", "Arden Lighting Company"];
        let cell = |column: usize, row: usize| {
            (200.0 * column as f64, 12.0 * row as f64, [names[row], makers[row], "70.00"][column])
        };
        let expected = String::from_iter(
            (0..3).map(|row| format!("{}\t{}\t70.00\n", names[row], makers[row])),
        );
        assert_eq!(drawn(&Vec::from_iter((0..9).map(|at| cell(at % 3, at / 3)))), expected);
        assert_eq!(drawn(&Vec::from_iter((0..9).map(|at| cell(at / 3, at % 3)))), expected);
        let two_columns = drawn(&Vec::from_iter((0..6).map(|at| cell(at % 2, at / 2))));
        assert_eq!(two_columns, expected.replace("\t70.00", ""));
    }

    #[test]
    fn columns_are_read_in_turn_between_what_spans_them() {
        let lines = [
            "The tenant may end the",
            "lease by giving notice",
            "of three whole months.",
            "The owner must give it",
            "six months before then",
            "and state the reasons.",
        ];
        let title = "A heading that is so long that it spans both";
        let line = |at: usize| (130.0 * (at / 3) as f64, 20.0 + 12.0 * (at % 3) as f64, lines[at]);
        let expected = format!(
            "{title}\n\n{}\n\n{}\n\nPage 1\n",
            lines[..3].join("\n"),
            lines[3..].join("\n")
        );
        for order in [[0, 1, 2, 3, 4, 5], [0, 3, 1, 4, 2, 5]] {
            let texts =
                [&[(0.0, 200.0, "Page 1"), (0.0, 0.0, title)][..], &order.map(line)].concat();
            assert_eq!(drawn(&texts), expected);
        }
    }

    #[test]
    fn what_is_drawn_twice_for_bold_is_read_once() {
        assert_eq!(drawn(&[(0.0, 0.0, "Total 1100"), (0.3, 0.0, "Total 1100")]), "Total 1100\n");
    }
}
