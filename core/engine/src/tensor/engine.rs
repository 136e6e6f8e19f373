//! The engine: one device, its settings, and what is being recorded on it.

use alloc::{boxed::Box, rc::Rc, string::String, vec::Vec};
use core::{
    any::Any,
    cell::{Cell, RefCell},
    fmt,
};

use super::record::{recording::Recording, symbol::Traced, tape::Tape};
use crate::{
    backend::Backend,
    cpu::{Cpu, Isa, Threads},
    device::{Device, LiveTensor, Memory, Origin, Scope, Team, with_flag},
};

/// One device and the account of everything allocated on it.
///
/// An `Engine` is a cheap handle that stays on its thread. Engines share nothing, and one is gone
/// once its handles and tensors are.
#[derive(Clone)]
pub struct Engine(pub(crate) Rc<State>);

type Warn = dyn Fn(&str);

pub(crate) struct State {
    pub device: Rc<Device>,
    pub kernels: super::kernel_cache::KernelCache,
    pub last_id: Cell<u64>,
    pub seed: Cell<u64>,
    pub interrupt: RefCell<Option<Rc<dyn Fn() -> bool>>>,
    pub on_warning: RefCell<Option<Rc<Warn>>>,
    pub team: RefCell<Option<Rc<Team>>>,
    /// Present only inside a named block, a backward pass or an update.
    pub scope: RefCell<Option<Scope>>,
    /// Present only inside `value_and_grad`.
    pub tape: RefCell<Option<Tape>>,
    /// Present only while a plan or another flat program is recorded.
    pub recording: RefCell<Option<Box<Recording>>>,
    /// Set while a user's function is called on symbols, to become part of a model.
    pub tracing: Cell<bool>,
    /// What that function has done so far, beside computing.
    pub traced: RefCell<Option<Traced>>,
    /// See [`EngineExt::with_context`](super::EngineExt::with_context).
    pub context: RefCell<Option<Rc<dyn Any>>>,
}

impl Engine {
    /// An engine that computes on the calling thread.
    pub fn cpu() -> Self {
        Self::new(Box::new(Cpu::new(Isa::detect(), None)))
    }

    /// An engine that spreads large operations over the host's threads.
    /// Results have the same bits however many there are.
    pub fn cpu_with_threads(threads: impl Threads + 'static) -> Self {
        Self::new(Box::new(Cpu::new(Isa::detect(), Some(Box::new(threads)))))
    }

    pub(crate) fn new(backend: Box<dyn Backend>) -> Self {
        Self(Rc::new(State {
            device: Rc::new(Device::new(backend)),
            kernels: Default::default(),
            last_id: Cell::default(),
            seed: Cell::default(),
            interrupt: RefCell::default(),
            on_warning: RefCell::default(),
            team: RefCell::default(),
            scope: RefCell::default(),
            tape: RefCell::default(),
            recording: RefCell::default(),
            tracing: Cell::default(),
            traced: RefCell::default(),
            context: RefCell::default(),
        }))
    }

    pub(crate) fn device(&self) -> &Rc<Device> {
        &self.0.device
    }

    /// What is alive now, and the peak so far.
    pub fn memory(&self) -> Memory {
        self.0.device.ledger.borrow().memory
    }

    /// Starts the peak again from what is alive now.
    pub fn reset_peak(&self) {
        let memory = &mut self.0.device.ledger.borrow_mut().memory;
        memory.peak_bytes = memory.bytes;
    }

    /// Makes any allocation that would take the total past `bytes` fail with an error that names
    /// the largest holders.
    pub fn set_memory_limit(&self, bytes: Option<usize>) {
        self.0.device.ledger.borrow_mut().memory.limit_bytes = bytes;
    }

    /// Every buffer that is alive.
    pub fn live_tensors(&self) -> Vec<LiveTensor> {
        self.0.device.ledger.borrow().live()
    }

    /// What is alive as a table, grouped by origin, largest first.
    pub fn memory_report(&self) -> String {
        self.0.device.ledger.borrow().report()
    }

    /// Tags the buffers made from now on.
    ///
    /// ```
    /// # use nnscript_engine::{DType, Engine, Origin};
    /// let engine = Engine::cpu();
    /// engine.set_origin(Origin { file: engine.file_id("train.rs"), line: 7 });
    /// let kept = engine.zeros([1000], DType::F32)?;
    /// assert!(engine.memory_report().contains("train.rs:7"));
    /// # Ok::<(), nnscript_engine::Error>(())
    /// ```
    pub fn set_origin(&self, origin: Origin) {
        self.0.device.origin.set(origin);
    }

    /// The tag that new buffers get.
    pub fn origin(&self) -> Origin {
        self.0.device.origin.get()
    }

    /// The number that stands for a file in an [`Origin`].
    pub fn file_id(&self, name: &str) -> u32 {
        self.0.device.ledger.borrow_mut().file_id(name)
    }

    /// The name behind a [`file_id`](Self::file_id).
    pub fn file_name(&self, id: u32) -> Option<Rc<str>> {
        self.0.device.ledger.borrow().file_name(id)
    }

    /// Has `should_stop` asked before each run of a plan, which is each batch of `fit`, `evaluate`
    /// and `predict`, and now and then while a plan or a large weight is made. While it says yes,
    /// they fail as [interrupted](crate::ErrorKind::Interrupted).
    pub fn set_interrupt(&self, should_stop: impl Fn() -> bool + 'static) {
        self.0.interrupt.replace(Some(Rc::new(should_stop)));
    }

    /// Has `warn` told of what looks like a mistake but is no error, such as a padding mask that is
    /// dropped. A fit's own warnings go to its callbacks instead.
    pub fn on_warning(&self, warn: impl Fn(&str) + 'static) {
        self.0.on_warning.replace(Some(Rc::new(warn)));
    }

    /// Whether variables and random draws become symbols, as they do in a traced function. A
    /// recording inside one takes them first.
    pub(crate) fn is_tracing(&self) -> bool {
        self.0.tracing.get() && self.0.recording.borrow().is_none()
    }

    /// Whether an assignment becomes a step of the function that is being traced.
    pub(crate) fn is_tracing_assignments(&self) -> bool {
        self.is_tracing()
            && self
                .0
                .traced
                .borrow()
                .as_ref()
                .is_some_and(|traced| traced.may_assign)
    }

    /// Runs `body` outside any gradient, recording or trace that is under way, and as a trace of
    /// its own if `tracing`.
    pub(crate) fn suspended<R>(&self, tracing: bool, body: impl FnOnce() -> R) -> R {
        let state = &self.0;
        let traced = || with_flag(&state.tracing, tracing, body);
        let pure = || with_slot(&state.traced, None, traced).0;
        let untaped = || with_slot(&state.tape, None, pure).0;
        with_slot(&state.recording, None, untaped).0
    }
}

impl PartialEq for Engine {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.memory()).finish()
    }
}

/// Runs `body` with `value` in `slot`, and puts back what was there even if `body` panics.
/// Returns the result and what `body` left in the slot.
pub fn with_slot<T, R>(
    slot: &RefCell<Option<T>>,
    value: Option<T>,
    body: impl FnOnce() -> R,
) -> (R, Option<T>) {
    struct Restore<'a, T>(&'a RefCell<Option<T>>, Option<T>);
    impl<T> Drop for Restore<'_, T> {
        fn drop(&mut self) {
            self.0.replace(self.1.take());
        }
    }
    let _restore = Restore(slot, slot.replace(value));
    (body(), slot.take())
}
