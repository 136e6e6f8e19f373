//! The engine: one device, the buffers on it, and the route that every operation takes.

use alloc::{
    boxed::Box,
    rc::{Rc, Weak},
    string::String,
    vec::Vec,
};
use core::{
    cell::{Cell, RefCell},
    fmt,
};

use crate::{
    LiveTensor, Memory, Origin, Result, Spec, Tensor, Threads,
    autodiff::Tape,
    backend::{Address, Backend, Work},
    buffer::Buffer,
    cpu::{Cpu, Isa},
    ledger::Ledger,
    observe::{Label, Observer},
    op::{Execution, Op},
    order::TryVec,
    plan::Recording,
    ranks::Team,
    scope::Scope,
    tensor::Storage,
};

/// One device and the account of everything allocated on it.
///
/// An `Engine` is a cheap handle that stays on its thread. Engines share nothing, and one is gone
/// once its handles and tensors are.
#[derive(Clone)]
pub struct Engine(pub(crate) Rc<State>);

/// Says how much the host has free.
type HeapProbe = fn() -> Option<usize>;

type Warn = dyn Fn(&str);

pub(crate) struct State {
    pub backend: Box<dyn Backend>,
    pub ledger: RefCell<Ledger>,
    origin: Cell<Origin>,
    last_id: Cell<u64>,
    pub seed: Cell<u64>,
    /// See [`Engine::while_busy`].
    is_busy: Cell<bool>,
    interrupt: RefCell<Option<Rc<dyn Fn() -> bool>>>,
    on_warning: RefCell<Option<Rc<Warn>>>,
    pub observer: RefCell<Option<Rc<Observer>>>,
    pub team: RefCell<Option<Rc<Team>>>,
    pub heap_probe: Cell<Option<HeapProbe>>,
    /// Present only inside a layer, a backward pass or an update.
    pub scope: RefCell<Option<Scope>>,
    /// The data of the calls under way, which moves to the host if the device runs out of room.
    pub streamable: RefCell<Vec<Weak<Buffer>>>,
    /// Present only while a plan's variables are made, which must be on the device.
    pub resident: RefCell<Option<()>>,
    /// Present only inside `value_and_grad`.
    pub tape: RefCell<Option<Tape>>,
    /// Present only inside `Plan::record`.
    pub recording: RefCell<Option<Recording>>,
    /// Present only while a custom layer or loss is called to be recorded.
    #[cfg(feature = "nn")]
    pub tracing: RefCell<Option<()>>,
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
            backend,
            ledger: RefCell::default(),
            origin: Cell::default(),
            last_id: Cell::default(),
            seed: Cell::default(),
            is_busy: Cell::default(),
            interrupt: RefCell::default(),
            on_warning: RefCell::default(),
            observer: RefCell::default(),
            team: RefCell::default(),
            heap_probe: Cell::default(),
            scope: RefCell::default(),
            streamable: RefCell::default(),
            resident: RefCell::default(),
            tape: RefCell::default(),
            recording: RefCell::default(),
            #[cfg(feature = "nn")]
            tracing: RefCell::default(),
        }))
    }

    /// What is alive now, and the peak so far.
    pub fn memory(&self) -> Memory {
        self.0.ledger.borrow().memory
    }

    /// Starts the peak again from what is alive now.
    pub fn reset_peak(&self) {
        let memory = &mut self.0.ledger.borrow_mut().memory;
        memory.peak_bytes = memory.bytes;
    }

    /// Makes any allocation that would take the total past `bytes` fail with an error that names
    /// the largest holders.
    pub fn set_memory_limit(&self, bytes: Option<usize>) {
        self.0.ledger.borrow_mut().memory.limit_bytes = bytes;
    }

    /// Every buffer that is alive.
    pub fn live_tensors(&self) -> Vec<LiveTensor> {
        self.0.ledger.borrow().live()
    }

    /// What is alive as a table, grouped by origin, largest first.
    pub fn memory_report(&self) -> String {
        self.0.ledger.borrow().report()
    }

    /// Tags the buffers made from now on.
    ///
    /// ```
    /// # use nnscript_core::{DType, Engine, Origin};
    /// let engine = Engine::cpu();
    /// engine.set_origin(Origin { file: engine.file_id("train.rs"), line: 7 });
    /// let kept = engine.zeros([1000], DType::F32)?;
    /// assert!(engine.memory_report().contains("train.rs:7"));
    /// # Ok::<(), nnscript_core::Error>(())
    /// ```
    pub fn set_origin(&self, origin: Origin) {
        self.0.origin.set(origin);
    }

    /// The tag that new buffers get.
    pub fn origin(&self) -> Origin {
        self.0.origin.get()
    }

    /// The number that stands for a file in an [`Origin`].
    pub fn file_id(&self, name: &str) -> u32 {
        self.0.ledger.borrow_mut().file_id(name)
    }

    /// The name behind a [`file_id`](Self::file_id).
    pub fn file_name(&self, id: u32) -> Option<Rc<str>> {
        self.0.ledger.borrow().file_name(id)
    }

    /// Has `should_stop` asked before each run of a plan, which is each batch of `fit`, `evaluate`
    /// and `predict`, and now and then while a plan or a large weight is made. While it says yes,
    /// they fail as [interrupted](crate::ErrorKind::Interrupted).
    pub fn set_interrupt(&self, should_stop: impl Fn() -> bool + 'static) {
        self.0.interrupt.replace(Some(Rc::new(should_stop)));
    }

    pub(crate) fn check_interrupt(&self) -> Result<()> {
        let should_stop = self.0.interrupt.borrow().clone();
        ensure!(!should_stop.is_some_and(|should_stop| should_stop()), Interrupted, "interrupted");
        Ok(())
    }

    /// Has `warn` told of what looks like a mistake but is no error, such as a layer that drops a
    /// padding mask. A fit's own warnings go to its callbacks instead.
    pub fn on_warning(&self, warn: impl Fn(&str) + 'static) {
        self.0.on_warning.replace(Some(Rc::new(warn)));
    }

    #[cfg(feature = "nn")]
    pub(crate) fn warn(&self, message: fmt::Arguments) {
        let warn = self.0.on_warning.borrow().clone();
        if let Some(warn) = warn {
            warn(&alloc::fmt::format(message));
        }
    }

    pub(crate) fn new_id(&self) -> u64 {
        self.0.last_id.update(|id| id + 1);
        self.0.last_id.get()
    }

    pub(crate) fn check_owns(&self, other: &Self) -> Result<()> {
        ensure!(self == other, Argument, "this tensor belongs to another engine";
            "copy its values across with to_vec and Engine::tensor");
        Ok(())
    }

    /// Runs `body`, which holds raw addresses and may call the host: its threads, its ranks or its observer.
    /// Meanwhile nothing can allocate, read, write or replace the engine's memory, so the addresses stay valid.
    pub(crate) fn while_busy<R>(&self, body: impl FnOnce() -> R) -> R {
        /// The host may panic.
        struct Restore<'a>(&'a Cell<bool>, bool);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.set(self.1);
            }
        }
        let _restore = Restore(&self.0.is_busy, self.0.is_busy.replace(true));
        body()
    }

    pub(crate) fn check_idle(&self) -> Result<()> {
        ensure!(!self.0.is_busy.get(), Argument, "the engine cannot be used while it is running an operation";
            "Threads::broadcast and Ranks::sum must leave its tensors and variables alone; use another engine there");
        Ok(())
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.0.recording.borrow().is_some()
    }

    /// Whether operations are being noted for a gradient, a plan or a custom layer, which a write in place would escape.
    pub(crate) fn is_following_operations(&self) -> bool {
        #[cfg(feature = "nn")]
        if self.0.tracing.borrow().is_some() {
            return true;
        }
        self.is_recording() || self.0.tape.borrow().is_some()
    }

    /// Adds `op` to a model's graph, records it, or runs it, as the inputs and the moment demand.
    pub(crate) fn apply_all(&self, op: impl Into<Op>, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.route(op.into(), inputs)
    }

    fn route(&self, op: Op, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        inputs.iter().try_for_each(|input| self.check_owns(input.engine()))?;
        #[cfg(feature = "nn")]
        if inputs.iter().any(|input| input.is_symbolic()) {
            return crate::nn::symbol::apply_op(op, inputs);
        }
        let input_specs: Vec<Spec> = inputs.iter().map(|input| input.spec()).collect();
        let specs = op.outputs(&input_specs)?;
        if self.0.recording.borrow().as_ref().is_some_and(Recording::is_at_milestone) {
            self.check_interrupt()?;
        }
        let outputs = if op.signature().execution == Execution::View {
            alloc::vec![Tensor::new(self, specs[0], inputs[0].storage().clone())]
        } else if let Some(recording) = self.0.recording.borrow_mut().as_mut() {
            recording.push(self, op.clone(), inputs, &specs)?
        } else {
            self.run(&Work::single(&op, &input_specs, &specs), inputs, &specs)?
        };
        if let Some(tape) = self.0.tape.borrow_mut().as_mut() {
            tape.note(op, inputs, &outputs);
            return Ok(outputs);
        }
        #[cfg(feature = "nn")]
        let outputs = crate::nn::lineage::of_op(op, inputs, outputs);
        Ok(outputs)
    }

    /// [`apply_all`](Self::apply_all), keeping the first output.
    pub(crate) fn apply(&self, op: impl Into<Op>, inputs: &[&Tensor]) -> Result<Tensor> {
        Ok(self.apply_all(op, inputs)?.swap_remove(0))
    }

    /// Runs an elementwise `op` into the memory of its first input, which nothing else shares.
    pub(crate) fn run_in_place(&self, op: &Op, inputs: &[&Tensor]) -> Result<Tensor> {
        let specs: Vec<Spec> = inputs.iter().map(|input| input.spec()).collect();
        let (mut work, target) = (Work::single(op, &specs, &specs[..1]), inputs[0].buffer()?);
        if let Work::Formula(formula) = &mut work {
            formula.outputs[0].overwrites = Some(0);
        }
        // SAFETY: the inputs match `work`, whose one output overwrites the first.
        unsafe { self.launch(&work, inputs, core::slice::from_ref(target)) }?;
        target.describe(self.origin(), None);
        Ok(Tensor::new(self, specs[0], Storage::Buffer(target.clone())))
    }

    pub(crate) fn run(&self, work: &Work, inputs: &[&Tensor], specs: &[Spec]) -> Result<Vec<Tensor>> {
        inputs.iter().try_for_each(|input| input.buffer().map(drop))?;
        let buffers = specs.iter().map(|&spec| self.allocate(spec).map(Rc::new)).try_vec()?;
        if buffers.iter().any(|buffer| buffer.bytes > 0) {
            // SAFETY: the inputs match `work`, and the outputs were just made for it.
            unsafe { self.launch(work, inputs, &buffers) }?;
        }
        let tensors = buffers.into_iter().zip(specs);
        Ok(tensors.map(|(buffer, &spec)| Tensor::new(self, spec, Storage::Buffer(buffer))).collect())
    }

    /// # Safety
    /// The operands are as `work` describes them, and no tensor that is still in use can see the outputs.
    unsafe fn launch(&self, work: &Work, inputs: &[&Tensor], outputs: &[Rc<Buffer>]) -> Result<()> {
        self.check_idle()?;
        let kernel = self.0.backend.prepare(work);
        let scratch = Some(kernel.scratch_bytes()).filter(|&bytes| bytes > 0);
        let scratch = scratch.map(|bytes| self.allocate_workspace(bytes)).transpose()?;
        // Only now, since allocating may move a buffer.
        let mut addresses: Vec<Address> = Vec::with_capacity(inputs.len() + outputs.len());
        for input in inputs {
            addresses.push(input.buffer()?.address());
        }
        addresses.extend(outputs.iter().map(|buffer| buffer.address()));
        let (inputs, outputs) = addresses.split_at(inputs.len());
        let scratch_address = scratch.as_ref().map_or(core::ptr::null_mut(), Buffer::address);
        let label = self.is_observed().then(|| Label::new(work, self.scope()));
        // SAFETY: the caller's promise, and the scratch was just made for the kernel.
        let run = || unsafe { kernel.run(inputs, outputs, scratch_address) };
        self.while_busy(|| self.timed(label.as_ref(), run))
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
pub(crate) fn with_slot<T, R>(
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
