//! Settling a feed's batch size, steps and shuffling between the data and the call that uses it.

use alloc::vec::Vec;
use core::fmt;

use super::{Counts, DEFAULT_BATCH_SIZE, Feed, Purpose, UNKNOWN_STEPS};
use crate::{
    DType, Result, Spec, Variable,
    budget::Streamable,
    nn::Model,
    train::data::{
        Batching, Data, DataSource,
        padding::{Padding, Trimming},
        positive,
        stages::Stages,
    },
};

impl Feed {
    pub fn new(model: &Model, data: &Data, batching: Batching, purpose: Purpose) -> Result<Self> {
        let requested = batching
            .batch_size
            .map(|size| positive("batch_size", size))
            .transpose()?;
        let steps = batching
            .steps
            .map(|steps| positive("the number of steps", steps))
            .transpose()?;
        let source = match &data.source {
            DataSource::Rows(rows) if rows.whole.has_strings() => {
                DataSource::Loader(rows.as_loader()?)
            }
            source => source.clone(),
        };
        let mut feed = Self {
            model: model.clone(),
            source: source.clone(),
            stages: Stages::new(&data.maps),
            has_unseen_maps: data.has_maps(),
            purpose,
            batch_size: 0,
            steps: 0,
            position: 0,
            cursor: None,
            streamable: Vec::new(),
            shuffle: false,
            seed: None,
            inputs: Vec::new(),
            counts: Counts::default(),
            input_names: Vec::new(),
            pass: None,
            fetched: None,
            trimming: None,
        };
        match &source {
            DataSource::Rows(rows) => {
                let batch_size = reconcile("batch_size", rows.batch_size, requested)?;
                feed.set_batching(rows.samples.len(), batch_size, rows.shuffle, steps)?;
                let cursor =
                    Variable::zeros(rows.whole.inputs[0].engine(), Spec::scalar(DType::I32));
                cursor.set_name("position in the data");
                feed.cursor = Some(cursor);
                feed.streamable
                    .extend(rows.whole.tensors().filter_map(Streamable::new));
                feed.set_inputs(rows.whole.clone())?;
                let whole = feed.regroup(feed.inputs.clone());
                if feed.has_plain_rows()
                    && let Some(padding) = Padding::of(model, &whole, purpose)
                {
                    feed.trimming = Some(Trimming::new(padding, &whole, rows.samples.clone())?);
                }
            }
            DataSource::Loader(loader) => {
                let batch_size = reconcile("batch_size", loader.batch_size, requested)?;
                feed.set_batching(loader.samples, batch_size, loader.shuffle, steps)?;
                if !loader.empty.has_strings() {
                    feed.set_inputs(loader.empty.clone())?;
                }
            }
            DataSource::Iterator(passes) => {
                check_makes_own_batches(requested, purpose)?;
                feed.steps = steps.or(passes.len).unwrap_or(UNKNOWN_STEPS);
                feed.shuffle = passes.shuffles && matches!(purpose, Purpose::Training { .. });
            }
            DataSource::Generator { steps: own, .. } => {
                check_makes_own_batches(requested, purpose)?;
                feed.steps = steps.or(*own).ok_or_else(|| {
                    error!(
                        Argument,
                        "the generator does not say how many batches it has";
                        "give it steps, or pass steps_per_epoch, validation_steps or steps"
                    )
                })?;
            }
        }
        Ok(feed)
    }

    /// Sets the batch size, the steps and the shuffling, for data with a known number of samples.
    fn set_batching(
        &mut self,
        samples: usize,
        batch_size: Option<usize>,
        shuffle: Option<bool>,
        steps: Option<usize>,
    ) -> Result<()> {
        let declared = self.model.batch_size();
        if let Some(declared) = declared {
            let batch_size = batch_size.unwrap_or(declared);
            ensure!(
                batch_size == declared && samples.is_multiple_of(declared),
                Shape,
                "the model's Input takes exactly {declared} samples at a time, but there are \
                 {samples} in batches of {batch_size}";
                "leave batch_size out, and give a multiple of {declared} samples"
            );
        }
        self.batch_size = batch_size
            .or(declared)
            .unwrap_or(DEFAULT_BATCH_SIZE)
            .min(samples);
        let available = samples.div_ceil(self.batch_size);
        self.steps = steps.unwrap_or(available);
        if let Purpose::Training { shuffle: requested } = self.purpose {
            self.shuffle = reconcile("shuffle", shuffle, requested)?.unwrap_or(true);
        } else {
            self.steps = self.steps.min(available);
        }
        Ok(())
    }
}

/// An option that a dataset and the call that uses it may both set. If both do, they must agree.
fn reconcile<T: PartialEq + fmt::Display>(
    name: &str,
    own: Option<T>,
    requested: Option<T>,
) -> Result<Option<T>> {
    if let Some(own) = &own
        && let Some(requested) = &requested
    {
        ensure!(
            own == requested,
            Argument,
            "{name} is {requested} here, but the dataset was made with {own}";
            "give it in one place"
        );
    }
    Ok(own.or(requested))
}

fn check_makes_own_batches(requested: Option<usize>, purpose: Purpose) -> Result<()> {
    ensure!(
        requested.is_none(),
        Argument,
        "batch_size cannot be used with a generator, which makes its own batches"
    );
    ensure!(
        !matches!(
            purpose,
            Purpose::Training {
                shuffle: Some(true)
            }
        ),
        Argument,
        "shuffle cannot be used with a generator, which chooses its own order"
    );
    Ok(())
}
