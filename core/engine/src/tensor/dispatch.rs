//! The route that every operation takes.
//!
//! ```text
//! an input is a symbol, or a size is open   ->  a new symbol
//! a program is being recorded               ->  a node of that program
//! otherwise                                 ->  a kernel runs now
//! ```
//!
//! In the last two cases, a tape that is present notes the operation too.

use alloc::{rc::Rc, vec, vec::Vec};

use super::{
    Engine, EngineExt, Tensor,
    record::{
        provenance,
        recording::Recording,
        symbol::{self, Step},
    },
};
use crate::{
    backend::Work,
    collect::TryVec,
    device::{Buffer, Label},
    error::Result,
    op::{Execution, Op},
    shape::{Spec, TensorType},
};

/// All the outputs of any operation.
pub fn apply(engine: &Engine, op: impl Into<Op>, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    engine.dispatch(op.into(), inputs)
}

impl Engine {
    /// The first output of an operation.
    pub(crate) fn apply(&self, op: impl Into<Op>, inputs: &[&Tensor]) -> Result<Tensor> {
        Ok(self.dispatch(op.into(), inputs)?.swap_remove(0))
    }

    fn dispatch(&self, mut op: Op, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        inputs
            .iter()
            .try_for_each(|input| self.check_owns(input.engine()))?;
        let follows_variables = self.is_tracing() && provenance::is_passed_on(&op, inputs);
        if inputs.iter().any(|input| input.is_symbolic())
            || follows_variables
            || (!self.is_recording() && op.has_open_sizes())
        {
            return symbol::extend(self, Step::Op(op), inputs);
        }

        let types = op.outputs(&Vec::from_iter(inputs.iter().map(|input| input.ty())))?;
        if self
            .0
            .recording
            .borrow()
            .as_ref()
            .is_some_and(Recording::is_at_milestone)
        {
            self.check_interrupt()?;
        }
        let outputs = if op.signature().execution == Execution::View {
            vec![self.view(inputs[0], &types[0])?]
        } else if let Some(recording) = self.0.recording.borrow_mut().as_mut() {
            recording.push(self, op.clone(), inputs, types)?
        } else {
            inputs
                .iter()
                .try_for_each(|input| input.buffer().map(drop))?;
            let input_specs = Vec::from_iter(inputs.iter().map(|input| input.spec()));
            let specs = Vec::from_iter(types.iter().map(TensorType::spec));
            self.run(&Work::single(&op, &input_specs, &specs), inputs, &specs)?
        };

        if let Some(tape) = self.0.tape.borrow_mut().as_mut() {
            tape.note(op, inputs, &outputs);
            return Ok(outputs);
        }
        Ok(provenance::of_op(op, inputs, outputs))
    }

    /// The memory of `input` as another type.
    fn view(&self, input: &Tensor, ty: &TensorType) -> Result<Tensor> {
        let storage = match self.0.recording.borrow_mut().as_mut() {
            // A buffer cannot have an open size, but a constant of a program can be read with one.
            Some(recording) if !ty.sizes.is_fixed() => recording.storage_of(input)?,
            _ => input.storage().clone(),
        };
        Ok(Tensor::new(self, ty.clone(), storage))
    }

    /// Runs an elementwise `op` into the memory of its first input, which nothing else shares.
    pub(super) fn run_in_place(&self, op: &Op, inputs: &[&Tensor]) -> Result<Tensor> {
        let specs = Vec::from_iter(inputs.iter().map(|input| input.spec()));
        let mut work = Work::single(op, &specs, &specs[..1]);
        if let Work::Elementwise(fusion) = &mut work {
            fusion.outputs[0].overwrites = Some(0);
        }
        let target = inputs[0].buffer()?;
        // SAFETY: `work` was made for these inputs, and its one output overwrites the first.
        unsafe { self.launch(&work, inputs, core::slice::from_ref(target)) }?;
        target.describe(self.origin(), None);
        Ok(Tensor::of_buffer(self, specs[0], target.clone()))
    }

    /// Runs `work`, which was made for `inputs` and for outputs like `specs`.
    pub(crate) fn run(
        &self,
        work: &Work,
        inputs: &[&Tensor],
        specs: &[Spec],
    ) -> Result<Vec<Tensor>> {
        let buffers = specs
            .iter()
            .map(|&spec| self.device().allocate(spec).map(Rc::new))
            .try_vec()?;
        if buffers.iter().any(|buffer| buffer.bytes > 0) {
            // SAFETY: the inputs match `work`, and the outputs were just made for it.
            unsafe { self.launch(work, inputs, &buffers) }?;
        }
        let tensors = buffers.into_iter().zip(specs);
        Ok(tensors
            .map(|(buffer, &spec)| Tensor::of_buffer(self, spec, buffer))
            .collect())
    }

    /// # Safety
    /// The operands must belong to this engine and be as `work` describes them, and no tensor that
    /// is still in use may see the outputs.
    unsafe fn launch(&self, work: &Work, inputs: &[&Tensor], outputs: &[Rc<Buffer>]) -> Result<()> {
        let mut buffers: Vec<&Buffer> = Vec::with_capacity(inputs.len() + outputs.len());
        for input in inputs {
            buffers.push(input.buffer()?);
        }
        buffers.extend(outputs.iter().map(|buffer| &**buffer));
        let label = self
            .device()
            .is_observed()
            .then(|| Label::new(work, self.scope()));
        // SAFETY: the caller vouches for the operands, and a tensor's buffer is always written.
        unsafe {
            self.device()
                .launch(work, &buffers, inputs.len(), label.as_ref())
        }
    }
}
