//! Predicting from and into the host's own slices, with everything allocated beforehand.

use alloc::{vec, vec::Vec};

use super::Model;
use crate::{DType, Plan, Result, Shape, Spec, Variable, Workspace, ext::VariableExt, nn::Context};

/// A model's forward pass, planned once for one shape of batch. Each prediction then allocates
/// nothing.
///
/// It holds the model's weights, and follows them if they are trained or set.
///
/// ```
/// # use nnscript_nn::prelude::*;
/// let model = Model::sequential(&Engine::cpu(), [3])
///     .add(Dense::new(2).activation(Softmax))
///     .build()?;
/// let mut predictor = model.predictor([1, 3])?;
///
/// let mut chances = [0.0; 2];
/// predictor.predict(&[0.5, -1.0, 2.0], &mut chances)?;
/// assert!((chances[0] + chances[1] - 1.0).abs() < 1e-6);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Predictor {
    plan: Plan,
    workspace: Workspace,
    input: Variable,
    output: Variable,
    /// What passes to and from the device.
    bytes: Vec<u8>,
}

impl Model {
    /// Prepares a model with one input and one output for batches of exactly `shape`, whose first
    /// axis counts the samples.
    pub fn predictor(&self, shape: impl AsRef<[usize]>) -> Result<Predictor> {
        let engine = self.engine();
        let spec = Spec::new(shape, DType::F32)?;
        self.prepare(&[spec])?;
        let input = Variable::zeros(engine, spec);
        let mut output = None;
        let plan = Plan::record(engine, &[], |_| {
            let result = self
                .only(self.run(&[input.value()?], Context::default())?)?
                .astype(DType::F32)?;
            output
                .insert(Variable::zeros(engine, result.spec()))
                .assign(&result)
                .map(|()| vec![])
        })?;
        let output = output.expect("recording called the function");
        for variable in self.weights().iter().chain([&input, &output]) {
            variable.snapshot()?;
        }

        let workspace = Workspace::new(engine, plan.workspace_bytes())?;
        let length = spec.bytes().max(output.spec().bytes());
        let mut bytes = Vec::new();
        ensure!(
            bytes.try_reserve_exact(length).is_ok(),
            OutOfMemory,
            "out of memory: the host has no room for a batch of {spec}"
        );
        bytes.resize(length, 0);
        Ok(Predictor {
            plan,
            workspace,
            input,
            output,
            bytes,
        })
    }
}

impl Predictor {
    /// The shape of what [`predict`](Self::predict) writes.
    pub fn output_shape(&self) -> Shape {
        self.output.shape()
    }

    /// Writes the model's output for `input`. Both are in row-major order.
    pub fn predict(&mut self, input: &[f32], output: &mut [f32]) -> Result<()> {
        for (name, count, shape) in [
            ("input", input.len(), self.input.shape()),
            ("output", output.len(), self.output.shape()),
        ] {
            ensure!(
                count == shape.size(),
                Shape,
                "the {name} has shape {shape}, which takes {} values, not {count}",
                shape.size()
            );
        }
        if let Some(at) = input.iter().position(|value| !value.is_finite()) {
            bail!(
                Argument,
                "the input has {} at position {at}, counting from 0",
                input[at];
                "fill in missing values first"
            );
        }
        let bytes = &mut self.bytes[..size_of_val(input)];
        bytes
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(input)
            .for_each(|(bytes, value)| *bytes = value.to_le_bytes());
        self.input.write_bytes(bytes)?;

        self.plan.run(&mut self.workspace, &[])?;

        let bytes = &mut self.bytes[..size_of_val(output)];
        self.output.read_bytes(bytes)?;
        output
            .iter_mut()
            .zip(bytes.as_chunks().0)
            .for_each(|(value, bytes)| *value = f32::from_le_bytes(*bytes));
        Ok(())
    }
}
