//! Memory against rounds, as SVG.

use std::fmt::Write;

use nnscript_core::Bytes;

use super::Reading;

const WIDTH: f64 = 720.0;
const LEFT: f64 = 80.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 44.0;
const BOTTOM: f64 = 316.0;
const GRID_LINES: usize = 4;
/// A longer run is thinned to about this many points.
const MAX_POINTS: usize = 1000;

type Series = (&'static str, &'static str, fn(&Reading) -> Option<usize>);

const SERIES: [Series; 3] = [
    ("resident", "#009e73", |reading| reading.process.rss_bytes),
    ("heap", "#e69f00", |reading| reading.process.heap_bytes),
    ("tensors", "#0072b2", |reading| Some(reading.engine.bytes)),
];

pub(super) fn svg(readings: &[Reading]) -> Result<String, std::fmt::Error> {
    let highest =
        readings.iter().flat_map(|reading| SERIES.map(|(.., value)| value(reading))).flatten().max();
    let step = round_step(highest.unwrap_or(0).div_ceil(GRID_LINES));
    let last = readings.len() - 1;
    let x = |round: usize| LEFT + (RIGHT - LEFT) * round as f64 / last.max(1) as f64;
    let y = |bytes: usize| BOTTOM - (BOTTOM - TOP) * bytes as f64 / (step * GRID_LINES) as f64;

    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} 360' font-family='sans-serif' \
         font-size='12' fill='#333'>\n<title>Memory after each round</title>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n\
         <text x='{LEFT}' y='24' font-size='15'>Memory after each round</text>\n\
         <text x='{}' y='352' text-anchor='middle'>round</text>\n",
        (LEFT + RIGHT) / 2.0
    );
    for level in (0..=GRID_LINES).map(|line| line * step) {
        let (y, label) = (y(level), Bytes(level));
        writeln!(svg, "<path d='M{LEFT} {y:.1}H{RIGHT}' stroke='#ddd'/>")?;
        writeln!(svg, "<text x='{}' y='{:.1}' text-anchor='end'>{label}</text>", LEFT - 8.0, y + 4.0)?;
    }
    for round in (0..=last).step_by(round_step(last.div_ceil(10))) {
        writeln!(svg, "<text x='{:.1}' y='{}' text-anchor='middle'>{round}</text>", x(round), BOTTOM + 18.0)?;
    }
    let known = SERIES.into_iter().filter(|(.., value)| value(&readings[0]).is_some());
    for (index, (name, colour, value)) in known.enumerate() {
        write!(svg, "<polyline fill='none' stroke='{colour}' stroke-width='2' points='")?;
        for round in (0..last).step_by(readings.len().div_ceil(MAX_POINTS)).chain([last]) {
            write!(svg, "{:.1},{:.1} ", x(round), y(value(&readings[round]).unwrap_or(0)))?;
        }
        let left = RIGHT - 260.0 + 90.0 * index as f64;
        writeln!(svg, "'/>\n<path d='M{left} 20h16' stroke='{colour}' stroke-width='3'/>")?;
        writeln!(svg, "<text x='{}' y='24'>{name}</text>", left + 22.0)?;
    }
    Ok(svg + "</svg>\n")
}

/// The first of 1, 2, 5, 10, 20, .. that reaches `least`.
fn round_step(least: usize) -> usize {
    let power = 10usize.pow(least.max(1).ilog10());
    [1, 2, 5].into_iter().map(|digit| digit * power).find(|&step| step >= least).unwrap_or(10 * power)
}
