//! Line charts as SVG, for training curves, searches and memory.

use std::fmt::{self, Write};
use std::path::Path;

use nnscript_engine::ext::Bytes;
use nnscript_io::formats::{unwritable, write_whole};

use crate::fault::Result;

const WIDTH: f64 = 720.0;
const HEIGHT: f64 = 340.0;
const LEFT: f64 = 80.0;
const RIGHT: f64 = WIDTH - 24.0;
const TOP: f64 = 44.0;
const BOTTOM: f64 = HEIGHT - 44.0;
/// A longer line keeps the lowest and the highest point of this many stretches, so no peak is lost.
const STRETCHES: usize = 500;
/// Okabe and Ito's, which colour-blind readers can tell apart.
const COLOURS: [&str; 6] = [
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9",
];
const LONGEST_LABEL: usize = 32;

/// What an axis measures.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unit {
    Number,
    /// Epochs or rounds, marked only at whole numbers.
    Count,
    /// Shown from zero.
    Bytes,
}

pub(crate) struct Line {
    pub name: String,
    /// From left to right. One that is not finite leaves a gap.
    pub points: Vec<[f64; 2]>,
}

pub(crate) struct Chart {
    pub title: String,
    pub x_label: &'static str,
    /// Across, and up.
    pub units: [Unit; 2],
    pub lines: Vec<Line>,
}

/// Refuses a name that promises another format.
pub(crate) fn check_name(path: &Path) -> Result<()> {
    if path
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("svg"))
    {
        Ok(())
    } else {
        Err(unwritable(path, "a plot is written as SVG")
            .with_help("end the name with .svg")
            .into())
    }
}

pub(crate) fn write(path: &Path, charts: &[Chart]) -> Result<()> {
    check_name(path)?;
    Ok(write_whole(path, |file| {
        file.write_all(svg(charts).as_bytes())
    })?)
}

/// One image with the charts below each other. It can be a file, or part of an HTML page.
pub(crate) fn svg(charts: &[Chart]) -> String {
    let titles: Vec<_> = charts.iter().map(|chart| label(&chart.title)).collect();
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {}' role='img' \
         font-family='sans-serif' font-size='12' fill='#333'>\n<title>{}</title>\n\
         <rect width='100%' height='100%' fill='#fff'/>\n",
        HEIGHT * charts.len() as f64,
        titles.join(", ")
    );
    for (index, chart) in charts.iter().enumerate() {
        svg += &format!(
            "<g transform='translate(0 {})'>\n{chart}</g>\n",
            HEIGHT * index as f64
        );
    }
    svg + "</svg>\n"
}

fn is_finite(point: &[f64; 2]) -> bool {
    point.iter().all(|value| value.is_finite())
}

/// Writes the SVG elements.
impl fmt::Display for Chart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let points = || {
            self.lines
                .iter()
                .flat_map(|line| &line.points)
                .filter(|point| is_finite(point))
        };
        let across = Axis::over(points().map(|point| point[0]), self.units[0], [LEFT, RIGHT]);
        let up = Axis::over(points().map(|point| point[1]), self.units[1], [BOTTOM, TOP]).widened();

        writeln!(
            f,
            "<text x='{LEFT}' y='24' font-size='15'>{}</text>",
            label(&self.title)
        )?;
        let middle = (LEFT + RIGHT) / 2.0;
        let below = BOTTOM + 18.0;
        writeln!(
            f,
            "<text x='{middle}' y='{}' text-anchor='middle'>{}</text>",
            below + 18.0,
            self.x_label
        )?;
        for (y, label) in up.marks() {
            writeln!(f, "<path d='M{LEFT} {y:.1}H{RIGHT}' stroke='#ddd'/>")?;
            writeln!(
                f,
                "<text x='{}' y='{:.1}' text-anchor='end'>{label}</text>",
                LEFT - 8.0,
                y + 4.0
            )?;
        }
        for (x, label) in across.marks() {
            writeln!(
                f,
                "<text x='{x:.1}' y='{below}' text-anchor='middle'>{label}</text>"
            )?;
        }

        let key_width =
            |line: &Line| 36.0 + 6.5 * line.name.chars().count().min(LONGEST_LABEL) as f64;
        let mut key = RIGHT - self.lines.iter().map(key_width).sum::<f64>();
        for (line, colour) in self.lines.iter().zip(COLOURS.iter().cycle()) {
            for run in line
                .points
                .split(|point| !is_finite(point))
                .filter(|run| !run.is_empty())
            {
                let mut places = String::new();
                for [x, y] in thinned(run) {
                    write!(places, "{:.1},{:.1} ", across.place(x), up.place(y))?;
                }
                // A lone point is a line of no length, which its round ends make a dot.
                let (places, width) = if run.len() == 1 {
                    (places.repeat(2), 6)
                } else {
                    (places, 2)
                };
                writeln!(
                    f,
                    "<polyline fill='none' stroke='{colour}' stroke-width='{width}' \
                     stroke-linecap='round' stroke-linejoin='round' points='{}'/>",
                    places.trim_end()
                )?;
            }
            writeln!(
                f,
                "<path d='M{key} 20h16' stroke='{colour}' stroke-width='3'/>"
            )?;
            writeln!(
                f,
                "<text x='{}' y='24'>{}</text>",
                key + 22.0,
                label(&line.name)
            )?;
            key += key_width(line);
        }
        Ok(())
    }
}

fn thinned(points: &[[f64; 2]]) -> Vec<[f64; 2]> {
    if points.len() <= 2 * STRETCHES {
        return points.to_vec();
    }
    let extremes = points
        .chunks(points.len().div_ceil(STRETCHES))
        .flat_map(|stretch| {
            let by_height = |a: &usize, b: &usize| stretch[*a][1].total_cmp(&stretch[*b][1]);
            let lowest = (0..stretch.len()).min_by(by_height).unwrap_or(0);
            let highest = (0..stretch.len()).max_by(by_height).unwrap_or(0);
            [stretch[lowest.min(highest)], stretch[lowest.max(highest)]]
        });
    [points[0]]
        .into_iter()
        .chain(extremes)
        .chain(points.last().copied())
        .collect()
}

struct Axis {
    low: f64,
    high: f64,
    /// Between marks: 1, 2 or 5 times a power of ten.
    step: f64,
    unit: Unit,
    /// Where the low and the high end are drawn.
    ends: [f64; 2],
}

impl Axis {
    /// Values beyond this are drawn at the edge, so that no difference overflows.
    const FARTHEST: f64 = 1e300;

    fn over(values: impl Iterator<Item = f64>, unit: Unit, ends: [f64; 2]) -> Self {
        let values = values.chain((unit == Unit::Bytes).then_some(0.0));
        let range = values.map(|value| [value.clamp(-Self::FARTHEST, Self::FARTHEST); 2]);
        let [mut low, mut high] = range
            .reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])])
            .unwrap_or([0.0, 1.0]);
        if high - low <= (1e-9 * high.abs()).max(1e-300) {
            let margin = if unit == Unit::Number && high.abs() > 1e-290 {
                high.abs() / 10.0
            } else {
                1.0
            };
            low = if unit == Unit::Number {
                low - margin
            } else {
                low
            };
            high += margin;
        }
        let marks = if unit == Unit::Count { 10.0 } else { 5.0 };
        let least = ((high - low) / marks).max(if unit == Unit::Number { 0.0 } else { 1.0 });
        let power = 10f64.powf(least.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .into_iter()
            .map(|digit| digit * power)
            .find(|&step| step >= least);
        Self {
            low,
            high,
            step: step.unwrap_or(10.0 * power),
            unit,
            ends,
        }
    }

    /// With a mark at each end.
    fn widened(self) -> Self {
        let step = self.step;
        Self {
            low: (self.low / step).floor() * step,
            high: (self.high / step).ceil() * step,
            ..self
        }
    }

    fn place(&self, value: f64) -> f64 {
        let share = (value.clamp(self.low, self.high) - self.low) / (self.high - self.low);
        self.ends[0] + share * (self.ends[1] - self.ends[0])
    }

    /// Where each mark is drawn, and what it says.
    fn marks(&self) -> impl Iterator<Item = (f64, String)> {
        let first = (self.low / self.step - 1e-6).ceil() as i64;
        let last = (self.high / self.step + 1e-6).floor() as i64;
        (first..=last)
            .map(|mark| mark as f64 * self.step)
            .map(|value| (self.place(value), self.label(value)))
    }

    fn label(&self, value: f64) -> String {
        let last_digit = (self.step.log10() + 1e-9).floor();
        match self.unit {
            Unit::Bytes => Bytes(value as usize).to_string(),
            _ if value == 0.0 => "0".to_owned(),
            _ if (-6.0..=5.0).contains(&last_digit) => {
                format!("{value:.*}", (-last_digit).max(0.0) as usize)
            }
            _ => format!(
                "{value:.*e}",
                (value.abs().log10().floor() - last_digit).max(0.0) as usize
            ),
        }
    }
}

/// `text`, escaped and cut to a length that fits.
fn label(text: &str) -> String {
    match text.char_indices().nth(LONGEST_LABEL) {
        Some((end, _)) => escaped(&text[..end]) + "…",
        None => escaped(text),
    }
}

/// A user's text, as text whatever it holds.
pub(crate) fn escaped(text: &str) -> String {
    let mut safe = String::new();
    for letter in text.chars() {
        match letter {
            '&' => safe += "&amp;",
            '<' => safe += "&lt;",
            '>' => safe += "&gt;",
            // XML cannot hold these at all.
            '\u{fffe}' | '\u{ffff}' => safe.push(char::REPLACEMENT_CHARACTER),
            _ if letter.is_control() => safe.push(char::REPLACEMENT_CHARACTER),
            _ => safe.push(letter),
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(values: &[f64], unit: Unit) -> Vec<String> {
        let axis = Axis::over(values.iter().copied(), unit, [0.0, 1.0]).widened();
        axis.marks().map(|(_, label)| label).collect()
    }

    #[test]
    fn marks_are_round_numbers_that_enclose_the_values() {
        assert_eq!(
            labels(&[0.13, 0.91], Unit::Number),
            ["0", "0.2", "0.4", "0.6", "0.8", "1.0"]
        );
        assert_eq!(labels(&[1.0, 3.0], Unit::Count), ["1", "2", "3"]);
        assert_eq!(
            labels(&[1e-9, 3e-9], Unit::Number),
            ["1.0e-9", "1.5e-9", "2.0e-9", "2.5e-9", "3.0e-9"]
        );
    }

    #[test]
    fn any_values_give_a_few_marks_and_finite_places() {
        let awkward = [
            0.0,
            5e-324,
            -1e-300,
            1.0,
            1.0 + 1e-15,
            1.0 + 1e-8,
            -7.0,
            1e300,
            f64::MAX,
            f64::MIN,
        ];
        for (a, b) in awkward.iter().flat_map(|&a| awkward.map(|b| (a, b))) {
            let axis = Axis::over([a, b].into_iter(), Unit::Number, [0.0, 1.0]).widened();
            assert!((2..=12).contains(&axis.marks().count()), "{a} and {b}");
            assert!(
                [a, b]
                    .iter()
                    .all(|&value| (0.0..=1.0).contains(&axis.place(value))),
                "{a} and {b}"
            );
        }
    }

    #[test]
    fn thinning_keeps_a_lone_peak() {
        let points: Vec<_> = (0..100_000)
            .map(|x| [f64::from(x), f64::from(x == 31_337)])
            .collect();
        let kept = thinned(&points);
        assert!(kept.len() <= 2 * STRETCHES + 2 && kept.contains(&[31_337.0, 1.0]));
    }
}
