//! Doing the operations of a flat program again, inside another recording or on values.

use alloc::{vec, vec::Vec};

use super::{Program, Source, Use, partition::Partition};
use crate::{
    collect::TryVec,
    error::Result,
    parallel,
    tensor::{
        Engine, EngineExt, Tensor, Variable, apply,
        record::recording::{Purpose, record_for},
    },
};

/// Which of a function's assignments a replay makes.
#[derive(Clone, Copy)]
pub enum Effects<'a> {
    /// Every one.
    All,
    /// Those to these variables. The others stay as they were.
    Only(&'a [Variable]),
}

/// A function that was recorded once, for a whole batch, and can be added to a plan.
pub struct Function(Program);

impl Function {
    /// Records `function` on tensors like `inputs`.
    pub fn record(
        engine: &Engine,
        inputs: &[Tensor],
        function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Self> {
        let types = Vec::from_iter(inputs.iter().map(|input| input.ty().clone()));
        record_for(Purpose::Plan, engine, &types, function).map(Self)
    }

    /// The variables whose values it depends on or changes.
    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        self.0
            .variables
            .iter()
            .filter(|variable| !self.0.seeded.contains(variable))
    }

    /// Adds it to the plan that is being recorded. If that has [taken a
    /// shard](parallel::take_shard), the work is split among the ranks, which all give the whole
    /// `inputs` and get the whole outputs.
    pub fn replay(
        &self,
        engine: &Engine,
        inputs: &[Tensor],
        effects: Effects,
    ) -> Result<Vec<Tensor>> {
        let program = &self.0;
        ensure!(
            inputs.len() == program.inputs,
            Argument,
            "the function takes {} inputs, not {}",
            program.inputs,
            inputs.len()
        );
        program.pass_on_seeds_and_guards(engine)?;
        let variables = program.variables.iter().map(Variable::value).try_vec()?;
        let leaves = [inputs, &program.constants, &variables];
        let mut results = match parallel::shard(engine) {
            Some(shard) => Partition::new(program, shard, leaves).run(engine)?,
            None => program.replay(engine, leaves)?,
        };
        let assigned = results.split_off(program.outputs.len());
        for ((index, _), value) in program.assignments().zip(assigned) {
            let variable = &program.variables[index];
            match effects {
                Effects::Only(kept) if !kept.contains(variable) => {}
                Effects::Only(_) | Effects::All => variable.assign(&value)?,
            }
        }
        Ok(results)
    }
}

/// A program's inputs, its constants and the values of its variables.
pub(crate) type Leaves<'a> = [&'a [Tensor]; 3];

impl Source {
    pub(super) fn among(self, [inputs, constants, variables]: Leaves) -> Option<Tensor> {
        match self {
            Self::Input(index) => Some(inputs[index].clone()),
            Self::Constant(index) => Some(constants[index].clone()),
            Self::Variable(index) => Some(variables[index].clone()),
            Self::Node(_) => None,
        }
    }
}

impl Use {
    /// `value` in the shape that it is read in.
    pub(super) fn view(&self, value: &Tensor) -> Result<Tensor> {
        if *value.sizes() == self.sizes {
            Ok(value.clone())
        } else {
            value.reshape_to(&self.sizes)
        }
    }
}

impl Program {
    /// Each variable that it assigns, with the value that it gives it.
    pub(crate) fn assignments(&self) -> impl Iterator<Item = (usize, Use)> {
        self.values.iter().enumerate().filter_map(|(value, it)| {
            let variable = it.assigned_to?;
            let sizes = crate::Sizes::fixed(self.variables[variable].shape());
            Some((
                variable,
                Use {
                    value,
                    sizes,
                    tensor: 0,
                },
            ))
        })
    }

    /// Its outputs, and then the values of its assignments.
    pub(super) fn results(&self) -> impl Iterator<Item = Use> {
        self.outputs
            .iter()
            .cloned()
            .chain(self.assignments().map(|(_, used)| used))
    }

    /// Computes its [results](Self::results), and assigns nothing.
    pub(crate) fn replay(&self, engine: &Engine, leaves: Leaves) -> Result<Vec<Tensor>> {
        let mut values = vec![None; self.values.len()];
        for (slot, value) in values.iter_mut().zip(&self.values) {
            *slot = value.source.among(leaves);
        }
        let read = |values: &[Option<Tensor>], used: &Use| {
            used.view(
                values[used.value]
                    .as_ref()
                    .expect("a value is made before it is read"),
            )
        };
        let needed = self.needed_values();
        for node in self
            .nodes
            .iter()
            .filter(|node| needed[node.outputs.clone()].contains(&true))
        {
            let operands = node
                .inputs
                .iter()
                .map(|used| read(&values, used))
                .try_vec()?;
            let outputs = engine.within(node.scope.clone(), || {
                apply(engine, node.op.clone(), &Vec::from_iter(&operands))
            })?;
            for (value, output) in node.outputs.clone().zip(outputs) {
                values[value] = Some(output);
            }
        }
        self.results().map(|used| read(&values, &used)).try_vec()
    }

    /// Hands what must happen before each run to the recording around it, or else does it now.
    pub(crate) fn pass_on_seeds_and_guards(&self, engine: &Engine) -> Result<()> {
        self.guards
            .iter()
            .try_for_each(|guard| engine.guard(guard))?;
        if let Some(recording) = engine.0.recording.borrow_mut().as_mut() {
            recording.program.seeded.extend_from_slice(&self.seeded);
            return Ok(());
        }
        self.seeded
            .iter()
            .try_for_each(|state| engine.seed_state(state))
    }
}
