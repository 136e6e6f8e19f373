//! The route that every operation takes.
//!
//! ```text
//! an input is a symbol, or a size is open   ->  a new symbol
//! a program is being recorded               ->  a node of that program
//! otherwise                                 ->  a kernel runs now
//! ```
//!
//! In the last two cases, a tape that is present notes the operation too.

use alloc::{boxed::Box, rc::Rc, vec, vec::Vec};

use super::{
    Engine, EngineExt, Storage, Tensor,
    kernel_cache::Key,
    record::{
        provenance,
        recording::{Purpose, Recording},
        symbol::{self, Step},
    },
    transposed,
};
use crate::{
    backend::{Kernel, OpCall, Work},
    collect::TryVec,
    device::{Buffer, Label},
    error::Result,
    op::{Elementwise, Execution, Op},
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
            .as_deref()
            .is_some_and(Recording::is_at_milestone)
        {
            self.check_interrupt()?;
        }
        let outputs = if op.execution() == Execution::View {
            vec![self.view(inputs[0], &types[0])?]
        } else if let Some((matmul, [a, b])) = transposed::fold(&op, inputs) {
            self.compute(&matmul, &[&a, &b], types)?
        } else {
            self.compute(&op, inputs, types)?
        };
        if let Some(tape) = self.0.tape.borrow_mut().as_mut() {
            tape.note(op, inputs, &outputs);
            return Ok(outputs);
        }
        Ok(provenance::of_op(op, inputs, outputs))
    }

    /// Adds a node to the program that is being recorded, or else runs a kernel.
    fn compute(&self, op: &Op, inputs: &[&Tensor], types: Vec<TensorType>) -> Result<Vec<Tensor>> {
        if let Some(recording) = self.0.recording.borrow_mut().as_mut() {
            return recording.push(self, op.clone(), inputs, types);
        }
        inputs
            .iter()
            .try_for_each(|input| input.buffer().map(drop))?;
        if let Some(deferred) = transposed::defer(op, inputs, &types[0]) {
            return Ok(vec![deferred]);
        }
        if let Op::Elementwise(op) = op
            && !self.device().is_observed()
        {
            return Ok(vec![self.run_elementwise(op, inputs, types[0].spec())?]);
        }
        let input_specs = Vec::from_iter(inputs.iter().map(|input| input.spec()));
        let specs = Vec::from_iter(types.iter().map(TensorType::spec));
        self.run(&Work::single(op, &input_specs, &specs), inputs, &specs)
    }

    /// [`run`](Self::run), with a kernel that may have been prepared before.
    fn run_elementwise(&self, op: &Elementwise, inputs: &[&Tensor], spec: Spec) -> Result<Tensor> {
        let output = self.device().allocate(spec)?;
        if output.bytes > 0 {
            let specs = || inputs.iter().map(|input| input.spec());
            let kernel = self.0.kernels.get(Key::new(op, specs()), || {
                let work = Work::single(&op.clone().into(), &Vec::from_iter(specs()), &[spec]);
                self.device().backend.prepare(&work).into()
            });
            let mut buffers = [&output; 4];
            for (buffer, input) in buffers.iter_mut().zip(inputs) {
                *buffer = input.buffer()?;
            }
            // SAFETY: the kernel was prepared for this function of such inputs, which decide the output's spec.
            unsafe {
                self.device()
                    .launch(&*kernel, &buffers[..=inputs.len()], inputs.len(), None)
            }?;
        }
        Ok(Tensor::of_buffer(self, spec, Rc::new(output)))
    }

    /// The memory of `input` as another type.
    fn view(&self, input: &Tensor, ty: &TensorType) -> Result<Tensor> {
        let storage = match self.0.recording.borrow_mut().as_mut() {
            // A buffer cannot have an open size, but a constant of a program can be read with one.
            // A body must know which of the tensors around it a view is of.
            Some(recording) if !ty.sizes.is_fixed() || recording.purpose == Purpose::Body => {
                recording.storage_of(input)?
            }
            _ if matches!(input.storage(), Storage::Transposed(_)) => {
                Storage::Buffer(input.buffer()?.clone())
            }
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

    pub(crate) fn prepare(&self, work: &Work) -> Result<Box<dyn Kernel>> {
        match work {
            Work::Op(OpCall {
                op: Op::Subprogram(op),
                ..
            }) => op.0.kernel(self),
            _ => Ok(self.device().backend.prepare(work)),
        }
    }

    /// # Safety
    /// The operands must belong to this engine and be as `work` describes them, and no tensor that
    /// is still in use may see the outputs.
    unsafe fn launch(&self, work: &Work, inputs: &[&Tensor], outputs: &[Rc<Buffer>]) -> Result<()> {
        self.device().check_idle()?;
        let kernel = self.prepare(work)?;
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
                .launch(&*kernel, &buffers, inputs.len(), label.as_ref())
        }
    }
}
