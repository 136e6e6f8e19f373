//! Training curves as an image.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nnscript_io::names;
use rhai::Map;

use crate::bindings::calls::call::Call;
use crate::bindings::calls::registry::{Function, function};
use crate::chart::{self, Chart, Line, Unit};
use crate::fault::{Fault, Result};

pub(crate) fn plot() -> Function {
    function(
        "plot(history, path)",
        "Draws what `fit` gave, or any map of arrays of numbers, as SVG: a chart for each name, \
         shared with its `val_` twin.",
        |call| chart::write(&call.get::<PathBuf>("path")?, &charts(call)?),
    )
}

fn charts(call: &Call) -> Result<Vec<Chart>> {
    let mut charts: Vec<Chart> = Vec::new();
    let mut index_by_title = BTreeMap::new();
    let mut history: Vec<_> = call.get::<Map>("history")?.into_iter().collect();
    // The loss comes first and the learning rate last, and training is blue in every chart.
    history.sort_by_key(|(name, _)| {
        (
            name.starts_with("val_"),
            name != "loss",
            name == "learning_rate",
        )
    });
    for (name, values) in history {
        let values: Vec<f64> = call.site.convert(
            &values,
            format_args!("the history's {}", names::quoted(&name)),
        )?;
        let points = (1..)
            .zip(values)
            .map(|(epoch, value)| [f64::from(epoch), value])
            .collect();
        let title = name.strip_prefix("val_").unwrap_or(&name);
        let index = *index_by_title.entry(title.to_owned()).or_insert_with(|| {
            let units = [Unit::Count, Unit::Number];
            charts.push(Chart {
                title: title.into(),
                x_label: "epoch",
                units,
                lines: Vec::new(),
            });
            charts.len() - 1
        });
        charts[index].lines.push(Line {
            name: name.to_string(),
            points,
        });
    }
    if charts.is_empty() {
        return Err(
            Fault::argument("the history is empty, so there is nothing to plot")
                .help("fit for at least one epoch"),
        );
    }
    Ok(charts)
}
