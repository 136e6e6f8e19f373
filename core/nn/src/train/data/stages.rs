//! What happens to a batch between its source and the model.
//!
//! ```text
//!  on the host, while it has strings  |  in the plan
//!  map .. map                         |  map .. map  ->  model
//!  map .. map  ->  text layers encode |  model, given stand-ins for the strings
//! ```

use alloc::{rc::Rc, vec, vec::Vec};
use core::cell::RefCell;

use super::{Batch, Map};
use crate::{
    DType, Engine, Result, Spec, Tensor, Variable,
    collect::TryVec,
    nn::{Context, Layer, Model, Notes, StandIn},
    op::TensorType,
    program,
};

pub(super) struct Stages {
    maps: Vec<Map>,
    /// How many of those the current batch has been through.
    done: usize,
    /// For each input of the model, the layers that read its strings. The first batch shows them.
    readers: Vec<Vec<Layer>>,
    /// The model's inputs in the current batch, if some were strings.
    encoded: Vec<Spec>,
    /// The random streams of the layers that the maps apply.
    random_states: RefCell<Vec<Variable>>,
}

impl Stages {
    pub fn new(maps: &[Map]) -> Self {
        Self {
            maps: maps.into(),
            done: 0,
            readers: Vec::new(),
            encoded: Vec::new(),
            random_states: RefCell::default(),
        }
    }

    pub fn has_maps_in_plan(&self) -> bool {
        self.done < self.maps.len()
    }

    pub fn map_on_host(&mut self, mut batch: Batch) -> Result<Batch> {
        self.done = 0;
        while self.has_maps_in_plan() && batch.has_strings() {
            batch = self.maps[self.done](batch)?;
            self.done += 1;
        }
        Ok(batch)
    }

    pub fn map_in_plan(&self, engine: &Engine, batch: Batch) -> Result<Batch> {
        let mut left = self.maps[self.done..].iter();
        let (mapped, states) =
            with_random_states(engine, || left.try_fold(batch, |batch, map| map(batch)));
        self.note(states);
        let mapped = mapped?;
        mapped
            .count_rows()
            .map_err(|error| error.within("what the dataset's map gives"))?;
        Ok(mapped)
    }

    pub fn note(&self, states: Vec<Variable>) {
        let mut known = self.random_states.borrow_mut();
        for state in states {
            if !known.contains(&state) {
                known.push(state);
            }
        }
    }

    pub fn random_states(&self) -> Vec<Variable> {
        self.random_states.borrow().clone()
    }

    /// The model's inputs, if the current batch has been [encoded](Self::encode).
    pub fn encoded_inputs(&self) -> Option<&[Spec]> {
        Some(&self.encoded[..]).filter(|specs| !specs.is_empty())
    }

    /// Replaces each input of strings with what its readers make of it.
    pub fn encode(&mut self, model: &Model, batch: &mut Batch) -> Result<()> {
        self.encoded.clear();
        if !batch.has_strings() {
            return Ok(());
        }
        ensure!(
            batch.targets.iter().chain(&batch.weights).all(|it| it.dtype() != DType::String),
            Argument,
            "the targets are strings, where numbers are needed";
            "turn them into class ids first, with StringLookup or a table's encode"
        );
        ensure!(
            !model.is_step(),
            Argument,
            "a planned step cannot take strings";
            "turn them into numbers in the dataset's map"
        );
        self.encoded = batch.inputs.iter().map(Tensor::spec).collect();
        let has_readers = |(spec, readers): (&Spec, &Vec<Layer>)| {
            (spec.dtype == DType::String) != readers.is_empty()
        };
        if self.readers.len() != self.encoded.len()
            || !self.encoded.iter().zip(&self.readers).all(has_readers)
        {
            self.readers = find_readers(model, &self.encoded)?;
        }

        let mut numbers = Vec::new();
        for (input, readers) in batch.inputs.iter().zip(&self.readers) {
            if input.dtype() != DType::String {
                numbers.push(input.clone());
            }
            for layer in readers {
                let encoded = layer.with_vocabulary()?.encode_strings(input);
                numbers.push(encoded.map_err(|error| layer.blame(error))?);
            }
        }
        batch.inputs = numbers;
        Ok(())
    }

    /// Inside a plan: puts what [`encode`](Self::encode) gave back together as the model's inputs.
    pub fn with_stand_ins(&self, mut batch: Batch) -> Result<Batch> {
        let Some((specs, first)) = self.encoded_inputs().zip(batch.inputs.first().cloned()) else {
            return Ok(batch);
        };
        let mut numbers = core::mem::take(&mut batch.inputs).into_iter();
        for (spec, readers) in specs.iter().zip(&self.readers) {
            if spec.dtype == DType::String {
                let stand_in =
                    StandIn::Encoded(readers.iter().cloned().zip(numbers.by_ref()).collect());
                batch.inputs.push(
                    stand_in.into_tensor(first.engine(), spec.shape.with(0, first.shape()[0])?)?,
                );
            } else {
                batch.inputs.extend(numbers.next());
            }
        }
        Ok(batch)
    }
}

/// Goes through the model's forward pass without computing, to see which layers each input of
/// strings reaches.
fn find_readers(model: &Model, inputs: &[Spec]) -> Result<Vec<Vec<Layer>>> {
    model.prepare(inputs)?;
    let readers = Vec::from_iter(inputs.iter().map(|_| Rc::new(RefCell::default())));
    let types = inputs.iter().copied().map(TensorType::of_input).try_vec()?;
    program::record(model.engine(), &types, |inputs| {
        let probed = |(input, readers): (&Tensor, &Rc<_>)| match input.dtype() {
            DType::String => {
                StandIn::Probe(Rc::clone(readers)).into_tensor(model.engine(), input.shape())
            }
            _ => Ok(input.clone()),
        };
        model.run(
            &inputs.iter().zip(&readers).map(probed).try_vec()?,
            Context::default(),
        )?;
        Ok(vec![])
    })?;
    let readers = Vec::from_iter(readers.iter().map(|readers| readers.take()));
    ensure!(
        inputs.iter().zip(&readers).all(|(spec, readers)| spec.dtype != DType::String || !readers.is_empty()),
        Argument,
        "no layer of the model reads its strings";
        "give them to TextVectorization or StringLookup"
    );
    Ok(readers)
}

/// Runs `body`, and also gives the random streams of the layers that it has applied.
pub(super) fn with_random_states<R>(
    engine: &Engine,
    body: impl FnOnce() -> R,
) -> (R, Vec<Variable>) {
    let notes = Notes::new(false);
    let result = notes.during(engine, body);
    (
        result,
        notes
            .layers
            .take()
            .iter()
            .flat_map(Layer::random_states)
            .collect(),
    )
}
