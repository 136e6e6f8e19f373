//! A search's trials for people: a progress line, a ranked table, and charts.

use std::time::Duration;

use nnscript_io::names;
use serde_json::Value as Json;

use super::space::{Range, Space};
use super::study::Study;
use super::trial::Trial;
use crate::chart::{Chart, Line, Unit};

const ROWS_SHOWN: usize = 10;
const WIDEST_CELL: usize = 40;

/// A parameter's value, with no quotes around a string.
pub(crate) fn text(value: &Json) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

fn figure(number: f64) -> String {
    match number.abs() {
        0.0 | 1e-2..1e5 => format!("{number:.4}"),
        _ => format!("{number:.3e}"),
    }
}

fn span(duration: Duration) -> String {
    match duration.as_secs() {
        ..60 => format!("{:.1}s", duration.as_secs_f64()),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// One line of text that a terminal cannot mistake for anything else.
fn plain(text: &str) -> String {
    names::printable(text).replace('\n', " ")
}

/// How the search stands, after the `latest` trial if there is one.
pub(super) fn progress(study: &Study, latest: Option<&Trial>, left: Option<Duration>) -> String {
    let best = study.tally.best();
    let mut parts =
        Vec::from_iter(best.map(|(score, number)| format!("best {} (#{number})", figure(score))));
    for (count, state) in [
        (study.tally.pruned, "pruned"),
        (study.tally.failed, "failed"),
    ] {
        parts.extend((count > 0).then(|| format!("{count} {state}")));
    }
    parts.extend(left.map(|left| format!("{} left", span(left))));
    parts.extend(latest.map(|trial| match &trial.outcome {
        Ok(score) => format!("#{} scored {}", trial.number, figure(*score)),
        Err(failure) => format!("#{} failed: {}", trial.number, plain(failure.headline())),
    }));
    parts.join(" - ")
}

/// The best trials, and then each way in which others failed.
pub(super) fn ranking(space: &Space, ranked: &[Trial]) -> String {
    let names = space.iter().map(|(name, _)| name.as_str());
    let head = ["rank", "trial", "score"]
        .into_iter()
        .chain(names)
        .chain(["time", ""]);
    let mut rows: Vec<Vec<String>> = vec![head.map(str::to_owned).collect()];
    let (scored, failed) = ranked.split_at(ranked.partition_point(|trial| trial.outcome.is_ok()));
    for (rank, trial) in (1u32..).zip(scored.iter().take(ROWS_SHOWN)) {
        let mut row = vec![rank.to_string(), trial.number.to_string()];
        row.extend(trial.score().map(figure));
        row.extend(space.iter().zip(&trial.params).map(|((_, range), value)| {
            match (range, value.as_f64()) {
                (Range::Uniform(_) | Range::LogUniform(_), Some(number)) => figure(number),
                _ => text(value),
            }
        }));
        row.push(span(
            Duration::try_from_secs_f64(trial.seconds).unwrap_or_default(),
        ));
        row.push(if trial.is_pruned { "pruned" } else { "" }.into());
        rows.push(row);
    }
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    };
    let line = |row: &Vec<String>| {
        let cell = |(column, text): (usize, &String)| {
            format!("{:>1$.1$}", plain(text), width(column).min(WIDEST_CELL))
        };
        row.iter()
            .enumerate()
            .map(cell)
            .collect::<Vec<_>>()
            .join("  ")
            .trim_end()
            .to_owned()
    };
    let mut lines: Vec<String> = rows
        .iter()
        .filter(|_| !scored.is_empty())
        .map(line)
        .collect();
    lines.extend(
        (scored.len() > ROWS_SHOWN).then(|| format!("and {} more", scored.len() - ROWS_SHOWN)),
    );

    let mut ways = std::collections::BTreeMap::new();
    for (trial, failure) in failed
        .iter()
        .filter_map(|trial| Some((trial, trial.outcome.as_ref().err()?)))
    {
        ways.entry((&failure.kind, &failure.place))
            .or_insert((0, trial.number, failure.headline()))
            .0 += 1;
    }
    for ((_, place), (count, first, headline)) in ways {
        let place = place
            .as_ref()
            .map(|(file, line)| format!(" at {file}:{line}"))
            .unwrap_or_default();
        lines.push(plain(&format!(
            "{count} failed{place}, as #{first} did: {headline}"
        )));
    }
    lines.join("\n")
}

/// A point with a gap after it, so that no line joins it to the next.
fn dot(x: f64, y: f64) -> [[f64; 2]; 2] {
    [[x, y], [f64::NAN; 2]]
}

/// The scores in the order of the trials with the best so far, and then against each parameter.
pub(crate) fn charts<'a>(space: &Space, trials: impl Iterator<Item = &'a Trial>) -> Vec<Chart> {
    let mut scored: Vec<(&Trial, f64)> = trials
        .filter_map(|trial| Some((trial, trial.score()?)))
        .collect();
    // One wild score would flatten all the others.
    let lowest = scored
        .iter()
        .map(|&(_, score)| score)
        .fold(f64::INFINITY, f64::min);
    let is_wide = lowest > 0.0 && scored.iter().any(|&(_, score)| score > 100.0 * lowest);
    for (_, score) in scored.iter_mut().filter(|_| is_wide) {
        *score = score.log10();
    }
    let dots = |name: &str, x: &dyn Fn(&Trial) -> Option<f64>| {
        let points = scored
            .iter()
            .filter_map(|&(trial, score)| Some(dot(x(trial)?, score)));
        Line {
            name: name.into(),
            points: points.flatten().collect(),
        }
    };
    let by_state = |x: &dyn Fn(&Trial) -> Option<f64>| {
        let line = |state| dots(state, &|trial| x(trial).filter(|_| trial.state() == state));
        ["complete", "pruned"]
            .map(line)
            .into_iter()
            .filter(|line| !line.points.is_empty())
            .collect::<Vec<_>>()
    };
    let chart = |by: &str, x_label, unit, lines| Chart {
        title: format!("{} by {by}", if is_wide { "log10 score" } else { "score" }),
        x_label,
        units: [unit, Unit::Number],
        lines,
    };

    let best_so_far = scored.iter().scan(f64::INFINITY, |best, &(trial, score)| {
        *best = best.min(score);
        Some([trial.number.into(), *best])
    });
    let mut lines = by_state(&|trial| Some(trial.number.into()));
    lines.push(Line {
        name: "best so far".into(),
        points: best_so_far.collect(),
    });
    let mut charts = vec![chart("trial", "trial", Unit::Count, lines)];
    for (index, (name, range)) in space.iter().enumerate() {
        let number = |trial: &Trial| trial.params[index].as_f64();
        charts.push(match range {
            Range::Choice(values) if !values.iter().all(Json::is_number) => {
                let mut lines: Vec<Line> = values
                    .iter()
                    .map(|value| Line {
                        name: text(value),
                        points: Vec::new(),
                    })
                    .collect();
                for &(trial, score) in &scored {
                    if let Some(place) = values.index_of(&trial.params[index]) {
                        lines[place].points.extend(dot((place + 1) as f64, score));
                    }
                }
                chart(name, "choice", Unit::Count, lines)
            }
            Range::LogUniform(_) => chart(
                name,
                "log10 of the value",
                Unit::Number,
                by_state(&|trial| number(trial).map(f64::log10)),
            ),
            Range::Int(_) => chart(name, "value", Unit::Count, by_state(&number)),
            _ => chart(name, "value", Unit::Number, by_state(&number)),
        });
    }
    charts
}
