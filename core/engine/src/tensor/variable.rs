//! The one thing that changes: a named place that holds a tensor's worth of values.

use alloc::rc::Rc;
use core::{
    cell::{Cell, RefCell},
    fmt,
};

use super::{
    Engine, EngineExt, Storage, Tensor, VariableExt,
    record::{provenance, symbol},
};
use crate::{
    backend::Address,
    device::{Buffer, Origin},
    error::Result,
    shape::{Shape, Spec, TensorType},
};

/// A value that can be replaced: a weight, an optimizer's state, a running total.
///
/// Clones are handles to the same variable. Tensors read from it never change.
///
/// ```
/// # use nnscript_engine::prelude::*;
/// let count = Variable::new(&Engine::cpu().scalar(1.0)?)?;
/// let before = count.value()?;
/// count.assign(&before.add(1.0)?)?;
/// assert_eq!((before.item()?, count.value()?.item()?), (1.0, 2.0));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Variable(pub(crate) Rc<State>);

pub(crate) struct State {
    engine: Engine,
    spec: Spec,
    pub origin: Cell<Origin>,
    name: RefCell<Option<Rc<str>>>,
    /// The id of tensors read since the last change, by which a tape knows them.
    version: Cell<u64>,
    contents: RefCell<Contents>,
    is_trainable: Cell<bool>,
    pub constraint: RefCell<Option<Rc<Constraint>>>,
    pub is_table: Cell<bool>,
}

/// What an optimizer does to a variable's new value before assigning it.
pub type Constraint = dyn Fn(&Tensor) -> Result<Tensor>;

enum Contents {
    Deferred(Rc<Make>),
    Ready(Rc<Buffer>),
}

/// The bytes from which a variable takes long enough to make that an interrupt should come first.
const SLOW_TO_MAKE: usize = 1 << 20;

type Make = dyn Fn(&Engine) -> Result<Tensor>;

impl Variable {
    /// A variable that starts as a copy of `initial`.
    pub fn new(initial: &Tensor) -> Result<Self> {
        let initial = symbol::evaluate(initial)?;
        let variable = Self::zeros(initial.engine(), initial.spec());
        variable.overwrite(&initial)?;
        Ok(variable)
    }

    /// A variable that takes no memory until it is first read, when `make` gives its value.
    /// That may be another variable's value: the two share memory only until one of them changes.
    pub fn deferred(
        engine: &Engine,
        spec: Spec,
        make: impl Fn(&Engine) -> Result<Tensor> + 'static,
    ) -> Self {
        Self(Rc::new(State {
            engine: engine.clone(),
            spec,
            origin: Cell::new(engine.origin()),
            name: RefCell::default(),
            version: Cell::new(engine.new_id()),
            contents: RefCell::new(Contents::Deferred(Rc::new(make))),
            is_trainable: Cell::new(true),
            constraint: RefCell::default(),
            is_table: Cell::default(),
        }))
    }

    /// A [deferred](Self::deferred) variable of zeros.
    pub fn zeros(engine: &Engine, spec: Spec) -> Self {
        Self::deferred(engine, spec, move |engine| {
            engine.zeros(spec.shape, spec.dtype)
        })
    }

    /// The engine that it lives on.
    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// Its shape and type, which never change.
    pub fn spec(&self) -> Spec {
        self.0.spec
    }

    /// The sizes of its axes.
    pub fn shape(&self) -> Shape {
        self.0.spec.shape
    }

    /// What memory reports call it.
    pub fn name(&self) -> Option<Rc<str>> {
        self.0.name.borrow().clone()
    }

    /// Sets what memory reports call it.
    pub fn set_name(&self, name: &str) {
        self.0.name.replace(Some(name.into()));
        if let Contents::Ready(buffer) = &*self.0.contents.borrow() {
            buffer.describe(self.0.origin.get(), self.name());
        }
    }

    /// Whether training changes it when a model or a loss uses it. At first, it does.
    pub fn trainable(&self) -> bool {
        self.0.is_trainable.get()
    }

    /// Sets whether training changes it.
    pub fn set_trainable(&self, trainable: bool) {
        self.0.is_trainable.set(trainable);
    }

    /// The current value. It shares the variable's memory until the variable next changes.
    pub fn value(&self) -> Result<Tensor> {
        let value = self.read()?;
        if let Some(tape) = self.engine().0.tape.borrow_mut().as_mut() {
            tape.note_read(self.identity(), value.id());
        }
        Ok(value)
    }

    fn read(&self) -> Result<Tensor> {
        let engine = self.engine();
        // A deferred variable may have been given any spec.
        let ty = TensorType::fixed(Spec::new(self.shape(), self.spec().dtype)?);
        if let Some(recording) = engine.0.recording.borrow_mut().as_mut() {
            return Ok(recording.read(self));
        }
        if engine.is_tracing() {
            return symbol::read_in_trace(self);
        }
        let value = Tensor::with_id(engine, self.version(), ty, Storage::Buffer(self.buffer()?));
        Ok(provenance::read(self, value))
    }

    /// Replaces the value with one of the same shape, converted to the variable's type.
    ///
    /// In a [`Plan`](crate::Plan) this happens at each run. So it does in a custom layer, but in a
    /// lambda or a loss it is an error.
    pub fn assign(&self, value: &Tensor) -> Result<()> {
        self.engine().check_owns(value.engine())?;
        let shape = self.shape();
        ensure!(
            shape == value.shape(),
            Shape,
            "cannot assign a tensor of shape {} to a variable of shape {shape}",
            value.shape()
        );
        let value = value.astype(self.spec().dtype)?;
        if let Some(recording) = self.engine().0.recording.borrow_mut().as_mut() {
            return recording.assign(self, &value);
        }
        if self.engine().is_tracing_assignments() {
            return symbol::assign(self, &value);
        }
        self.engine().check_may_assign()?;
        self.overwrite(&value)
    }

    /// Lets go of its memory, and then makes its value anew.
    pub(super) fn remake(&self, make: Rc<Make>) -> Result<()> {
        self.defer(make)?;
        self.buffer().map(drop)
    }

    /// Lets go of its memory until it is next read.
    pub(super) fn defer(&self, make: Rc<Make>) -> Result<()> {
        self.engine().device().check_idle()?;
        self.0.contents.replace(Contents::Deferred(make));
        self.0.version.set(self.engine().new_id());
        Ok(())
    }

    fn overwrite(&self, value: &Tensor) -> Result<()> {
        let source = value.buffer()?;
        let reusable = match &*self.0.contents.borrow() {
            Contents::Ready(buffer) if Rc::strong_count(buffer) == 1 => Some(buffer.clone()),
            _ => None,
        };
        let buffer = reusable.map_or_else(
            || self.engine().device().allocate(self.spec()).map(Rc::new),
            Ok,
        )?;
        buffer.copy_from(0, source, 0, source.bytes)?;
        self.adopt(buffer);
        self.0.version.set(self.engine().new_id());
        Ok(())
    }

    pub(super) fn adopt(&self, buffer: Rc<Buffer>) {
        buffer.describe(self.0.origin.get(), self.name());
        self.0.contents.replace(Contents::Ready(buffer));
    }

    /// Its memory, made now if it was deferred.
    pub(crate) fn buffer(&self) -> Result<Rc<Buffer>> {
        self.engine().device().check_idle()?;
        let make = match &*self.0.contents.borrow() {
            Contents::Ready(buffer) => return Ok(buffer.clone()),
            Contents::Deferred(make) => make.clone(),
        };
        if self.spec().bytes() >= SLOW_TO_MAKE {
            self.engine().check_interrupt()?;
        }
        let value = self.engine().suspended(false, || make(self.engine()))?;
        self.engine().check_owns(value.engine())?;
        ensure!(
            value.spec() == self.spec(),
            Shape,
            "a variable of {} cannot start as {}",
            self.spec(),
            value.spec()
        );
        self.adopt(value.buffer()?.clone());
        Ok(value.buffer()?.clone())
    }

    /// Its memory, about to be written: tensors that still share it keep the old copy.
    pub(crate) fn buffer_to_change(&self) -> Result<Rc<Buffer>> {
        let buffer = self.buffer()?;
        if Rc::strong_count(&buffer) > 2 {
            self.overwrite(&Tensor::of_buffer(self.engine(), self.spec(), buffer))?;
            return self.buffer();
        }
        self.0.version.set(self.engine().new_id());
        Ok(buffer)
    }

    /// Its address, if it can be read there on the device, or changed, with nothing to be done first.
    pub(crate) fn ready_address(&self, to_change: bool) -> Option<Address> {
        let Contents::Ready(buffer) = &*self.0.contents.borrow() else {
            return None;
        };
        if to_change {
            if Rc::strong_count(buffer) > 1 {
                return None;
            }
            self.0.version.set(self.engine().new_id());
        }
        buffer.address_on_device()
    }

    /// Whether reading it, or changing it, would allocate.
    pub(crate) fn needs_memory(&self, to_change: bool) -> bool {
        match &*self.0.contents.borrow() {
            Contents::Deferred(_) => true,
            Contents::Ready(buffer) => to_change && Rc::strong_count(buffer) > 1,
        }
    }

    pub(crate) fn version(&self) -> u64 {
        self.0.version.get()
    }
}

impl Engine {
    /// Refuses an assignment that would happen once, while a function is traced, and never again.
    pub(crate) fn check_may_assign(&self) -> Result<()> {
        ensure!(
            !self.is_tracing(),
            Argument,
            "a custom function cannot assign to a variable, since it is recorded once and not \
             called again";
            "use a Layer, whose assignments happen at each call, or assign outside the model"
        );
        Ok(())
    }
}

/// Two handles are equal when they are the same variable.
impl PartialEq for Variable {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self
            .name()
            .map(|name| alloc::format!("{}, ", name.escape_debug()));
        write!(f, "Variable({}{})", name.unwrap_or_default(), self.spec())
    }
}
