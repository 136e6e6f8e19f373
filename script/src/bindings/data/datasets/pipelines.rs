//! Looping over a dataset, and making one dataset from another.

use std::any::TypeId;
use std::rc::Rc;

use nnscript_core::nn::Model;
use nnscript_core::train::{Batch, Data};
use nnscript_core::{Error, ErrorKind, Tensor};
use nnscript_nn::binding::{batches_in_order, batching_of};
use rhai::{Dynamic, FnPtr, Module};

use super::{Batches, DataClosure, User, arguments_for, inputs, listed_batch};
use crate::bindings::calls::call::{Call, Site};
use crate::bindings::calls::convert::size;
use crate::bindings::calls::registry::{Function, function};
use crate::fault::{Fault, Result};
use crate::runner::Run;

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            "data.len()",
            "The number of batches. `for batch in data` gives each as `[x, y]`, or as `x` if it has no targets.",
            len,
        ),
        function(
            "data.map(function)",
            "With `|x, y| [x, y]` or `|x| x` applied to each batch. It is recorded into the step, \
             unless the batch has strings.",
            map,
        ),
        function("data.take(count)", "Its first `count` batches.", |call| {
            let count = call.get("count")?;
            derived(call, move |data, _| Ok(data.take(count)?))
        }),
        function(
            "data.skip(count)",
            "Without those. The two never share a sample, even if the data is shuffled.",
            |call| {
                let count = call.get("count")?;
                derived(call, move |data, _| Ok(data.skip(count)?))
            },
        ),
        function(
            "data.zip(other, third = ())",
            "Side by side, until the shortest ends: its batch is `x`, and the other's is `y`.",
            zip,
        ),
        function(
            "data.cache()",
            "Goes through it now, and keeps the result in tensors.",
            |call| Batches::of(call, data(call)?.cache(call.engine())?),
        ),
        function(
            "data.batch(batch_size)",
            "The same samples in batches of another size.",
            |call| {
                let batch_size = call.get("batch_size")?;
                derived(call, move |data, _| {
                    let (_, shuffles) = batching_of(&data);
                    Ok(data.batched(batch_size, shuffles)?)
                })
            },
        ),
        function(
            "data.shuffle()",
            "The same samples, in a new order for each pass of training or of a loop.",
            |call| {
                derived(call, |data, _| {
                    let (batch_size, _) = batching_of(&data);
                    Ok(data.batched(batch_size.unwrap_or(1), true)?)
                })
            },
        ),
    ]
}

fn data(call: &Call) -> Result<Data> {
    call.get::<Batches>("data")?.data(call.site, None)
}

fn derived(call: &Call, change: impl Fn(Data, &User) -> Result<Data> + 'static) -> Result<Batches> {
    let source: Batches = call.get("data")?;
    Batches::new(call, move |user| change((source.recipe)(user)?, user))
}

fn len(call: &Call) -> Result<Dynamic> {
    let count = data(call)?.batch_count().map(size);
    count.ok_or_else(|| {
        Fault::argument("a generator with no steps has no length")
            .help("give it steps, or take some batches")
    })
}

fn map(call: &Call) -> Result<Batches> {
    let source: Batches = call.get("data")?;
    let closure = DataClosure::new(call, "function")?;
    Batches::new(call, move |user| {
        // The model's names are for what the last map gives.
        let data = (source.recipe)(&user.without_model())?;
        Ok(data.map(closure.bind(user, mapped)))
    })
}

fn mapped(site: Site, model: Option<&Model>, closure: &FnPtr, batch: Batch) -> Result<Batch> {
    let (arguments, parameters) = arguments_for(&batch);
    let result = site.invoke(closure, parameters, arguments)?;
    let is_x = match result.as_array_ref() {
        Ok(items) => items
            .first()
            .is_some_and(|first| first.is_string() || first.is_int() || first.is_float()),
        Err(_) => true,
    };
    if is_x {
        inputs(site, model, &result)
    } else {
        listed_batch(site, model, &result, "a dataset's map must give x or")
    }
}

fn zip(call: &Call) -> Result<Batches> {
    let mut parts: Vec<Batches> = vec![call.get("data")?, call.get("other")?];
    parts.extend(call.get::<Option<Batches>>("third")?);
    Batches::new(call, move |user| {
        let parts = parts
            .iter()
            .map(|part| (part.recipe)(&user.without_model()));
        Ok(Data::zip(&parts.collect::<Result<Vec<_>>>()?)?)
    })
}

impl User {
    fn without_model(&self) -> Self {
        Self {
            engine: self.engine.clone(),
            site: self.site.clone(),
            model: None,
        }
    }
}

impl Batches {
    /// The one input of each batch, for `adapt`.
    pub fn inputs_in_order(
        &self,
        site: Site,
    ) -> Result<impl Iterator<Item = nnscript_core::Result<Tensor>>> {
        let data = self.data(site, None)?;
        if data.batch_count().is_none() {
            return Err(Fault::argument("a generator with no steps never ends")
                .help("give it steps, or take some batches"));
        }
        Ok(
            batches_in_order(&data).map(|batch| match <[_; 1]>::try_from(batch?.inputs) {
                Ok([input]) => Ok(input),
                Err(inputs) => Err(Error::new(
                    ErrorKind::Argument,
                    format!(
                        "the dataset has {} inputs, and adapt takes one",
                        inputs.len()
                    ),
                )
                .with_help("pick it out with data.map")),
            }),
        )
    }
}

/// Lets `for` go through a dataset.
pub(crate) fn install_loop(module: &mut Module, run: &Rc<Run>) {
    let run = Rc::clone(run);
    module.set_iter_result(TypeId::of::<Batches>(), move |value| {
        let dataset: Batches = value.cast();
        let run = Rc::clone(&run);
        let user = User {
            engine: run.engine.clone(),
            site: None,
            model: None,
        };
        let mut batches = match (dataset.recipe)(&user) {
            Ok(data) => data.batches(&run.engine),
            Err(fault) => {
                return Box::new(std::iter::once(Err(run.throw(fault, dataset.position))));
            }
        };
        Box::new(std::iter::from_fn(move || {
            run.engine.set_origin(dataset.origin);
            let value = batches.next()?.map(|batch| match arguments_for(&batch).0 {
                mut only_x if only_x.len() == 1 => only_x.remove(0),
                parts => parts.into(),
            });
            Some(
                run.relay
                    .receive(value.map_err(Fault::from))
                    .map_err(|fault| run.throw(fault, dataset.position)),
            )
        }))
    });
}
