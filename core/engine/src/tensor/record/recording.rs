//! Turning tensor operations into a flat program, instead of running them.

use alloc::{boxed::Box, collections::BTreeMap, rc::Rc, vec, vec::Vec};

use super::program::{Program, Source, Use};
use crate::{
    collect::TryVec,
    device::Scope,
    error::Result,
    op::{Elementwise, Op},
    shape::TensorType,
    tensor::{Engine, EngineExt, Storage, Tensor, Variable, VariableExt, with_slot},
};

/// Recording and planning ask whether they have been interrupted once in this many operations.
pub(crate) const STEPS_BETWEEN_CHECKS: usize = 1024;

pub(crate) struct Recording {
    id: u64,
    pub program: Program,
    pub purpose: Purpose,
    /// The value of each constant by its buffer's address, and the index of each variable by its
    /// own.
    known: BTreeMap<usize, usize>,
    /// In a body, the value of each tensor from around it, by that tensor's id.
    captured: BTreeMap<u64, usize>,
    /// For each variable, what it holds now and whether that has been assigned.
    current: Vec<(Use, bool)>,
}

/// What a recording is for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Plan,
    /// The body of a subprogram, which may use the tensors of the recording around it.
    Body,
    /// An exporter, which needs loops written out.
    Export,
    /// Only the types of the outputs are wanted.
    Types,
}

/// A function of tensors that is called once, to be recorded.
pub(crate) type Function<'a> = &'a mut dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>>;

/// Calls `function` on tensors that have the given types but no values, and gives what it asked
/// for, with any loop written out step by step.
pub fn record(
    engine: &Engine,
    inputs: &[TensorType],
    function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Program> {
    record_for(Purpose::Export, engine, inputs, function)
}

pub(crate) fn record_for(
    purpose: Purpose,
    engine: &Engine,
    inputs: &[TensorType],
    function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Program> {
    let mut function = Some(function);
    let mut call = |inputs: &[Tensor]| function.take().expect("it is called once")(inputs);
    let (outputs, recording) = Recording::of(engine, inputs, purpose, &mut call)?;
    recording.finish(&outputs)
}

/// What `function` gives for inputs like these, masks included, as tensors that have only types.
pub(crate) fn infer_types(
    engine: &Engine,
    inputs: &[Tensor],
    function: Function,
) -> Result<Vec<Tensor>> {
    let masks = inputs.iter().filter_map(Tensor::mask);
    let types = Vec::from_iter(inputs.iter().chain(masks).map(|input| input.ty().clone()));
    let mut masked = |all: &[Tensor]| {
        let (values, masks) = all.split_at(inputs.len());
        let mut masks = masks.iter();
        let like = |(value, input): (&Tensor, &Tensor)| {
            value.with_mask(input.mask().and_then(|_| masks.next()))
        };
        function(&Vec::from_iter(values.iter().zip(inputs).map(like)))
    };
    Ok(Recording::of(engine, &types, Purpose::Types, &mut masked)?.0)
}

impl Recording {
    fn of(
        engine: &Engine,
        inputs: &[TensorType],
        purpose: Purpose,
        function: Function,
    ) -> Result<(Vec<Tensor>, Self)> {
        let mut recording = Self {
            id: engine.new_id(),
            program: Program::with_inputs(inputs.iter()),
            purpose,
            known: BTreeMap::new(),
            captured: BTreeMap::new(),
            current: Vec::new(),
        };
        if purpose == Purpose::Body
            && let Some(outer) = &*engine.0.recording.borrow()
        {
            recording.program.shard = outer.program.shard.clone();
        }
        let input = |(value, ty): (usize, &TensorType)| {
            Tensor::new(engine, ty.clone(), recording.storage(value))
        };
        let inputs = Vec::from_iter(inputs.iter().enumerate().map(input));

        let untaped = || with_slot(&engine.0.tape, None, || function(&inputs)).0;
        let (outputs, recording) =
            with_slot(&engine.0.recording, Some(Box::new(recording)), untaped);
        let outputs = outputs?;
        outputs
            .iter()
            .try_for_each(|output| engine.check_owns(output.engine()))?;
        Ok((
            outputs,
            *recording.expect("only this function removes a recording"),
        ))
    }

    fn finish(mut self, outputs: &[Tensor]) -> Result<Program> {
        for (variable, (last, is_assigned)) in
            core::mem::take(&mut self.current).into_iter().enumerate()
        {
            if is_assigned {
                let last = self.own_value(last);
                self.program.values[last.value].assigned_to = Some(variable);
            }
        }
        for output in outputs {
            let used = self.use_of(output)?;
            let used = self.own_value(used);
            self.program.outputs.push(used);
        }
        // Planning is when a small heap is fullest. Elsewhere, the copies are not worth their time.
        if cfg!(target_os = "none") {
            self.program.nodes.shrink_to_fit();
            self.program.values.shrink_to_fit();
        }
        Ok(self.program)
    }

    /// `used`, or a copy of it unless it is computed here and no variable has claimed it.
    fn own_value(&mut self, used: Use) -> Use {
        let value = &self.program.values[used.value];
        if matches!(value.source, Source::Node(_)) && value.assigned_to.is_none() {
            return used;
        }
        let ty = self.program.type_of(&used);
        let copy = Elementwise::cast(ty.dtype).into();
        let value = self
            .program
            .add_node(copy, vec![used.clone()], &[ty], Scope::default())
            .start;
        Use { value, ..used }
    }

    /// Says when a long recording should look whether it has been interrupted.
    pub fn is_at_milestone(&self) -> bool {
        (self.program.nodes.len() + 1).is_multiple_of(STEPS_BETWEEN_CHECKS)
    }

    fn storage(&self, value: usize) -> Storage {
        Storage::Recorded {
            recording: self.id,
            value,
        }
    }

    /// The value that `tensor` is, if it was made in this recording.
    fn value_of(&self, tensor: &Tensor) -> Option<usize> {
        let &Storage::Recorded { recording, value } = tensor.storage() else {
            return None;
        };
        (recording == self.id).then_some(value)
    }

    fn use_of(&mut self, tensor: &Tensor) -> Result<Use> {
        if let Some(value) = self.value_of(tensor) {
            return Ok(Use::of(tensor, value));
        }
        if self.purpose == Purpose::Body {
            // Whoever applies the subprogram passes it as an operand, and so checks it.
            let value = self
                .captured
                .entry(tensor.id())
                .or_insert_with(|| self.program.add_constant(tensor));
            return Ok(Use::of(tensor, *value));
        }
        let address = Rc::as_ptr(tensor.buffer()?).addr();
        let value = self
            .known
            .entry(address)
            .or_insert_with(|| self.program.add_constant(tensor));
        Ok(Use::of(tensor, *value))
    }

    /// `tensor` as a value of the program.
    pub fn storage_of(&mut self, tensor: &Tensor) -> Result<Storage> {
        let value = self.use_of(tensor)?.value;
        Ok(self.storage(value))
    }

    pub fn push(
        &mut self,
        engine: &Engine,
        op: Op,
        inputs: &[&Tensor],
        types: Vec<TensorType>,
    ) -> Result<Vec<Tensor>> {
        let uses = inputs.iter().map(|input| self.use_of(input)).try_vec()?;
        let values = self.program.add_node(op, uses, &types, engine.scope());
        Ok(values
            .zip(types)
            .map(|(value, ty)| Tensor::new(engine, ty, self.storage(value)))
            .collect())
    }

    fn index_of(&mut self, variable: &Variable) -> usize {
        let index = *self
            .known
            .entry(variable.identity())
            .or_insert(self.current.len());
        if index == self.current.len() {
            let value = self.program.add_variable(variable);
            let sizes = self.program.values[value].ty.sizes.clone();
            self.current.push((
                Use {
                    value,
                    sizes,
                    tensor: variable.engine().new_id(),
                },
                false,
            ));
        }
        index
    }

    pub fn read(&mut self, variable: &Variable) -> Tensor {
        let index = self.index_of(variable);
        self.tensor(variable.engine(), &self.current[index].0)
    }

    pub fn assign(&mut self, variable: &Variable, value: &Tensor) -> Result<()> {
        // A new id, because gradients do not pass through an assignment.
        let current = Use {
            tensor: variable.engine().new_id(),
            ..self.use_of(value)?
        };
        let index = self.index_of(variable);
        let is_assigned = self.program.values[current.value].source != Source::Variable(index);
        self.current[index] = (current, is_assigned);
        Ok(())
    }

    /// See [`TensorExt::made_by`](crate::ext::TensorExt::made_by).
    pub fn input_of_maker(&self, tensor: &Tensor, accept: &dyn Fn(&Op) -> bool) -> Option<Tensor> {
        let node = self
            .program
            .maker(self.value_of(tensor)?)
            .filter(|node| accept(&node.op))?;
        Some(self.tensor(tensor.engine(), node.inputs.first()?))
    }

    /// The operation that made `tensor`, or what it was reshaped from, with its operands.
    pub fn maker_of(&self, tensor: &Tensor) -> Option<(&Op, Vec<Tensor>)> {
        let node = self.program.maker(self.value_of(tensor)?)?;
        let operands = node
            .inputs
            .iter()
            .map(|used| self.tensor(tensor.engine(), used));
        Some((&node.op, operands.collect()))
    }

    fn tensor(&self, engine: &Engine, used: &Use) -> Tensor {
        Tensor::with_id(
            engine,
            used.tensor,
            self.program.type_of(used),
            self.storage(used.value),
        )
    }
}
