//! Predicting from and into the host's own slices, with everything allocated beforehand.

use alloc::{vec, vec::Vec};
use core::iter::successors;

use super::Model;
use crate::{
    DType, Element, Plan, Result, Shape, Spec, Variable, Workspace, budget,
    collect::TryVec,
    ext::{VariableExt, read_elements, write_elements},
    nn::Context,
};

/// A model's forward pass, planned beforehand. Each prediction then allocates nothing.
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
    /// By rising batch size. The last is for the largest.
    passes: Vec<Pass>,
    workspace: Workspace,
    inputs: Vec<Input>,
    /// The pass that ran last, and the samples that it was given.
    last_run: Option<(usize, usize)>,
    /// Whether it takes only batches of the largest size.
    is_exact: bool,
    /// What passes to and from the device.
    bytes: Vec<u8>,
}

/// The forward pass for one batch size. A smaller batch is padded to it.
#[derive(Debug)]
struct Pass {
    batch_size: usize,
    plan: Plan,
    outputs: Vec<Variable>,
}

#[derive(Debug)]
struct Input {
    /// Room for the largest batch.
    variable: Variable,
    /// The samples that it has been given.
    samples: usize,
}

impl Model {
    /// Prepares a model with one input and one output for `float32` batches of exactly `shape`,
    /// whose first axis counts the samples.
    pub fn predictor(&self, shape: impl AsRef<[usize]>) -> Result<Predictor> {
        Predictor::new(self, &[Spec::new(shape, DType::F32)?], true)
    }

    /// Prepares a model for batches of any size up to that of `inputs`, which has the shape and the
    /// type of each of its inputs at their largest.
    ///
    /// ```
    /// # use nnscript_nn::prelude::*;
    /// # use nnscript_engine::Spec;
    /// let engine = Engine::cpu();
    /// let ids = engine.input([2], DType::I32)?;
    /// let scale = engine.input([1], DType::F32)?;
    /// let model = Model::joining(&[ids.clone(), scale.clone()], &[ids.mul(&scale)?, ids.argmax(1)?])?;
    /// let largest = [Spec::new([64, 2], DType::I32)?, Spec::new([64, 1], DType::F32)?];
    /// let mut predictor = model.predictor_up_to(&largest)?;
    ///
    /// predictor.set_input(0, &[1, 2, 4, 3])?;
    /// predictor.set_input(1, &[0.5f32, 2.0])?;
    /// predictor.run()?;
    /// let mut largest = [0; 2];
    /// predictor.read_output(1, &mut largest)?;
    /// assert_eq!(largest, [1, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn predictor_up_to(&self, inputs: &[Spec]) -> Result<Predictor> {
        Predictor::new(self, inputs, false)
    }
}

impl Pass {
    fn new(model: &Model, inputs: &[Input], batch_size: usize, is_exact: bool) -> Result<Self> {
        let engine = model.engine();
        let mut outputs = Vec::new();
        let plan = Plan::record(engine, &[], |_| {
            let read = |Input { variable, .. }: &Input| match variable.shape()[0] {
                largest if largest == batch_size => variable.value(),
                _ => variable.value()?.slice(0, ..batch_size as isize),
            };
            let mut results = model.run(&inputs.iter().map(read).try_vec()?, Context::default())?;
            if is_exact {
                results = vec![model.only(results)?.astype(DType::F32)?];
            }
            for result in results {
                ensure!(
                    is_exact || result.shape().first() == Some(&batch_size),
                    Shape,
                    "a predictor needs an output for each sample, but {batch_size} of them gave \
                     the shape {}",
                    result.shape()
                );
                let output = Variable::zeros(engine, result.spec());
                output.assign(&result)?;
                outputs.push(output);
            }
            Ok(vec![])
        })?;
        budget::make_variables(&plan)?;
        Ok(Self {
            batch_size,
            plan,
            outputs,
        })
    }
}

impl Predictor {
    fn new(model: &Model, specs: &[Spec], is_exact: bool) -> Result<Self> {
        let engine = model.engine();
        let largest = specs
            .first()
            .and_then(|spec| spec.shape.first().copied())
            .unwrap_or(0);
        ensure!(
            largest > 0
                && specs
                    .iter()
                    .all(|spec| spec.shape.first() == Some(&largest)),
            Shape,
            "a predictor's inputs need one number of samples on their first axis, not {specs:?}"
        );
        ensure!(
         specs.iter().all(|spec| spec.dtype != DType::String),
         Argument,
         "a predictor allocates nothing, so it cannot take strings";
         "call predict, or vectorize the text first and make a predictor of the layers after that"
        );
        model.prepare(specs)?;
        let inputs = Vec::from_iter(specs.iter().map(|&spec| Input {
            variable: Variable::zeros(engine, spec),
            samples: 0,
        }));

        // With a pass for each power of two, padding at most doubles the work.
        let has_one_size = is_exact || model.batch_size().is_some();
        let smaller = successors(Some(1usize), |size| size.checked_mul(2))
            .take_while(|&size| size < largest && !has_one_size);
        let passes = smaller
            .chain([largest])
            .map(|size| Pass::new(model, &inputs, size, is_exact))
            .try_vec()?;

        let mut length = 0;
        let outputs = passes.iter().flat_map(|pass| &pass.outputs);
        for variable in inputs.iter().map(|input| &input.variable).chain(outputs) {
            variable.snapshot()?;
            length = length.max(variable.spec().bytes());
        }
        let workspace_bytes = passes.iter().map(|pass| pass.plan.workspace_bytes()).max();
        let workspace = Workspace::new(engine, workspace_bytes.unwrap_or(0))?;
        let mut bytes = Vec::new();
        ensure!(
            bytes.try_reserve_exact(length).is_ok(),
            OutOfMemory,
            "out of memory: the host has no room for a batch of {}",
            specs[0]
        );
        bytes.resize(length, 0);
        Ok(Self {
            passes,
            workspace,
            inputs,
            last_run: None,
            is_exact: has_one_size,
            bytes,
        })
    }

    fn largest(&self) -> &Pass {
        &self.passes[self.passes.len() - 1]
    }

    /// The shape of what [`predict`](Self::predict) writes, for the largest batch.
    pub fn output_shape(&self) -> Shape {
        self.largest().outputs[0].shape()
    }

    /// The shape and the type of each output, for the largest batch.
    pub fn output_specs(&self) -> impl Iterator<Item = Spec> {
        self.largest().outputs.iter().map(Variable::spec)
    }

    /// Writes the output of a model with one `float32` input and output. Both are in row-major
    /// order.
    pub fn predict(&mut self, input: &[f32], output: &mut [f32]) -> Result<()> {
        self.set_input(0, input)?;
        self.run()?;
        self.read_output(0, output)
    }

    /// Gives one input its next batch, in row-major order. It keeps that until it is set again.
    pub fn set_input<T: Element>(&mut self, index: usize, values: &[T]) -> Result<()> {
        let samples = self.samples_in(index, T::DTYPE, values.len())?;
        write_elements(values, &mut self.bytes);
        self.upload(index, samples)
    }

    fn samples_in(&self, index: usize, dtype: DType, count: usize) -> Result<usize> {
        let spec = of_type(
            "input",
            self.inputs.get(index).map(|input| &input.variable),
            index,
            dtype,
        )?
        .spec();
        let shape = spec.shape;
        let per_sample = shape.size() / shape[0];
        if self.is_exact || per_sample == 0 {
            check_count("input", shape, count)?;
            return Ok(shape[0]);
        }
        ensure!(
            count.is_multiple_of(per_sample) && (1..=shape[0]).contains(&(count / per_sample)),
            Shape,
            "input {index} takes from 1 to {} samples of {per_sample} values each, not {count} \
             values",
            shape[0]
        );
        Ok(count / per_sample)
    }

    /// Sends the samples in `bytes` to an input.
    fn upload(&mut self, index: usize, samples: usize) -> Result<()> {
        let padded = self.passes[self.pass_for(samples)].batch_size;
        let input = &mut self.inputs[index];
        let spec = input.variable.spec();
        let row = spec.bytes() / spec.shape[0];
        if spec.dtype == DType::F32 {
            let mut values = self.bytes[..samples * row]
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| f32::from_le_bytes(bytes))
                .enumerate();
            if let Some((at, value)) = values.find(|(_, value)| !value.is_finite()) {
                bail!(
                    Argument,
                    "the input has {value} at position {at}, counting from 0";
                    "fill in missing values first"
                );
            }
        }
        // The padding repeats the first sample, since zeros might not be valid ids.
        for sample in samples..padded {
            self.bytes.copy_within(..row, sample * row);
        }
        input.variable.write_bytes(&self.bytes[..padded * row])?;
        input.samples = samples;
        Ok(())
    }

    fn pass_for(&self, samples: usize) -> usize {
        self.passes
            .partition_point(|pass| pass.batch_size < samples)
    }

    /// Runs the model on its inputs, and gives their number of samples.
    pub fn run(&mut self) -> Result<usize> {
        self.last_run = None;
        let samples = self.inputs[0].samples;
        if let Some(index) = self
            .inputs
            .iter()
            .position(|input| input.samples == 0 || input.samples != samples)
        {
            bail!(
                Shape,
                "input {index} has {} samples, and input 0 has {samples}",
                self.inputs[index].samples;
                "call set_input for each"
            );
        }
        let pass = self.pass_for(samples);
        self.passes[pass].plan.run(&mut self.workspace, &[])?;
        self.last_run = Some((pass, samples));
        Ok(samples)
    }

    /// Writes one output of the last run, in row-major order.
    pub fn read_output<T: Element>(&mut self, index: usize, values: &mut [T]) -> Result<()> {
        read_elements(self.download(index, T::DTYPE, values.len())?, values);
        Ok(())
    }

    fn download(&mut self, index: usize, dtype: DType, count: usize) -> Result<&[u8]> {
        let Some((pass, samples)) = self.last_run else {
            bail!(Argument, "the predictor has no outputs until it has run")
        };
        let output = of_type("output", self.passes[pass].outputs.get(index), index, dtype)?;
        let shape = if self.is_exact {
            output.shape()
        } else {
            output.shape().with(0, samples)?
        };
        check_count("output", shape, count)?;
        let bytes = &mut self.bytes[..count * dtype.size()];
        output.read_bytes(bytes)?;
        Ok(bytes)
    }
}

fn of_type<'a>(
    what: &str,
    variable: Option<&'a Variable>,
    index: usize,
    dtype: DType,
) -> Result<&'a Variable> {
    let Some(variable) = variable else {
        bail!(Argument, "the model has no {what} {index}")
    };
    ensure!(
        variable.spec().dtype == dtype,
        Argument,
        "{what} {index} is {}, not {dtype}",
        variable.spec().dtype
    );
    Ok(variable)
}

fn check_count(what: &str, shape: Shape, count: usize) -> Result<()> {
    ensure!(
        count == shape.size(),
        Shape,
        "the {what} has shape {shape}, which takes {} values, not {count}",
        shape.size()
    );
    Ok(())
}
