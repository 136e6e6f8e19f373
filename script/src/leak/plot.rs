//! Memory against rounds, as SVG.

use super::Reading;
use crate::chart::{Chart, Line, Unit};

type Measure = fn(&Reading) -> Option<usize>;

const MEASURES: [(&str, Measure); 3] = [
    ("tensors", |reading| Some(reading.engine.bytes)),
    ("heap", |reading| reading.process.heap_bytes),
    ("resident", |reading| reading.process.rss_bytes),
];

pub(super) fn chart(readings: &[Reading]) -> Chart {
    let line = |(name, measure): (&str, Measure)| {
        let points = readings
            .iter()
            .enumerate()
            .map(|(round, reading)| Some([round as f64, measure(reading)? as f64]));
        Some(Line {
            name: name.into(),
            points: points.collect::<Option<_>>()?,
        })
    };
    let title = "Memory after each round".into();
    let lines = MEASURES.into_iter().filter_map(line).collect();
    Chart {
        title,
        x_label: "round",
        units: [Unit::Count, Unit::Bytes],
        lines,
    }
}
