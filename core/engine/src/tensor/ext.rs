//! Methods for a library of layers, which are outside the compatibility promise.

use alloc::{rc::Rc, vec, vec::Vec};
use core::{any::Any, fmt};

use super::{
    Constraint, Engine, Storage, Tensor, Variable,
    record::{program::Guard, recording::Purpose},
    with_slot,
};
use crate::{
    collect::TryVec,
    device::{Origin, Scope},
    dtype::{DType, Number, for_dtype},
    error::Result,
    op::{Op, RowsAt},
    shape::{Sizes, Spec, TensorType},
};

/// More methods of [`Tensor`].
pub trait TensorExt {
    /// The first output of an operation that takes only this tensor.
    fn apply(&self, op: impl Into<Op>) -> Result<Tensor>;

    /// The first output of an operation that takes this tensor and then `others`.
    fn apply_with(&self, op: impl Into<Op>, others: &[&Tensor]) -> Result<Tensor>;

    /// The same for a kernel of `float32`. The result has 16 bits if all inputs had them.
    fn apply_as_f32(&self, op: impl Into<Op>, others: &[&Tensor]) -> Result<Tensor>;

    /// As `float32` if it is of half precision, and otherwise as it is.
    fn upcast(&self) -> Result<Tensor>;

    /// Applies a function of several steps so that a half-precision tensor is rounded only at the
    /// end.
    fn in_full_precision(&self, function: impl FnOnce(&Tensor) -> Result<Tensor>)
    -> Result<Tensor>;

    /// With all axes but the last as one.
    fn as_matrix(&self) -> Result<Tensor>;

    /// With axes of size one added at the end, so that it lines up with the leading axes of
    /// `other`.
    fn lined_up_with(&self, other: &Tensor) -> Result<Tensor>;

    /// `count` rows, starting where the one-element tensor `start` says. A plan uses this to walk
    /// through data without the host's help.
    fn rows_at(&self, start: &Tensor, count: usize) -> Result<Tensor>;

    /// A number that only its clones share.
    fn serial(&self) -> u64;

    /// Fails if it is a symbol or part of a recording.
    fn check_has_values(&self) -> Result<()>;

    /// Shows each element to `visit`, in row-major order.
    fn for_each_value(&self, visit: impl FnMut(f64)) -> Result<()>;

    /// While a plan is recorded, the first input of the operation that made this tensor or the one
    /// that it was reshaped from, if `accept` takes that operation.
    fn made_by(&self, accept: impl Fn(&Op) -> bool) -> Option<Tensor>;
}

impl TensorExt for Tensor {
    fn apply(&self, op: impl Into<Op>) -> Result<Self> {
        self.engine().apply(op, &[self])
    }

    fn apply_with(&self, op: impl Into<Op>, others: &[&Self]) -> Result<Self> {
        self.engine().apply(op, &[&[self], others].concat())
    }

    fn apply_as_f32(&self, op: impl Into<Op>, others: &[&Self]) -> Result<Self> {
        apply_as_f32(self, op.into(), others)
    }

    fn upcast(&self) -> Result<Self> {
        if self.dtype().is_half() {
            self.astype(DType::F32)
        } else {
            Ok(self.clone())
        }
    }

    fn in_full_precision(&self, function: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        let result = function(&self.upcast()?)?;
        if self.dtype().is_half() {
            result.astype(self.dtype())
        } else {
            Ok(result)
        }
    }

    fn as_matrix(&self) -> Result<Self> {
        let last = self.shape().axis(-1)?;
        self.reshape_to(Sizes::new([
            self.sizes().product(0..last),
            self.sizes().get(last),
        ])?)
    }

    fn lined_up_with(&self, other: &Self) -> Result<Self> {
        let mut lined_up = self.clone();
        while lined_up.rank() < other.rank() {
            lined_up = lined_up.expand_dims(-1)?;
        }
        Ok(lined_up)
    }

    fn rows_at(&self, start: &Self, count: usize) -> Result<Self> {
        self.apply_with(RowsAt(count), &[start])
    }

    fn serial(&self) -> u64 {
        self.id()
    }

    fn check_has_values(&self) -> Result<()> {
        self.buffer().map(drop)
    }

    fn for_each_value(&self, mut visit: impl FnMut(f64)) -> Result<()> {
        self.for_each_chunk(|chunk| {
            let elements = chunk.chunks_exact(self.dtype().size());
            for_dtype!(self.dtype(), E => {
                elements.for_each(|bytes| visit(E::read(bytes).to_f64()))
            });
            Ok(())
        })
    }

    fn made_by(&self, accept: impl Fn(&Op) -> bool) -> Option<Self> {
        self.engine()
            .0
            .recording
            .borrow()
            .as_ref()?
            .input_of_maker(self, &accept)
    }
}

/// Not generic, so that all operations share one copy of the code.
fn apply_as_f32(first: &Tensor, op: Op, others: &[&Tensor]) -> Result<Tensor> {
    let dtype = others
        .iter()
        .fold(first.dtype(), |dtype, other| dtype.promote(other.dtype()));
    let others = others
        .iter()
        .map(|other| other.astype(DType::F32))
        .try_vec()?;
    first
        .astype(DType::F32)?
        .apply_with(op, &Vec::from_iter(&others))?
        .astype(dtype.or_float())
}

/// More methods of [`Variable`].
pub trait VariableExt {
    /// A variable that takes over `value`'s memory, once no other tensor shares it.
    fn adopting(value: &Tensor) -> Result<Variable>;

    /// Credits a deferred variable to another place than the current one.
    #[must_use]
    fn made_at(self, origin: Origin) -> Variable;

    /// Tells variables apart for as long as they live.
    fn identity(&self) -> usize;

    /// Its value now, as a constant that no program ties to the variable.
    fn snapshot(&self) -> Result<Tensor>;

    /// Writes `value` everywhere, with no temporary tensor.
    fn fill(&self, value: f64) -> Result<()>;

    /// Takes the values of a tensor like it from any engine. The old ones go first, so no more
    /// memory is needed.
    fn reload(&self, value: &Tensor) -> Result<()>;

    /// Frees its memory. It is zero when it is next read.
    fn release(&self) -> Result<()>;

    /// What an optimizer applies to its new value.
    fn constraint(&self) -> Option<Rc<Constraint>>;

    /// Sets that.
    fn set_constraint(&self, constraint: Rc<Constraint>);

    /// Whether it is an embedding's table, of which a lazy optimizer updates only the rows that have a gradient.
    fn is_table(&self) -> bool;

    /// Says that it is.
    fn mark_as_table(&self);

    /// Copies its first little-endian bytes out, without allocating.
    fn read_bytes(&self, bytes: &mut [u8]) -> Result<()>;

    /// Replaces its first little-endian bytes, without allocating. A `bool` must be 0 or 1.
    fn write_bytes(&self, bytes: &[u8]) -> Result<()>;
}

impl VariableExt for Variable {
    fn adopting(value: &Tensor) -> Result<Self> {
        let variable = Self::zeros(value.engine(), value.spec());
        variable.adopt(value.buffer()?.clone());
        Ok(variable)
    }

    fn made_at(self, origin: Origin) -> Self {
        self.0.origin.set(origin);
        self
    }

    fn identity(&self) -> usize {
        Rc::as_ptr(&self.0).addr()
    }

    fn snapshot(&self) -> Result<Tensor> {
        Ok(Tensor::of_buffer(
            self.engine(),
            self.spec(),
            self.buffer()?,
        ))
    }

    fn fill(&self, value: f64) -> Result<()> {
        let Spec { shape, dtype } = self.spec();
        if self.engine().is_recording() {
            return self.assign(&self.engine().full(shape, value, dtype)?);
        }
        let mut element = vec![0; dtype.size()];
        for_dtype!(dtype, T => <T as Number>::from_f64(value).write(&mut element));
        self.buffer_to_change()?
            .write(0, &element.repeat(shape.size()))
    }

    fn reload(&self, value: &Tensor) -> Result<()> {
        let Spec { shape, dtype } = self.spec();
        let bytes = value.to_bytes()?;
        self.remake(Rc::new(move |engine| {
            engine.tensor_from_bytes(shape, dtype, &bytes)
        }))
    }

    fn release(&self) -> Result<()> {
        let Spec { shape, dtype } = self.spec();
        self.defer(Rc::new(move |engine| engine.zeros(shape, dtype)))
    }

    fn constraint(&self) -> Option<Rc<Constraint>> {
        self.0.constraint.borrow().clone()
    }

    fn is_table(&self) -> bool {
        self.0.is_table.get()
    }

    fn mark_as_table(&self) {
        self.0.is_table.set(true);
    }

    fn set_constraint(&self, constraint: Rc<Constraint>) {
        self.0.constraint.replace(Some(constraint));
    }

    fn read_bytes(&self, bytes: &mut [u8]) -> Result<()> {
        ensure!(
            bytes.len() <= self.spec().bytes(),
            Shape,
            "{self:?} does not have {} bytes",
            bytes.len()
        );
        self.buffer()?.read(0, bytes)
    }

    fn write_bytes(&self, bytes: &[u8]) -> Result<()> {
        let is_valid = self.spec().dtype != DType::Bool || bytes.iter().all(|&byte| byte <= 1);
        ensure!(
            is_valid && bytes.len() <= self.spec().bytes(),
            Shape,
            "{self:?} cannot hold these {} bytes",
            bytes.len()
        );
        self.buffer_to_change()?.write(0, bytes)
    }
}

/// More methods of [`Engine`].
pub trait EngineExt {
    /// What to give [`Engine::set_seed`] to draw the same numbers from here on again.
    fn seed(&self) -> u64;

    /// A number that is larger than all those that it gave before.
    fn new_id(&self) -> u64;

    /// Fails unless `other` is this engine.
    fn check_owns(&self, other: &Engine) -> Result<()>;

    /// Fails if the function given to [`Engine::set_interrupt`] says to stop.
    fn check_interrupt(&self) -> Result<()>;

    /// Tells the function given to [`Engine::on_warning`].
    fn warn(&self, message: fmt::Arguments);

    /// Waits for the device, and reports any bad value that a plan has met on it.
    fn finish(&self) -> Result<()>;

    /// Whether a plan or another flat program is being recorded.
    fn is_recording(&self) -> bool;

    /// Whether what is being recorded will never run, since only its outputs' types are wanted.
    fn is_inferring_types(&self) -> bool;

    /// Whether operations are being recorded, traced or noted for a gradient. A write in place or a
    /// plan that ran now would escape that.
    fn is_following_operations(&self) -> bool;

    /// Checks `guard` now and, if a plan is being recorded, before each of its runs. In a trace, it
    /// is only kept, to be checked whenever the traced function runs.
    fn guard(&self, guard: &Rc<Guard>) -> Result<()>;

    /// Runs `body` with a value that the library's own code can find through
    /// [`context`](Self::context), however deeply it is called.
    fn with_context<R>(&self, context: Option<Rc<dyn Any>>, body: impl FnOnce() -> R) -> R;

    /// That value.
    fn context(&self) -> Option<Rc<dyn Any>>;

    /// What the operations that are asked for now belong to.
    fn scope(&self) -> Scope;

    /// Runs `body` in another scope.
    fn within<R>(&self, scope: Scope, body: impl FnOnce() -> R) -> R;

    /// A tensor that has only a shape and a type, and that no operation accepts.
    fn placeholder(&self, spec: Spec) -> Result<Tensor>;
}

impl EngineExt for Engine {
    fn seed(&self) -> u64 {
        self.0.seed.get()
    }

    fn new_id(&self) -> u64 {
        self.0.last_id.update(|id| id + 1);
        self.0.last_id.get()
    }

    fn check_owns(&self, other: &Self) -> Result<()> {
        ensure!(
            self == other,
            Argument,
            "this tensor belongs to another engine";
            "copy its values across with to_vec and Engine::tensor"
        );
        Ok(())
    }

    fn check_interrupt(&self) -> Result<()> {
        let should_stop = self.0.interrupt.borrow().clone();
        ensure!(
            !should_stop.is_some_and(|should_stop| should_stop()),
            Interrupted,
            "interrupted"
        );
        Ok(())
    }

    fn warn(&self, message: fmt::Arguments) {
        let warn = self.0.on_warning.borrow().clone();
        if let Some(warn) = warn {
            warn(&alloc::fmt::format(message));
        }
    }

    fn finish(&self) -> Result<()> {
        self.device().backend.finish()
    }

    fn is_recording(&self) -> bool {
        self.0.recording.borrow().is_some()
    }

    fn is_inferring_types(&self) -> bool {
        self.0
            .recording
            .borrow()
            .as_ref()
            .is_some_and(|recording| recording.purpose == Purpose::Types)
    }

    fn is_following_operations(&self) -> bool {
        self.0.tracing.get() || self.is_recording() || self.0.tape.borrow().is_some()
    }

    fn guard(&self, guard: &Rc<Guard>) -> Result<()> {
        if self.is_tracing() {
            if let Some(traced) = self.0.traced.borrow_mut().as_mut() {
                traced.guards.push(guard.clone());
            }
            return Ok(());
        }
        if self.is_inferring_types() {
            return Ok(());
        }
        if let Some(recording) = self.0.recording.borrow_mut().as_mut() {
            let guards = &mut recording.program.guards;
            if !guards.iter().any(|known| Rc::ptr_eq(known, guard)) {
                guards.push(guard.clone());
            }
        }
        guard()
    }

    fn with_context<R>(&self, context: Option<Rc<dyn Any>>, body: impl FnOnce() -> R) -> R {
        with_slot(&self.0.context, context, body).0
    }

    fn context(&self) -> Option<Rc<dyn Any>> {
        self.0.context.borrow().clone()
    }

    fn scope(&self) -> Scope {
        self.0.scope.borrow().clone().unwrap_or_default()
    }

    fn within<R>(&self, scope: Scope, body: impl FnOnce() -> R) -> R {
        with_slot(&self.0.scope, Some(scope), body).0
    }

    fn placeholder(&self, spec: Spec) -> Result<Tensor> {
        let ty = TensorType::fixed(Spec::new(spec.shape, spec.dtype)?);
        Ok(Tensor::new(
            self,
            ty,
            Storage::Recorded {
                recording: self.new_id(),
                value: 0,
            },
        ))
    }
}
