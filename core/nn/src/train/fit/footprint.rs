//! Predicting a fit's peak memory without running it.

use alloc::{format, string::String, vec::Vec};

use super::{Fit, prepared::PreparedFit};
use crate::{
    DType, OPEN, Result, Spec,
    collect::TryVec,
    ext::{Bytes, EngineExt},
    nn::Model,
    train::{
        data::{Batch, DEFAULT_BATCH_SIZE, Data},
        runner::{Footprint, MemoryBudget, Trainer},
    },
};

pub(crate) fn plan(trainer: &dyn Trainer, data: &Data, options: &Fit) -> Result<Footprint> {
    let model = trainer.model();
    let footprint = || {
        let mut prepared = PreparedFit::new(trainer, data, options)?;
        let mut budget = MemoryBudget {
            model,
            runners: prepared.runners(),
            reserved: options.reserved_bytes(&model.for_callbacks()),
            arena: 0,
        };
        // A generator may draw random numbers, and planning must not change the fit that follows.
        let seed = model.engine().seed();
        let sampled = budget
            .runners
            .iter_mut()
            .try_for_each(|runner| runner.plan_first_batch());
        model.engine().set_seed(seed);
        sampled?;
        budget.recompute_if_needed()?;
        Ok(budget.footprint())
    };
    let seed = model.engine().seed();
    let footprint = footprint();
    if model.is_step() {
        // Its first batch was fetched while it was prepared.
        model.engine().set_seed(seed);
    }
    footprint
}

impl Model {
    /// What [`fit_data`](Self::fit_data) would hold at its peak with these arguments, to the byte.
    ///
    /// It allocates no tensor, so the model may be far larger than the machine. A generator is
    /// asked for its first batch, and the others are taken to be like it.
    ///
    /// ```
    /// # use nnscript_nn::prelude::*;
    /// let engine = Engine::cpu();
    /// let x = engine.ones([100, 4], DType::F32)?;
    /// let model = Model::sequential(&engine, [4]).add(Dense::new(4)).build()?;
    /// model.compile(Adam::new(), Loss::MeanSquaredError, [])?;
    ///
    /// let planned = model.plan(&Data::new(&x, &x)?, Fit::epochs(2))?;
    /// model.fit(&x, &x, Fit::epochs(2))?;
    /// assert_eq!(engine.memory().peak_bytes, x.spec().bytes() + planned.total);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn plan(&self, data: &Data, options: Fit) -> Result<Footprint> {
        plan(self, data, &options)
    }

    /// Its layers with their output shapes and parameter counts, the totals, and once it is
    /// compiled its [`plan_step`](Self::plan_step), if that can be known. This allocates no tensor.
    pub fn summary(&self) -> Result<String> {
        let mut text = self.layer_table()?;
        let batch_size = self.batch_size().unwrap_or(DEFAULT_BATCH_SIZE);
        if let Ok(step) = self.plan_step(batch_size) {
            text += &format!(
                "\nTraining in batches of {batch_size}: {} (weights {}, optimizer state \
                 {}, workspace {})",
                Bytes(step.total),
                Bytes(step.weights),
                Bytes(step.optimizer),
                Bytes(step.workspace)
            );
        }
        Ok(text)
    }

    /// [`plan`](Self::plan) for one step on this many samples, with no data. It leaves out what
    /// depends on the rows and the callbacks.
    pub fn plan_step(&self, batch_size: usize) -> Result<Footprint> {
        let compiled = self.require_compiled()?;
        let help = "give plan the arguments of fit instead";
        ensure!(
            (1..=i32::MAX as usize).contains(&batch_size),
            Argument,
            "batch_size must be from 1 to {}, not {batch_size}",
            i32::MAX
        );
        let placeholder = |Spec { shape, dtype }: Spec| {
            ensure!(
                shape.rank() > 0 && !shape[1..].contains(&OPEN),
                Argument,
                "memory depends on the sizes that {shape} leaves open";
                "{help}"
            );
            self.engine().placeholder(Spec {
                shape: shape.with(0, batch_size)?,
                dtype,
            })
        };
        let inputs = self
            .inputs()
            .iter()
            .map(|input| placeholder(input.spec()))
            .try_vec()?;
        ensure!(
            !inputs.is_empty(),
            Argument,
            "the model does not know the shape of its input yet";
            "{help}"
        );
        ensure!(
            !compiled.has_unrecorded_loss(),
            Argument,
            "the custom loss has yet to see its targets";
            "{help}"
        );
        let mut targets = Vec::new();
        for (objective, output) in compiled.objectives.iter().zip(self.outputs()) {
            let Some(loss) = &objective.loss else {
                continue;
            };
            let shape = output.shape();
            let spec = if loss.is_sparse() && shape.rank() > 1 {
                // Class ids lack the output's last axis.
                Spec {
                    shape: shape.splice(shape.rank() - 1..shape.rank(), &[])?,
                    dtype: DType::I32,
                }
            } else {
                output.spec()
            };
            targets.push(placeholder(spec)?);
        }
        let data = Data::unchecked(Batch::new(&inputs, &targets), batch_size);
        self.plan(&data, Fit::epochs(1).batch_size(batch_size).shuffle(false))
    }
}
