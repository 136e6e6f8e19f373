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
    DType, LiveTensor, Memory, Origin, Result, Spec, Tensor, Threads,
    autodiff::Tape,
    backend::{Address, Backend, Work},
    cpu::{Cpu, Isa},
    ledger::{Key, Ledger},
    observe::{Label, Observation, Observer},
    op::Op,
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

pub(crate) struct State {
    pub backend: Box<dyn Backend>,
    ledger: RefCell<Ledger>,
    origin: Cell<Origin>,
    last_id: Cell<u64>,
    pub seed: Cell<u64>,
    interrupt: RefCell<Option<Rc<dyn Fn() -> bool>>>,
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
            interrupt: RefCell::default(),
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
    /// and `predict`. While it says yes, they fail as [interrupted](crate::ErrorKind::Interrupted).
    pub fn set_interrupt(&self, should_stop: impl Fn() -> bool + 'static) {
        self.0.interrupt.replace(Some(Rc::new(should_stop)));
    }

    pub(crate) fn check_interrupt(&self) -> Result<()> {
        let should_stop = self.0.interrupt.borrow().clone();
        ensure!(!should_stop.is_some_and(|should_stop| should_stop()), Interrupted, "interrupted");
        Ok(())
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

    pub(crate) fn is_recording(&self) -> bool {
        self.0.recording.borrow().is_some()
    }

    /// Memory for one tensor, not yet written. One as large as a data set may be on the host.
    pub(crate) fn allocate(&self, spec: Spec) -> Result<Buffer> {
        let host_will_do = spec.bytes() > self.0.backend.capacity() / 8 && self.0.resident.borrow().is_none();
        self.allocate_for(format_args!("a {} tensor of shape {}", spec.dtype, spec.shape), spec, host_will_do)
    }

    /// Memory for kernels to work in.
    pub(crate) fn allocate_workspace(&self, bytes: usize) -> Result<Buffer> {
        let what = "the workspace";
        let spec =
            Spec::new([bytes], DType::U8).map_err(|_| self.0.ledger.borrow().out_of_memory(what, bytes))?;
        let buffer = self.allocate_for(what, spec, false)?;
        buffer.describe(self.origin(), Some("workspace".into()));
        Ok(buffer)
    }

    fn allocate_for(&self, what: impl fmt::Display, spec: Spec, host_will_do: bool) -> Result<Buffer> {
        let (mut ledger, bytes) = (self.0.ledger.borrow_mut(), spec.bytes());
        let on_host = || host_will_do.then(|| self.allocate_on_host(bytes))?;
        let home = match bytes {
            0 => Some(Home::Device(core::ptr::without_provenance_mut(crate::backend::ALIGNMENT))),
            _ if ledger.has_room_for(bytes) => self.allocate_on_device(bytes).or_else(on_host),
            _ => None,
        };
        let home = Cell::new(home.ok_or_else(|| ledger.out_of_memory(what, bytes))?);
        self.tell(Observation::Held(self.origin(), bytes as isize));
        Ok(Buffer { engine: self.clone(), key: ledger.enter(spec, self.origin()), home, bytes })
    }

    /// Makes room, if it must and can, by moving data to the host, largest first.
    fn allocate_on_device(&self, bytes: usize) -> Option<Home> {
        let backend = &self.0.backend;
        loop {
            if let Some(address) = backend.allocate(bytes) {
                return Some(Home::Device(address));
            }
            let largest = self
                .movable()
                .into_iter()
                .filter(|_| bytes <= backend.capacity())
                .max_by_key(|data| data.bytes)?;
            largest.move_to(self.allocate_on_host(largest.bytes)?).ok()?;
        }
    }

    fn allocate_on_host(&self, bytes: usize) -> Option<Home> {
        let free = self.0.heap_probe.get().and_then(|probe| probe());
        self.0.backend.allocate_on_host(bytes, free).map(Home::Host)
    }

    /// The data on the device that could move to the host, each buffer once.
    fn movable(&self) -> Vec<Rc<Buffer>> {
        const WORTH_MOVING: usize = 1 << 20;
        let mut movable: Vec<Rc<Buffer>> = Vec::new();
        for data in self.0.streamable.borrow().iter().filter_map(Weak::upgrade) {
            if !data.is_on_host()
                && data.bytes >= WORTH_MOVING
                && !movable.iter().any(|known| Rc::ptr_eq(known, &data))
            {
                movable.push(data);
            }
        }
        movable
    }

    /// What can still be allocated, where that is known and is less than `wanted`, and what sets that bound.
    #[cfg(feature = "nn")]
    pub(crate) fn room_below(&self, wanted: usize) -> Option<(usize, String)> {
        /// Asking the system takes longer than a small fit, and it never has less than this to give.
        const WORTH_ASKING: usize = 1 << 26;
        let Memory { bytes: held, limit_bytes, .. } = self.memory();
        let limit = limit_bytes.map(|limit| {
            (limit.saturating_sub(held), alloc::format!("under the {} limit", crate::Bytes(limit)))
        });
        let machine = match self.0.backend.free_bytes() {
            Some(free) => Some((
                self.movable().iter().fold(free, |free, data| free + data.bytes),
                "on the device".into(),
            )),
            None => self
                .0
                .heap_probe
                .get()
                .filter(|_| wanted > WORTH_ASKING)
                .and_then(|probe| probe())
                .map(|free| (free, "on this machine".into())),
        };
        limit.into_iter().chain(machine).min_by_key(|&(free, _)| free).filter(|&(free, _)| free < wanted)
    }

    /// A table of the lines that hold the most, to follow a message.
    #[cfg(feature = "nn")]
    pub(crate) fn largest_holders(&self) -> String {
        self.0.ledger.borrow().largest_holders()
    }

    /// Adds `op` to a model's graph, records it, or runs it, as the inputs and the moment demand.
    pub(crate) fn apply_all(&self, op: impl Into<Op>, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let op = op.into();
        inputs.iter().try_for_each(|input| self.check_owns(input.engine()))?;
        #[cfg(feature = "nn")]
        if inputs.iter().any(|input| input.is_symbolic()) {
            return crate::nn::symbol::apply_op(op, inputs);
        }
        let input_specs: Vec<Spec> = inputs.iter().map(|input| input.spec()).collect();
        let specs = op.outputs(&input_specs)?;
        let outputs = if let Op::Reshape(_) = op {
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
        let addresses =
            inputs.iter().map(|input| Ok(input.buffer()?.address())).collect::<Result<Vec<_>>>()?;
        let (kernel, label) =
            (self.0.backend.prepare(&work), self.is_observed().then(|| Label::new(&work, self.scope())));
        // SAFETY: the inputs match `work`, whose one output overwrites the first. A formula needs no scratch.
        self.timed(label.as_ref(), || unsafe {
            kernel.run(&addresses, &addresses[..1], core::ptr::null_mut())
        })?;
        target.describe(self.origin(), None);
        Ok(Tensor::new(self, specs[0], Storage::Buffer(target.clone())))
    }

    pub(crate) fn run(&self, work: &Work, inputs: &[&Tensor], specs: &[Spec]) -> Result<Vec<Tensor>> {
        let inputs = inputs.iter().map(|input| input.buffer()).collect::<Result<Vec<_>>>()?;
        let buffers = specs.iter().map(|&spec| self.allocate(spec)).collect::<Result<Vec<_>>>()?;
        if buffers.iter().any(|buffer| buffer.bytes > 0) {
            let kernel = self.0.backend.prepare(work);
            let scratch = Some(kernel.scratch_bytes()).filter(|&bytes| bytes > 0);
            let scratch = scratch.map(|bytes| self.allocate_workspace(bytes)).transpose()?;
            let scratch_address = scratch.as_ref().map_or(core::ptr::null_mut(), Buffer::address);
            let inputs: Vec<Address> = inputs.iter().map(|buffer| buffer.address()).collect();
            let outputs: Vec<Address> = buffers.iter().map(Buffer::address).collect();
            let label = self.is_observed().then(|| Label::new(work, self.scope()));
            // SAFETY: the inputs are alive and match `work`; the outputs and scratch were just made for it.
            self.timed(label.as_ref(), || unsafe { kernel.run(&inputs, &outputs, scratch_address) })?;
        }
        let tensors = buffers.into_iter().zip(specs);
        Ok(tensors.map(|(buffer, &spec)| Tensor::new(self, spec, Storage::Buffer(Rc::new(buffer)))).collect())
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

/// Device memory with one entry in the ledger. Dropping it gives the memory back.
pub(crate) struct Buffer {
    engine: Engine,
    key: Key,
    home: Cell<Home>,
    pub bytes: usize,
}

#[derive(Clone, Copy)]
enum Home {
    Device(Address),
    /// The memory of a device's host, from which kernels read just the rows that they need.
    Host(Address),
}

impl Home {
    fn address(self) -> Address {
        let (Self::Device(address) | Self::Host(address)) = self;
        address
    }
}

impl Buffer {
    /// Where it is until the engine next allocates.
    pub fn address(&self) -> Address {
        self.home.get().address()
    }

    fn is_on_host(&self) -> bool {
        matches!(self.home.get(), Home::Host(_))
    }

    /// Brings it from the host, if it is there. The error calls it `what`.
    pub fn keep_on_device(&self, what: impl fmt::Display) -> Result<()> {
        if !self.is_on_host() {
            return Ok(());
        }
        let home = self.engine.allocate_on_device(self.bytes);
        self.move_to(home.ok_or_else(|| self.engine.0.ledger.borrow().out_of_memory(what, self.bytes))?)
    }

    /// Takes over `home`, which was just allocated with this buffer's size.
    fn move_to(&self, home: Home) -> Result<()> {
        let backend = &self.engine.0.backend;
        // SAFETY: both homes have that size, and the one that is freed is forgotten.
        unsafe {
            let copied = backend.copy(self.address(), home.address(), self.bytes);
            backend.free(if copied.is_ok() { self.home.replace(home) } else { home }.address(), self.bytes);
            copied
        }
    }

    pub fn describe(&self, origin: Origin, label: Option<Rc<str>>) {
        let before = self.engine.0.ledger.borrow_mut().describe(self.key, origin, label);
        if before != origin {
            self.engine.tell(Observation::Held(before, -(self.bytes as isize)));
            self.engine.tell(Observation::Held(origin, self.bytes as isize));
        }
    }

    /// The address of `bytes` bytes at `offset`. Callers have checked the range, so a miss is a bug.
    fn range(&self, offset: usize, bytes: usize) -> Address {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset);
        self.address().wrapping_add(offset)
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: `range` keeps the copy inside the buffer.
        unsafe { self.engine.0.backend.upload(bytes, self.range(offset, bytes.len())) }
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: `range` keeps the copy inside the buffer, and a buffer is written before it is shared.
        unsafe { self.engine.0.backend.download(self.range(offset, bytes.len()), bytes) }
    }

    pub fn copy_from(&self, offset: usize, source: &Self, source_offset: usize, bytes: usize) -> Result<()> {
        assert!(self.key != source.key);
        // SAFETY: `range` keeps the copy inside both buffers, which are distinct.
        unsafe {
            self.engine.0.backend.copy(source.range(source_offset, bytes), self.range(offset, bytes), bytes)
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: the buffer came from this backend and has no other owner.
            unsafe { self.engine.0.backend.free(self.address(), self.bytes) };
        }
        let origin = self.engine.0.ledger.borrow_mut().remove(self.key);
        self.engine.tell(Observation::Held(origin, -(self.bytes as isize)));
    }
}
