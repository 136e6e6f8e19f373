//! The data that `fit`, `evaluate` and `predict` take: tensors, datasets and generators.

mod array_files;
mod image_folders;
mod named;
mod prefetch;

use std::fmt;

use nnscript_core::Tensor;
use nnscript_core::nn::Model;
use nnscript_core::train::{Batch, Data, Windows};
use rhai::{Dynamic, FnPtr};

use self::image_folders::ImageDataset;
use self::named::named_inputs;
pub(crate) use self::named::{inputs_of_call, inputs_value};
use crate::bindings::calls::call::{Call, Site};
use crate::bindings::calls::convert::{Tensors, size};
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::calls::types::describe;
use crate::bindings::models::compile::by_output;
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::stored_site::StoredSite;

/// What `dataset` and `generator` give.
#[derive(Clone)]
pub(crate) enum Batches {
    Rows(Data),
    Images(ImageDataset),
    /// It is bound to the script anew by each call that uses it.
    Generator {
        closure: FnPtr,
        steps: Option<usize>,
    },
}

impl fmt::Display for Batches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows(data) => write!(f, "{data:?}"),
            Self::Images(images) => write!(f, "dataset of {} images", images.paths.len()),
            Self::Generator { .. } => f.write_str("a generator"),
        }
    }
}

pub(crate) fn functions() -> Vec<Function> {
    let general = [
        function(
            "dataset(x, y = (), sample_weight = (), #{ batch_size: 32, shuffle: false })",
            "Rows of tensors in batches. Nothing is copied. Any of them may be the path of a \
             `.npy` file, which is then read a batch at a time.",
            |call| match array_files::of_call(call)? {
                Some(files) => batched(call, files),
                None => batched(call, Data::rows(batch_of_call(call, None)?)?),
            },
        ),
        function(
            "timeseries_dataset_from_array(data, targets, sequence_length, sequence_stride = 1, \
             sampling_rate = 1, #{ batch_size: 128, shuffle: false, start_index: 0, end_index })",
            "Windows of a series, each with the row of `targets` at which it starts. They are \
             gathered a batch at a time.",
            |call| {
                let mut windows = Windows::of(call.get("sequence_length")?);
                windows.sequence_stride = call.get("sequence_stride")?;
                windows.sampling_rate = call.get("sampling_rate")?;
                windows.start_index = call.get("start_index")?;
                windows.end_index = call.get("end_index")?;
                batched(
                    call,
                    Data::windows(
                        &call.get("data")?,
                        call.get::<Option<Tensor>>("targets")?.as_ref(),
                        windows,
                    )?,
                )
            },
        ),
        function(
            "generator(batch, #{ steps })",
            "Batches from `|step| [x, y]` or `|step| [x, y, sample_weight]`, of which `steps` \
             make an epoch.",
            |call| {
                Ok(Batches::Generator {
                    closure: call.get("batch")?,
                    steps: call.get("steps")?,
                })
            },
        ),
    ];
    general
        .into_iter()
        .chain(image_folders::functions())
        .collect()
}

fn batched(call: &Call, data: Data) -> Result<Batches> {
    Ok(Batches::Rows(
        data.batched(call.get("batch_size")?, call.get("shuffle")?)?,
    ))
}

/// The call's `x`, `y` and `sample_weight`.
pub(crate) fn labelled(call: &Call, model: Option<&Model>) -> Result<Data> {
    let Some(data) = batches(call.site, model, &call.get("x")?)? else {
        return Ok(Data::rows(batch_of_call(call, model)?)?);
    };
    for name in ["y", "sample_weight"] {
        if !call.get::<Dynamic>(name)?.is_unit() {
            return Err(call.misuse(format!(
                "a dataset or a generator brings its own {name}, so {name} must be left out"
            )));
        }
    }
    Ok(data)
}

/// The call's `x` alone.
pub(crate) fn unlabelled(call: &Call, model: &Model) -> Result<Data> {
    match batches(call.site, Some(model), &call.get("x")?)? {
        Some(data) => Ok(data),
        None => Ok(Data::rows(inputs_of_call(call, Some(model))?)?),
    }
}

pub(crate) fn for_validation(call: &Call, model: Option<&Model>) -> Result<Option<Data>> {
    let Some(given) = call.get::<Option<Dynamic>>("validation_data")? else {
        return Ok(None);
    };
    if let Some(data) = batches(call.site, model, &given)? {
        return Ok(Some(data));
    }
    let batch = listed_batch(
        call.site,
        model,
        &given,
        "validation_data must be a dataset, a generator or",
    )?;
    Ok(Some(
        Data::rows(batch).map_err(|error| error.within("validation_data"))?,
    ))
}

/// The engine's form of `value`, if that is a dataset or a generator.
fn batches(site: Site, model: Option<&Model>, value: &Dynamic) -> Result<Option<Data>> {
    match value.read_lock::<Batches>().map(|batches| batches.clone()) {
        None => Ok(None),
        Some(Batches::Rows(data)) => Ok(Some(data)),
        Some(Batches::Images(images)) => images.data(site.engine()).map(Some),
        Some(Batches::Generator { closure, steps }) => {
            let site = StoredSite::new(site);
            let model = model.cloned();
            let batch = move |step: usize, site: Site| {
                listed_batch(
                    site,
                    model.as_ref(),
                    &site.invoke(&closure, "|step|", [size(step)])?,
                    "a generator must give",
                )
            };
            Ok(Some(Data::generator(steps, move |step| {
                site.enter(|site| batch(step, site))
            })?))
        }
    }
}

pub(crate) fn batch_of_call(call: &Call, model: Option<&Model>) -> Result<Batch> {
    batch(
        call.site,
        model,
        inputs_of_call(call, model)?,
        &[call.get("y")?, call.get("sample_weight")?],
    )
}

/// Reads `[x]`, `[x, y]` or `[x, y, sample_weight]`, or fails with a message that starts with
/// `demand`.
fn listed_batch(site: Site, model: Option<&Model>, value: &Dynamic, demand: &str) -> Result<Batch> {
    match value.as_array_ref().as_deref().map(Vec::as_slice) {
        Ok([x, rest @ ..]) if rest.len() <= 2 => {
            let inputs = match named_inputs(site, model, x)? {
                Some(named) => named,
                None => Batch::new(&site.convert::<Tensors>(x, "x")?.0, &[]),
            };
            batch(site, model, inputs, rest)
        }
        _ => Err(Fault::argument(format!(
            "{demand} [x, y], not {}",
            describe(value)
        ))),
    }
}

/// `rest` is the targets and then the sample weights, as far as there are any.
fn batch(site: Site, model: Option<&Model>, mut batch: Batch, rest: &[Dynamic]) -> Result<Batch> {
    let tensors = |index: usize, name: &str| match (
        rest.get(index).filter(|given| !given.is_unit()),
        model,
    ) {
        (None, _) => Ok(Vec::new()),
        (Some(given), Some(model)) if given.is_map() => {
            let in_order = by_output(model, name, given)?;
            in_order
                .iter()
                .filter(|one| !one.is_unit())
                .map(|one| site.convert(one, name))
                .collect()
        }
        (Some(given), _) => Ok::<_, Fault>(site.convert::<Tensors>(given, name)?.0),
    };
    batch.targets = tensors(0, "y")?;
    batch.weights = tensors(1, "sample_weight")?;
    Ok(batch)
}
