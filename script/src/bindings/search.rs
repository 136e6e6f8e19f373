//! `search`, its ranges and its callback, and what can be made from its journal.

use std::path::PathBuf;

use nnscript_core::Tensor;
use nnscript_core::config::Value;
use nnscript_io::formats::{json, unreadable};
use nnscript_io::names;
use nnscript_io::table::Table;
use nnscript_nn::binding::Best;
use rhai::{Array, Dynamic, FnPtr, INT, Map};
use serde_json::{Value as Json, json};

use super::callbacks::Callback;
use super::calls::call::Call;
use super::calls::classes;
use super::calls::convert::{from_script, is_tensor, map, size};
use super::calls::registry::{Function, function};
use super::data::tables;
use super::models::training;
use crate::chart;
use crate::fault::{Fault, Result};
use crate::search::{
    self, Choices, Contents, Design, MedianStopping, Range, Sampler, Search, Space, Trial, report,
};

const DEFAULT_TRIALS: u64 = 50;
const MOST_TRIALS: u64 = 100_000;
const DEFAULT_PATIENCE: usize = 5;

from_script!(
    Range: "choice([..]), uniform(low, high), log_uniform(low, high) or int_range(low, high)"
);

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            "search(space, objective, #{ trials, journal, sampler: \"tpe\", seed, give_up_after, \
             verbose: 1 })",
            "Calls `|hp| score` for each trial, and gives them with the lowest score first, each \
             `#{ params, score, error, number, seed, pruned, epochs, seconds }`. `sampler` may be \
             `\"random\"` or `\"grid\"`. There are 50 trials by default, or the whole grid. It \
             stops if the first five, or `give_up_after`, all fail alike. With a `journal`, a \
             search that was killed goes on.",
            run,
        ),
        function(
            "choice(values)",
            "One of these numbers, strings, or arrays or maps of them.",
            |call| {
                let values = call.get::<Vec<Dynamic>>("values")?;
                let values = values
                    .iter()
                    .map(|value| to_json(call, value))
                    .collect::<Result<_>>()?;
                checked(call, Range::Choice(Choices::new(values)))
            },
        ),
        function(
            "uniform(low, high)",
            "Any number between the two.",
            |call| checked(call, Range::Uniform([call.get("low")?, call.get("high")?])),
        ),
        function(
            "log_uniform(low, high)",
            "The same, with each power of ten equally likely.",
            |call| {
                checked(
                    call,
                    Range::LogUniform([call.get("low")?, call.get("high")?]),
                )
            },
        ),
        function(
            "int_range(low, high)",
            "A whole number, with both ends included.",
            |call| checked(call, Range::Int([call.get("low")?, call.get("high")?])),
        ),
        function(
            "MedianStopping(monitor = \"val_loss\", #{ mode: \"auto\", start_from_epoch: 0 })",
            "A callback that ends a trial's fit once it is behind the median of the complete \
             trials. Outside a search it stops nothing.",
            |call| {
                let mode = classes::setting(call, "mode", &call.get("mode")?)?;
                let best = Best::new(&call.get::<String>("monitor")?, mode, 0.0);
                Ok(Callback::Pruning(MedianStopping {
                    best,
                    start_from_epoch: call.get("start_from_epoch")?,
                }))
            },
        ),
        function(
            "trial_number()",
            "The running trial's number, for naming its files; `()` outside a search.",
            |call| {
                Ok(call
                    .site
                    .run
                    .trial
                    .borrow()
                    .as_ref()
                    .map_or(Dynamic::UNIT, |trial| whole(trial.number)))
            },
        ),
        function(
            "read_journal(journal)",
            "A table of a search's trials so far, best first.",
            table,
        ),
        function(
            "plot_journal(journal, path)",
            "Draws the scores by trial and by each parameter, as SVG.",
            |call| {
                let (space, trials) = read(call)?;
                chart::write(
                    &call.get::<PathBuf>("path")?,
                    &report::charts(&space, trials.iter()),
                )
            },
        ),
    ]
}

fn checked(call: &Call, range: Range) -> Result<Range> {
    range
        .checked()
        .map_err(|why| call.misuse(format!("in {}, {why}", call.name())))
}

fn run(call: &Call) -> Result<Array> {
    let design = design(call)?;
    let objective: FnPtr = call.get("objective")?;
    let budget = budget(call, &design)?;
    let give_up_after = call
        .get::<Option<usize>>("give_up_after")?
        .unwrap_or(DEFAULT_PATIENCE.min(budget as usize));
    if give_up_after == 0 {
        return Err(call.misuse("give_up_after must be at least 1"));
    }
    let space = design.space.clone();
    let search = Search {
        run: call.site.run,
        budget,
        design,
        give_up_after,
        journal: call.get("journal")?,
        is_verbose: training::verbosity(call)? > 0,
        objective: &|values| {
            let score = call
                .site
                .invoke(&objective, "|hp|", [params(&space, values)])?;
            if is_tensor(&score) {
                Ok(call
                    .site
                    .convert::<Tensor>(&score, "a trial's score")?
                    .item()?)
            } else {
                call.site.convert(&score, "a trial's score")
            }
        },
    };
    Ok(search
        .run()?
        .into_iter()
        .map(|trial| result(&space, &trial))
        .collect())
}

fn design(call: &Call) -> Result<Design> {
    let range = |(name, range): (_, Dynamic)| {
        let name = String::from(name);
        call.site
            .convert(&range, format_args!("the space's {name}"))
            .map(|range| (name, range))
    };
    let space: Space = call
        .get::<Map>("space")?
        .into_iter()
        .map(range)
        .collect::<Result<_>>()?;
    if space.is_empty() {
        return Err(
            Fault::argument("the space is empty").help("write it as #{ units: choice([16, 32]) }")
        );
    }
    let name: String = call.get("sampler")?;
    let sampler = Sampler::ALL
        .into_iter()
        .find(|known| names::same_name(known.name(), &name))
        .ok_or_else(|| {
            Fault::argument(format!("there is no sampler {}", names::quoted(&name)))
                .help(names::suggest(&name, Sampler::ALL.map(Sampler::name)))
        })?;
    let seed = match call.get::<Option<INT>>("seed")? {
        None => call.engine().next_seed() as u32,
        Some(seed) => seed
            .try_into()
            .map_err(|_| call.misuse(format!("seed must be from 0 to {}, not {seed}", u32::MAX)))?,
    };
    Ok(Design {
        space,
        sampler,
        seed,
    })
}

fn budget(call: &Call, design: &Design) -> Result<u32> {
    let grid = (design.sampler == Sampler::Grid)
        .then(|| design.grid_size())
        .transpose()
        .map_err(|why| {
            Fault::argument(format!("the space is not a grid: {why}"))
                .help("list a few values with choice([..])")
        })?;
    let asked = call
        .get::<Option<usize>>("trials")?
        .map(|trials| trials as u64);
    match asked
        .into_iter()
        .chain(grid)
        .min()
        .unwrap_or(DEFAULT_TRIALS)
    {
        trials @ 1..=MOST_TRIALS => Ok(trials as u32),
        trials => Err(call.misuse(format!(
            "a search has from 1 to {MOST_TRIALS} trials, not {trials}"
        ))),
    }
}

fn whole(number: u32) -> Dynamic {
    Dynamic::from_int(number.into())
}

fn params(space: &Space, values: &[Json]) -> Dynamic {
    map(space
        .iter()
        .zip(values)
        .map(|((name, _), value)| (name, from_json(value))))
    .into()
}

fn result(space: &Space, trial: &Trial) -> Dynamic {
    let error = trial
        .outcome
        .as_ref()
        .err()
        .map_or(Dynamic::UNIT, |failure| {
            let (file, line) = failure.place.clone().unzip();
            from_json(&json!({
                "kind": failure.kind,
                "message": failure.message,
                "file": file,
                "line": line,
            }))
        });
    Dynamic::from_map(map([
        ("params", params(space, &trial.params)),
        ("score", trial.score().map_or(Dynamic::UNIT, Dynamic::from)),
        ("error", error),
        ("number", whole(trial.number)),
        ("seed", whole(trial.seed)),
        ("pruned", trial.is_pruned.into()),
        ("epochs", trial.epochs().map_or(Dynamic::UNIT, size)),
        ("seconds", trial.seconds.into()),
    ]))
}

/// A journal's space, and its trials in order.
fn read(call: &Call) -> Result<(Space, Vec<Trial>)> {
    let path: PathBuf = call.get("journal")?;
    let Contents { design, trials, .. } = Contents::read(&path)?;
    let design =
        design.ok_or_else(|| unreadable(&path, "its search has not begun, or was given up"))?;
    Ok((design.space, trials.into_values().collect()))
}

fn table(call: &Call) -> Result<Table> {
    type Cell<'a> = &'a dyn Fn(&Trial) -> Dynamic;
    let (space, trials) = read(call)?;
    let trials = search::ranked(&trials);
    let blank = Table::blank(trials.len());
    let mut columns = Vec::new();
    let mut add = |name: &str, cell: Cell| -> Result<()> {
        let cells =
            tables::make_column(call.site, name.into(), &trials.iter().map(cell).collect())?;
        columns.push(blank.new_column(name, cells)?);
        Ok(())
    };
    let own: [(&str, Cell); 7] = [
        ("trial", &|trial| whole(trial.number)),
        ("score", &|trial| {
            trial.score().map_or(Dynamic::UNIT, Dynamic::from)
        }),
        ("state", &|trial| trial.state().into()),
        ("epochs", &|trial| {
            trial.epochs().map_or(Dynamic::UNIT, size)
        }),
        ("seconds", &|trial| trial.seconds.into()),
        // A column of numbers is read as `float32`, which would round it.
        ("seed", &|trial| trial.seed.to_string().into()),
        ("error", &|trial| {
            trial
                .outcome
                .as_ref()
                .err()
                .map_or("", |failure| failure.headline())
                .into()
        }),
    ];
    for (name, cell) in own[..2].iter() {
        add(name, cell)?;
    }
    for (index, (name, range)) in space.iter().enumerate() {
        let is_text = matches!(range, Range::Choice(values) if !values.iter().all(Json::is_number));
        let prefix = if own.iter().any(|(own, _)| own.eq_ignore_ascii_case(name)) {
            "params."
        } else {
            ""
        };
        add(
            &format!("{prefix}{name}"),
            &|trial| match &trial.params[index] {
                value if is_text => report::text(value).into(),
                value => from_json(value),
            },
        )?;
    }
    for (name, cell) in own[2..].iter() {
        add(name, cell)?;
    }
    Ok(Table {
        columns: columns.into_iter().collect(),
        ..blank
    })
}

fn to_json(call: &Call, value: &Dynamic) -> Result<Json> {
    json::from_value(&classes::setting::<Value>(call, "values", value)?).map_err(|what| {
        Fault::argument(format!("a choice must be plain data, not {what}"))
            .help("choose among names, and make the thing from its name in the trial")
    })
}

fn from_json(value: &Json) -> Dynamic {
    classes::plain(json::to_value(value.clone()))
}
