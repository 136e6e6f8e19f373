//! The applications of a layer: as steps of a model's program, and made directly.

use alloc::vec::Vec;
use core::cell::RefCell;

use super::{
    Layer,
    builder::Role,
    definition::{Context, Switches},
    notes::Notes,
};
use crate::{
    Engine, Result, Tensor,
    collect::TryVec,
    ext::{EngineExt, TensorExt},
    program::{Callee, Step, WeakStep},
};

/// One application of a layer, as a step of a model's program.
pub(in crate::nn) struct LayerCall {
    pub layer: Layer,
    pub switches: Switches,
}

impl LayerCall {
    /// The application that `step` is, if it is one.
    pub fn of(step: &Step) -> Option<&Self> {
        let Step::Call(callee) = step else {
            return None;
        };
        Self::of_callee(&**callee)
    }

    pub fn of_callee(callee: &dyn Callee) -> Option<&Self> {
        (callee as &dyn core::any::Any).downcast_ref()
    }
}

impl Callee for LayerCall {
    fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let Self { layer, switches } = self;
        let Some(engine) = inputs
            .first()
            .map(Tensor::engine)
            .filter(|it| !it.is_inferring_types())
        else {
            return layer.forward(inputs, *switches, Context::default());
        };
        let notes = Notes::of(engine);
        if let Some(notes) = &notes {
            notes.applied.borrow_mut().push(layer.clone());
        }
        layer.0.last_losses.take();
        let losses = RefCell::default();
        // A model that has weights is no mere pipeline, and `apply` must give what `predict` does.
        let is_pipeline = || {
            layer.flatten().iter().all(|it| {
                it.own_weights()
                    .iter()
                    .all(|it| matches!(it.role, Role::Hidden))
            })
        };
        let context = Context {
            augments: !notes.is_some_and(|notes| notes.is_validating) && is_pipeline(),
            losses: Some(&losses),
            ..Context::default()
        };
        let outputs = layer.forward(inputs, *switches, context)?;
        layer
            .0
            .last_losses
            .replace(losses.into_inner().iter().map(Tensor::sum).try_vec()?);
        Ok(outputs)
    }

    fn learns(&self) -> bool {
        !self.layer.trainable_weights().is_empty()
    }
}

impl Layer {
    /// Remembers the step that made `output`, if that is a symbol.
    pub(in crate::nn) fn note_use(&self, output: &Tensor) {
        if let Some(step) = WeakStep::of(output) {
            let mut uses = self.0.uses.borrow_mut();
            if uses.len() == uses.capacity() {
                uses.retain(WeakStep::is_alive);
            }
            uses.push(step);
        }
    }

    /// Its inputs in the model that it was applied in, from which another model can start. Those of
    /// a model are its own.
    pub fn input_tensors(&self) -> Result<Vec<Tensor>> {
        match self.as_model().filter(|model| !model.is_function()) {
            Some(model) => Ok(model.inputs()),
            None => self
                .only_use()
                .map(|[inputs, outputs]| if inputs.is_empty() { outputs } else { inputs }),
        }
    }

    /// Its outputs there, at which another model can end.
    ///
    /// ```
    /// # use nnscript_nn::prelude::*;
    /// let model = Model::sequential(&Engine::cpu(), [4])
    ///     .add(Dense::new(8).named("hidden"))
    ///     .add(Dense::new(1))
    ///     .build()?;
    /// let features = Model::joining(&model.inputs(), &model.get_layer("hidden")?.output_tensors()?)?;
    /// assert_eq!(features.outputs()[0].shape(), [OPEN, 8]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn output_tensors(&self) -> Result<Vec<Tensor>> {
        match self.as_model().filter(|model| !model.is_function()) {
            Some(model) => Ok(model.outputs()),
            None => self.only_use().map(|[_, outputs]| outputs),
        }
    }

    fn only_use(&self) -> Result<[Vec<Tensor>; 2]> {
        let uses = self.0.uses.borrow();
        let mut ends = Vec::from_iter(uses.iter().filter_map(WeakStep::ends));
        ensure!(
            !ends.is_empty(),
            Argument,
            "{self:?} has no input or output, since it is in no model that knows its input";
            "start the model with Input(shape), and keep it in a variable"
        );
        ensure!(
            ends.len() == 1,
            Argument,
            "{self:?} has been applied {} times, so it has no one input or output",
            ends.len();
            "keep the tensor that apply gave"
        );
        Ok(ends.swap_remove(0))
    }

    /// What a loop of your own should add to its loss: the `add_loss` terms of its last call, and
    /// the [penalties](Self::penalties).
    pub fn losses(&self) -> Result<Vec<Tensor>> {
        let mut losses = self.0.last_losses.borrow().clone();
        // Those of a call that was recorded into a plan have no values outside it.
        losses.retain(|term| term.engine().is_recording() || term.check_has_values().is_ok());
        losses.append(&mut self.penalties()?);
        Ok(losses)
    }

    /// Notes that it has just been made.
    pub(crate) fn note_made(&self, engine: &Engine) {
        self.0.made.set(Some(engine.new_id()));
    }
}
