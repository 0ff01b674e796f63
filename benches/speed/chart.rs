//! A table's calls a second as a bar chart.

use crate::table::{RATE, Row, number};

const WIDTH: usize = 800;
const TOP: usize = 44;
const ROW_HEIGHT: usize = 30;
const BARS_START: f64 = 310.0;
const LONGEST_BAR: f64 = 410.0;

/// An SVG with the fastest first. It has its own background, to be legible on a dark page too.
pub fn svg(rows: &[Row]) -> String {
    let rates = rows
        .iter()
        .filter_map(|row| Some((&row.name, row.median(RATE)?)));
    let mut rates: Vec<_> = rates.collect();
    rates.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    let bars = rates.iter().enumerate().map(|(index, &(name, rate))| {
        let y = TOP + index * ROW_HEIGHT;
        let length = LONGEST_BAR * rate / rates[0].1;
        let colour = if name.starts_with("rategate") {
            "#2563eb"
        } else {
            "#9ca3af"
        };
        let name = name.replace('&', "&amp;").replace('<', "&lt;");
        format!(
            r#"  <g transform="translate({BARS_START} {y})">
    <text x="-10" y="16" text-anchor="end">{name}</text>
    <rect width="{length:.0}" height="22" rx="2" fill="{colour}"/>
    <text x="{:.0}" y="16">{}</text>
  </g>
"#,
            length + 8.0,
            number(rate)
        )
    });
    let height = TOP + rates.len() * ROW_HEIGHT + 10;
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="14" fill="#111827">
  <rect width="{WIDTH}" height="{height}" rx="6" fill="#fff"/>
  <text x="{BARS_START}" y="28" font-weight="bold">Decisions a second within 20 ms, on one core</text>
{}</svg>
"##,
        bars.collect::<String>()
    )
}
