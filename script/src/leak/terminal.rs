//! Memory against rounds, as a line of blocks for each measure.

use nnscript_engine::ext::Bytes;

use super::{HEAP_SLACK, Reading};

const BLOCKS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const WIDTH: usize = 48;

/// Each line is scaled to its own range, but never so far that the usual jitter would look like
/// growth.
pub(super) fn chart(readings: &[Reading]) -> String {
    let line = |name: &str, jitter: usize, measure: fn(&Reading) -> Option<usize>| {
        let values = readings.iter().map(measure).collect::<Option<Vec<_>>>()?;
        let least = *values.iter().min()?;
        let most = *values.iter().max()?;
        let range = (most - least).max(BLOCKS.len() * jitter).max(1);
        let block = |column: usize| {
            let first = column * values.len() / WIDTH;
            let end = ((column + 1) * values.len() / WIDTH).max(first + 1);
            let height = values[first..end]
                .iter()
                .max()
                .map_or(0, |value| value - least);
            BLOCKS[(height as u128 * (BLOCKS.len() - 1) as u128 / range as u128) as usize]
        };
        let blocks: String = (0..WIDTH).map(block).collect();
        let spread = if most > least {
            format!(" + {}", Bytes(most - least))
        } else {
            String::new()
        };
        Some(format!("{name:>9} {blocks} {}{spread}", Bytes(least)))
    };
    let lines = [
        line("tensors", 0, |reading| Some(reading.engine.bytes)),
        line("heap", HEAP_SLACK / 4, |reading| reading.process.heap_bytes),
        line("resident", 1 << 18, |reading| reading.process.rss_bytes),
    ];
    lines.into_iter().flatten().collect::<Vec<_>>().join("\n")
}
