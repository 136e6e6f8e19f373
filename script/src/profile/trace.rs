//! A profile in Chrome's trace event format, which Perfetto and chrome://tracing open.

use std::time::Duration;

use serde_json::{Value, json};

use super::log::{Log, MAX_SPANS, phase_name};

pub(super) fn json(log: &Log, title: &str, failure: Option<&str>) -> String {
    let micros = |time: Duration| time.as_nanos() as f64 / 1000.0;
    let event = |name: &str, kind: &str, time: Duration, args: Value| {
        json!({
            "name": name,
            "ph": kind,
            "ts": micros(time),
            "pid": 1,
            "tid": 1,
            "args": args,
        })
    };
    let process = event(
        "process_name",
        "M",
        Duration::ZERO,
        json!({ "name": title }),
    );
    let kernels = log.spans.iter().map(|span| {
        let kind = &log.kinds[span.kind];
        let mut event = event(
            log.operation(kind),
            "X",
            span.time.start,
            json!({ "layer": log.layer(kind) }),
        );
        event["cat"] = phase_name(kind.phase).into();
        event["dur"] = micros(span.time.end - span.time.start).into();
        event
    });
    let memory = (0..).zip(&log.samples).map(|(index, bytes)| {
        event(
            "tensors",
            "C",
            log.sample_time * index,
            json!({ "bytes": bytes }),
        )
    });
    let plans = log.plans.iter().map(|arena| {
        event(
            "plan",
            "i",
            arena.planned_at,
            json!({ "arena_bytes": arena.bytes, "live_bytes": arena.live_bytes }),
        )
    });
    let cut = log.spans.get(MAX_SPANS - 1).map(|last| {
        event(
            &format!("only the first {MAX_SPANS} kernels are shown"),
            "i",
            last.time.end,
            json!({}),
        )
    });
    let failed = failure.map(|error| {
        event(
            "the run failed",
            "i",
            log.elapsed,
            json!({ "error": error }),
        )
    });
    let events = [process]
        .into_iter()
        .chain(kernels)
        .chain(memory)
        .chain(plans)
        .chain(cut)
        .chain(failed);
    let events: Vec<String> = events.map(|event| event.to_string()).collect();
    format!(
        "{{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n{}\n]}}\n",
        events.join(",\n")
    )
}
