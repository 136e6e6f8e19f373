//! What scripts can ask about memory.

use rhai::{Array, Dynamic, Map};

use super::calls::call::Call;
use super::calls::convert::{array, map, shape, size};
use super::calls::registry::{Function, function};
use crate::fault::Result;
use crate::leak::{LeakCheck, Reading};

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            "memory()",
            "The engine's `tensors`, `bytes`, `peak_bytes` and `limit_bytes`, and the whole \
             process's `heap_bytes`, `rss_bytes` and `peak_rss_bytes`; `()` where there is none.",
            |call| Ok(figures(Reading::take(call.site.run))),
        ),
        function(
            "reset_peak()",
            "Starts `peak_bytes` again from `bytes`.",
            |call| {
                call.engine().reset_peak();
                Ok(())
            },
        ),
        function(
            "live_tensors()",
            "An array of `#{ shape, dtype, bytes, file, line, label }`.",
            live_tensors,
        ),
        function(
            "memory_report()",
            "The same as text, grouped by line, largest first.",
            |call| Ok(call.engine().memory_report()),
        ),
        function(
            "assert_no_leak(rounds, body, #{ warmup: 1, plot })",
            "Runs `|round| ..`, and throws if memory keeps growing after the warm-up. Gives each \
             round's `memory()`; `plot` is a path for an SVG.",
            assert_no_leak,
        ),
    ]
}

fn figures(
    Reading {
        engine, process, ..
    }: Reading,
) -> Map {
    let known = |figure: Option<usize>| figure.map_or(Dynamic::UNIT, size);
    map([
        ("tensors", size(engine.tensors)),
        ("bytes", size(engine.bytes)),
        ("peak_bytes", size(engine.peak_bytes)),
        ("limit_bytes", known(engine.limit_bytes)),
        ("heap_bytes", known(process.heap_bytes)),
        ("rss_bytes", known(process.rss_bytes)),
        ("peak_rss_bytes", known(process.peak_rss_bytes)),
    ])
}

fn live_tensors(call: &Call) -> Result<Array> {
    let text = |text: Option<std::rc::Rc<str>>| text.map_or(Dynamic::UNIT, |text| (*text).into());
    Ok(array(call.engine().live_tensors().into_iter().map(
        |tensor| {
            map([
                ("shape", shape(tensor.shape).into()),
                ("dtype", tensor.dtype.name().into()),
                ("bytes", size(tensor.bytes)),
                ("file", text(call.engine().file_name(tensor.origin.file))),
                ("line", size(tensor.origin.line as usize)),
                ("label", text(tensor.label)),
            ])
        },
    )))
}

fn assert_no_leak(call: &Call) -> Result<Array> {
    let check = LeakCheck {
        rounds: call.get("rounds")?,
        warmup: call.get("warmup")?,
        plot: call
            .get::<Option<_>>("plot")?
            .filter(|_| call.site.run.is_first_rank()),
    };
    let body = call.get("body")?;
    let readings = check.run(call.site.run, |round| {
        call.site.invoke(&body, "|round|", [size(round)]).map(drop)
    })?;
    Ok(array(readings.into_iter().map(figures)))
}
