//! A bar for each median, with a line over its range.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::report::figure;
use super::summary::Summary;

/// Each one's file, title and metric.
pub const CHARTS: [(&str, &str, &str); 2] = [
    ("steady.svg", "Steady tokens a second (measured; median and range)", "steady_tps"),
    (
        "first-token.svg",
        "Seconds to the first token, with loading (measured; median and range)",
        "first_token_s",
    ),
];
/// A row's height, in pixels.
const ROW: i32 = 26;
const LONGEST_BAR: f64 = 460.0;

/// `None` if no run has that metric.
pub fn draw(summary: &Summary, title: &str, metric: &str) -> Result<Option<String>> {
    let bars = Vec::from_iter(
        summary.configs.iter().filter_map(|(name, config)| Some((name, config.metric(metric)?))),
    );
    let Some(most) = bars.iter().map(|(_, spread)| spread.max).reduce(f64::max) else {
        return Ok(None);
    };
    let left = 20 + 8 * bars.iter().map(|(name, _)| name.chars().count()).max().unwrap_or(0) as i32;
    let x = |value: f64| left + (LONGEST_BAR * value / most) as i32;
    let mut svg = String::new();
    let size = ((x(most) + 80) as u32, (ROW * (bars.len() as i32 + 2)) as u32);
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    let font = |side| TextStyle::from(("sans-serif", 16)).pos(Pos::new(side, VPos::Center));
    area.fill(&WHITE)?;
    area.draw_text(title, &font(HPos::Left), (10, ROW / 2 + 4))?;
    for ((name, spread), y) in bars.iter().zip((2..).map(|row| row * ROW - 6)) {
        area.draw_text(&name.replace(char::is_control, " "), &font(HPos::Right), (left - 8, y))?;
        area.draw(&Rectangle::new(
            [(left, y - 9), (x(spread.median), y + 9)],
            RGBColor(120, 165, 210).filled(),
        ))?;
        area.draw(&PathElement::new(
            [(x(spread.min), y), (x(spread.max), y)],
            BLACK.stroke_width(2),
        ))?;
        area.draw_text(&figure(spread.median), &font(HPos::Left), (x(spread.max) + 8, y))?;
    }
    area.present()?;
    drop(area);
    Ok(Some(svg))
}
