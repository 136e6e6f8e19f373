//! A profile as one web page, with no scripts and nothing to fetch.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use nnscript_core::{Engine, Origin};
use nnscript_engine::ext::Bytes;
use nnscript_engine::ext::Phase;

use super::log::{Kind, Log, phase_name};
use crate::chart::{self, Chart, Line, Unit, escaped};

const MAX_ROWS: usize = 25;
const LONGEST_CODE: usize = 100;
const PHASES: [Phase; 4] = [
    Phase::Forward,
    Phase::Recompute,
    Phase::Backward,
    Phase::Update,
];

pub(super) fn html(log: &Log, engine: &Engine, title: &str, failure: Option<&str>) -> String {
    let title = escaped(title);
    let failure = failure.map_or(String::new(), |error| {
        let lines: Vec<String> = error.lines().map(escaped).collect();
        format!(
            "<div class='failure'><b>This run did not finish, so these figures cover only a part of it.</b>\
             <pre>{}</pre></div>\n",
            lines.join("\n")
        )
    });
    let style = include_str!("page.css");
    let run = log.elapsed;
    let peak = Bytes(log.peak_bytes);
    let in_kernels: Duration = log.kinds.iter().map(|kind| kind.time).sum();
    let calls: usize = log.kinds.iter().map(|kind| kind.calls).sum();
    let used = PHASES
        .into_iter()
        .filter(|&phase| log.kinds.iter().any(|kind| kind.phase == phase));
    let key: String = used
        .map(phase_name)
        .map(|name| format!("<i class='key {name}'></i>{name} &ensp;"))
        .collect();
    let memory = memory_chart(log);
    let lines = lines_table(log, engine);
    let layers = time_table(log, "Layer", in_kernels, Log::layer);
    let operations = time_table(log, "Operation", in_kernels, Log::operation);
    format!(
        "<!doctype html>
<html lang='en'>
<meta charset='utf-8'>
<meta name='viewport' content='width=device-width'>
<title>Profile of {title}</title>
<style>\n{style}</style>
<h1>Profile of {title}</h1>
{failure}<div class='figures'>
<span><b>{peak}</b>in tensors at the peak</span>
<span><b>{run:.1?}</b>from start to end</span>
<span><b>{in_kernels:.1?}</b>in {calls} kernel runs</span>
</div>
<div class='chart'>{memory}</div>
<h2>The lines that held the most</h2>
{lines}
<h2>Time by layer</h2>
<p>{key}<br>An update that is fused into its gradient's product counts as that layer's backward \
pass.</p>
{layers}
<h2>Time by operation</h2>
{operations}
</html>
"
    )
}

fn memory_chart(log: &Log) -> String {
    let (scale, x_label) = if log.elapsed.as_secs() < 2 {
        (1e3, "milliseconds")
    } else {
        (1.0, "seconds")
    };
    let step = log.sample_time.as_secs_f64() * scale;
    let points = log
        .samples
        .iter()
        .enumerate()
        .map(|(index, &bytes)| [index as f64 * step, bytes as f64]);
    let lines = vec![Line {
        name: "tensors".into(),
        points: points.collect(),
    }];
    chart::svg(&[Chart {
        title: "Memory over time".into(),
        x_label,
        units: [Unit::Number, Unit::Bytes],
        lines,
    }])
}

fn lines_table(log: &Log, engine: &Engine) -> String {
    let mut lines: Vec<_> = log
        .lines
        .iter()
        .filter(|(_, holding)| holding.most > log.peak_bytes / 1000)
        .collect();
    lines.sort_by_key(|&(origin, holding)| (Reverse(holding.most), origin));
    let rows = lines.into_iter().map(|(&origin, holding)| {
        let most = Bytes(holding.most);
        let at_peak = Bytes(holding.at_peak);
        let bar = bar([("held", holding.most as f64 / log.peak_bytes as f64)]);
        format!(
            "<td>{}<td>{most}<td>{at_peak}<td>{bar}",
            place(engine, origin)
        )
    });
    table(["Made at", "Most at once", "At the peak"], rows)
}

/// The file and the line, with the code there if the file can still be read.
fn place(engine: &Engine, Origin { file, line }: Origin) -> String {
    let Some(file) = engine.file_name(file) else {
        return "(unknown)".into();
    };
    let text = Path::new(&*file)
        .is_file()
        .then(|| std::fs::read_to_string(&*file).ok())
        .flatten();
    let code = text
        .as_deref()
        .and_then(|text| text.lines().nth((line as usize).checked_sub(1)?))
        .unwrap_or("");
    let code: String = code.trim().chars().take(LONGEST_CODE).collect();
    format!("{}:{line}<code>{}</code>", escaped(&file), escaped(&code))
}

fn time_table<'a>(
    log: &'a Log,
    heading: &str,
    all: Duration,
    name: fn(&'a Log, &Kind) -> &'a str,
) -> String {
    let mut groups = BTreeMap::<&str, Vec<&Kind>>::new();
    for kind in log.kinds.iter().filter(|kind| kind.calls > 0) {
        groups.entry(name(log, kind)).or_default().push(kind);
    }
    let time_in = |kinds: &[&Kind], phases: &[Phase]| -> Duration {
        kinds
            .iter()
            .filter(|kind| phases.contains(&kind.phase))
            .map(|kind| kind.time)
            .sum()
    };
    let mut groups: Vec<_> = groups
        .into_iter()
        .map(|(name, kinds)| (time_in(&kinds, &PHASES), name, kinds))
        .collect();
    groups.sort_by_key(|&(time, ..)| Reverse(time));
    let share =
        |part: Duration, whole: Duration| part.div_duration_f64(whole.max(Duration::from_nanos(1)));
    let rows = groups.iter().map(|(time, name, kinds)| {
        let calls: usize = kinds.iter().map(|kind| kind.calls).sum();
        let bar = bar(PHASES.map(|phase| {
            (
                phase_name(phase),
                share(time_in(kinds, &[phase]), groups[0].0),
            )
        }));
        format!(
            "<td>{}<td>{calls}<td>{time:.1?}<td>{:.1}%<td>{bar}",
            escaped(name),
            100.0 * share(*time, all)
        )
    });
    table([heading, "Runs", "Time", "Share"], rows)
}

fn bar<const N: usize>(parts: [(&str, f64); N]) -> String {
    let part = |(class, share): (&str, f64)| {
        format!(
            "<i class='{class}' style='width:{:.2}%'></i>",
            100.0 * share
        )
    };
    format!(
        "<div class='bar'>{}</div>",
        parts
            .into_iter()
            .filter(|part| part.1 > 0.0)
            .map(part)
            .collect::<String>()
    )
}

fn table<const N: usize>(
    headings: [&str; N],
    rows: impl ExactSizeIterator<Item = String>,
) -> String {
    let more = match rows.len().saturating_sub(MAX_ROWS) {
        0 => String::new(),
        more => format!("<p>and {more} smaller ones</p>"),
    };
    let rows: String = rows
        .take(MAX_ROWS)
        .map(|row| format!("<tr>{row}\n"))
        .collect();
    format!(
        "<table>\n<tr><th>{}<th>\n{rows}</table>{more}",
        headings.join("<th>")
    )
}
