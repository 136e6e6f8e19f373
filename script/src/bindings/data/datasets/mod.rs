//! The data that `fit`, `evaluate` and `predict` take: tensors, datasets and generators.

mod array_files;
mod folders;
mod image_folders;
mod named;
mod pipelines;
mod prefetch;
mod text_folders;

use std::fmt;
use std::rc::Rc;

use nnscript_core::nn::Model;
use nnscript_core::train::{Batch, Data, Windows};
use nnscript_core::{Engine, Origin, Tensor};
use rhai::{Dynamic, FnPtr, Position};

use self::folders::Files;
use self::named::named_inputs;
pub(crate) use self::named::{arguments_for, inputs_of_call, listed};
pub(crate) use self::pipelines::install_loop;
use crate::bindings::calls::call::{Call, Site};
use crate::bindings::calls::convert::{from_script, size};
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::calls::types::describe;
use crate::bindings::models::compile::by_output;
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::stored_site::StoredSite;

/// A dataset as a script has it: a recipe, from which each use makes the engine's [`Data`] anew. So
/// any threads and buffers end with that use.
#[derive(Clone)]
pub(crate) struct Batches {
    recipe: Rc<Recipe>,
    /// How it prints.
    description: Rc<str>,
    /// What it reads, if it comes straight from a folder.
    files: Option<Files>,
    /// Where it was made. A loop over it has no place of its own in the script.
    position: Position,
    origin: Origin,
}

type Recipe = dyn Fn(&User) -> Result<Data>;

from_script!(Batches: "a dataset");

/// What a dataset is being used by.
struct User {
    engine: Engine,
    /// The call, from which its closures are called in turn. A loop has none.
    site: Option<Rc<StoredSite>>,
    /// The model, which knows the order of inputs and targets that are given by name.
    model: Option<Model>,
}

impl User {
    fn new(site: Site, model: Option<&Model>) -> Self {
        Self {
            engine: site.engine().clone(),
            site: Some(Rc::new(StoredSite::new(site))),
            model: model.cloned(),
        }
    }
}

impl Batches {
    /// What is wrong with the recipe shows now, and not when the dataset is used.
    fn new(call: &Call, recipe: impl Fn(&User) -> Result<Data> + 'static) -> Result<Self> {
        let description = format!("{:?}", recipe(&User::new(call.site, None))?);
        Ok(Self {
            recipe: Rc::new(recipe),
            description: description.into(),
            files: None,
            position: call.site.context.call_position(),
            origin: call.engine().origin(),
        })
    }

    fn of(call: &Call, data: Data) -> Result<Self> {
        Self::new(call, move |_| Ok(data.clone()))
    }

    fn described_as(self, description: &str) -> Self {
        Self {
            description: description.into(),
            ..self
        }
    }

    pub fn data(&self, site: Site, model: Option<&Model>) -> Result<Data> {
        (self.recipe)(&User::new(site, model))
    }
}

impl fmt::Display for Batches {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}

/// A closure of the script's that a dataset calls.
struct DataClosure {
    closure: FnPtr,
    made_at: Rc<StoredSite>,
}

impl DataClosure {
    fn new(call: &Call, parameter: &str) -> Result<Self> {
        Ok(Self {
            closure: call.get(parameter)?,
            made_at: Rc::new(StoredSite::new(call.site)),
        })
    }

    /// A function for the engine, whose `body` calls the closure.
    fn bind<A>(
        &self,
        user: &User,
        body: fn(Site, Option<&Model>, &FnPtr, A) -> Result<Batch>,
    ) -> impl Fn(A) -> nnscript_core::Result<Batch> + use<A> {
        let site = Rc::clone(user.site.as_ref().unwrap_or(&self.made_at));
        let model = user.model.clone();
        let closure = self.closure.clone();
        move |argument| site.enter(|site| body(site, model.as_ref(), &closure, argument))
    }
}

pub(crate) fn functions() -> Vec<Function> {
    let general = [
        function(
            "dataset(x, y = (), sample_weight = (), #{ batch_size: 32, shuffle: false })",
            "Rows of tensors, strings or a table in batches. Nothing is copied. Any of them may be the path of a \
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
            generator,
        ),
    ];
    let from_folders = [
        image_folders::dataset_function(),
        text_folders::dataset_function(),
    ];
    general
        .into_iter()
        .chain(from_folders)
        .chain(folders::properties())
        .chain(pipelines::functions())
        .collect()
}

fn generator(call: &Call) -> Result<Batches> {
    let closure = DataClosure::new(call, "batch")?;
    let steps = call.get("steps")?;
    let recipe = move |user: &User| {
        let batch = closure.bind(user, |site, model, closure, step| {
            listed_batch(
                site,
                model,
                &site.invoke(closure, "|step|", [size(step)])?,
                "a generator must give",
            )
        });
        Ok(Data::generator(steps, batch)?)
    };
    Ok(Batches::new(call, recipe)?.described_as("a generator"))
}

fn batched(call: &Call, data: Data) -> Result<Batches> {
    Batches::of(
        call,
        data.batched(call.get("batch_size")?, call.get("shuffle")?)?,
    )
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
    let batches = value.read_lock::<Batches>().map(|batches| batches.clone());
    batches.map(|batches| batches.data(site, model)).transpose()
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
        Ok([x, rest @ ..]) if rest.len() <= 2 => batch(site, model, inputs(site, model, x)?, rest),
        _ => Err(Fault::argument(format!(
            "{demand} [x, y], not {}",
            describe(value)
        ))),
    }
}

fn inputs(site: Site, model: Option<&Model>, x: &Dynamic) -> Result<Batch> {
    match named_inputs(site, model, x, false)? {
        Some(named) => Ok(named),
        None => Ok(Batch::new(&listed(site, model, x, "x")?, &[])),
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
        (Some(given), _) => listed(site, None, given, name),
    };
    batch.targets = tensors(0, "y")?;
    batch.weights = tensors(1, "sample_weight")?;
    Ok(batch)
}
