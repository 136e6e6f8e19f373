//! The one thing that changes: a named place that holds a tensor's worth of values.

use alloc::rc::Rc;
use core::{
    cell::{Cell, RefCell},
    fmt,
};

use crate::{
    Engine, Origin, Result, Shape, Spec, Tensor, buffer::Buffer, engine::with_slot, tensor::Storage,
};

/// A value that can be replaced: a weight, an optimizer's state, a running total.
///
/// Clones are handles to the same variable. Tensors read from it never change.
///
/// ```
/// # use nnscript_core::prelude::*;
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
    origin: Cell<Origin>,
    name: RefCell<Option<Rc<str>>>,
    /// The id of tensors read since the last change, by which a tape knows them.
    version: Cell<u64>,
    contents: RefCell<Contents>,
}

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
        initial.buffer()?;
        let variable = Self::zeros(initial.engine(), initial.spec());
        variable.overwrite(initial)?;
        Ok(variable)
    }

    /// A variable that takes no memory until it is first read, when `make` gives its value.
    /// That may be another variable's value: the two share memory only until one of them changes.
    pub fn deferred(engine: &Engine, spec: Spec, make: impl Fn(&Engine) -> Result<Tensor> + 'static) -> Self {
        Self(Rc::new(State {
            engine: engine.clone(),
            spec,
            origin: Cell::new(engine.origin()),
            name: RefCell::default(),
            version: Cell::new(engine.new_id()),
            contents: RefCell::new(Contents::Deferred(Rc::new(make))),
        }))
    }

    /// A variable that takes over `value`'s memory, once no other tensor shares it.
    #[cfg(feature = "nn")]
    pub(crate) fn around(value: &Tensor) -> Result<Self> {
        let variable = Self::zeros(value.engine(), value.spec());
        variable.adopt(value.buffer()?.clone());
        Ok(variable)
    }

    /// A [deferred](Self::deferred) variable of zeros.
    pub fn zeros(engine: &Engine, spec: Spec) -> Self {
        Self::deferred(engine, spec, move |engine| engine.zeros(spec.shape, spec.dtype))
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

    /// The current value. It shares the variable's memory until the variable next changes.
    pub fn value(&self) -> Result<Tensor> {
        if let Some(recording) = self.engine().0.recording.borrow_mut().as_mut() {
            return Ok(recording.read(self));
        }
        let value = Tensor::with_id(
            self.engine(),
            self.0.version.get(),
            self.spec(),
            Storage::Buffer(self.buffer()?),
        );
        #[cfg(feature = "nn")]
        let value = crate::nn::lineage::read(self, &value);
        Ok(value)
    }

    /// Replaces the value with one of the same shape, converted to the variable's type.
    pub fn assign(&self, value: &Tensor) -> Result<()> {
        self.engine().check_owns(value.engine())?;
        let (shape, given) = (self.shape(), value.shape());
        ensure!(
            shape == given,
            Shape,
            "cannot assign a tensor of shape {given} to a variable of shape {shape}"
        );
        let value = value.astype(self.spec().dtype)?;
        if let Some(recording) = self.engine().0.recording.borrow_mut().as_mut() {
            return recording.assign(self, &value);
        }
        self.overwrite(&value)
    }

    /// Writes `value` everywhere, with no temporary tensor.
    #[cfg(feature = "nn")]
    pub(crate) fn fill(&self, value: f64) -> Result<()> {
        use crate::dtype::{Number, for_dtype};
        let Spec { shape, dtype } = self.spec();
        if self.engine().is_recording() {
            return self.assign(&self.engine().full(shape, value, dtype)?);
        }
        let mut element = alloc::vec![0; dtype.size()];
        for_dtype!(dtype, T => <T as Number>::from_f64(value).write(&mut element));
        self.buffer_to_change()?.write(0, &element.repeat(shape.size()))
    }

    /// Takes the values of a tensor like it from any engine. The old ones go first, so no more memory is needed.
    #[cfg(feature = "nn")]
    pub(crate) fn reload(&self, value: &Tensor) -> Result<()> {
        self.engine().check_idle()?;
        let Spec { shape, dtype } = self.spec();
        let bytes = value.to_bytes()?;
        let make = move |engine: &Engine| engine.tensor_from_bytes(shape, dtype, &bytes);
        self.0.contents.replace(Contents::Deferred(Rc::new(make)));
        self.0.version.set(self.engine().new_id());
        self.buffer().map(drop)
    }

    fn overwrite(&self, value: &Tensor) -> Result<()> {
        let source = value.buffer()?;
        let reusable = match &*self.0.contents.borrow() {
            Contents::Ready(buffer) if Rc::strong_count(buffer) == 1 => Some(buffer.clone()),
            _ => None,
        };
        let buffer = reusable.map_or_else(|| self.engine().allocate(self.spec()).map(Rc::new), Ok)?;
        buffer.copy_from(0, source, 0, source.bytes)?;
        self.adopt(buffer);
        self.0.version.set(self.engine().new_id());
        Ok(())
    }

    fn adopt(&self, buffer: Rc<Buffer>) {
        buffer.describe(self.0.origin.get(), self.name());
        self.0.contents.replace(Contents::Ready(buffer));
    }

    /// Its memory, made now if it was deferred.
    pub(crate) fn buffer(&self) -> Result<Rc<Buffer>> {
        self.engine().check_idle()?;
        let make = match &*self.0.contents.borrow() {
            Contents::Ready(buffer) => return Ok(buffer.clone()),
            Contents::Deferred(make) => make.clone(),
        };
        if self.spec().bytes() >= SLOW_TO_MAKE {
            self.engine().check_interrupt()?;
        }
        let value = with_slot(&self.engine().0.tape, None, || make(self.engine())).0?;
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
            self.overwrite(&Tensor::new(self.engine(), self.spec(), Storage::Buffer(buffer)))?;
            return self.buffer();
        }
        self.0.version.set(self.engine().new_id());
        Ok(buffer)
    }

    /// Whether reading it, or changing it, would allocate.
    #[cfg(feature = "nn")]
    pub(crate) fn needs_memory(&self, to_change: bool) -> bool {
        match &*self.0.contents.borrow() {
            Contents::Deferred(_) => true,
            Contents::Ready(buffer) => to_change && Rc::strong_count(buffer) > 1,
        }
    }

    /// Tells variables apart for as long as they live.
    pub(crate) fn identity(&self) -> usize {
        Rc::as_ptr(&self.0).addr()
    }

    /// Credits a deferred variable to another place than the current one.
    #[cfg(feature = "nn")]
    pub(crate) fn made_at(self, origin: Origin) -> Self {
        self.0.origin.set(origin);
        self
    }

    #[cfg(feature = "nn")]
    pub(crate) fn version(&self) -> u64 {
        self.0.version.get()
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
        let name = self.name().map(|name| alloc::format!("{}, ", name.escape_debug()));
        write!(f, "Variable({}{})", name.unwrap_or_default(), self.spec())
    }
}
