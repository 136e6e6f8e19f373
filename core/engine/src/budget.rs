//! What a training loop needs to know its memory before it runs, and to keep within a limit.

use alloc::{
    collections::BTreeSet,
    format,
    rc::{Rc, Weak},
    string::String,
    vec::Vec,
};

pub use crate::plan::PlanOptions;
use crate::{
    device::{Buffer, Bytes},
    error::Result,
    plan::{Outputs, Plan, record_fixed},
    shape::Spec,
    tensor::{Engine, Tensor, Variable},
};

/// Asking the system takes longer than a small fit, and it never has less than this to give.
const WORTH_ASKING: usize = 1 << 26;

pub use crate::gradient::sparse::SparseRows;

/// [`Plan::record`] with ways to save memory.
pub fn plan_with(
    engine: &Engine,
    inputs: &[Spec],
    options: PlanOptions,
    function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Plan> {
    Plan::new(engine, record_fixed(engine, inputs, function)?, options)
}

/// Whether a plan makes some activations twice. One that was given a limit may have met it otherwise.
pub fn recomputes(plan: &Plan) -> bool {
    plan.recomputes
}

/// The variables of a plan, each with whether a run changes it.
pub fn variables(plan: &Plan) -> &[(Variable, bool)] {
    &plan.variables
}

/// Gives them their memory now, rather than at the first run.
pub fn make_variables(plan: &Plan) -> Result<()> {
    plan.make_variables()
}

/// Whether reading a variable, or changing it, would allocate.
pub fn needs_memory(variable: &Variable, to_change: bool) -> bool {
    variable.needs_memory(to_change)
}

/// The bytes of the tensors that some plans have captured, each buffer once.
pub fn constant_bytes<'a>(plans: impl Iterator<Item = &'a Plan>) -> usize {
    let mut counted = BTreeSet::new();
    let buffers = plans
        .flat_map(|plan| &plan.constants)
        .filter_map(|constant| constant.buffer().ok());
    let distinct = buffers.filter(|buffer| counted.insert(Rc::as_ptr(buffer).addr()));
    distinct.fold(0, |total, buffer| total.saturating_add(buffer.bytes))
}

/// Copies one output of a run into the rows of `target` that start at `first_row`.
pub fn write_rows(
    outputs: &Outputs,
    index: usize,
    target: &Variable,
    first_row: usize,
) -> Result<()> {
    outputs.write_rows(index, target, first_row)
}

/// What can still be allocated, where that is known and is less than `wanted`, and a phrase for
/// what sets that bound.
pub fn room_below(engine: &Engine, wanted: usize) -> Option<(usize, String)> {
    let device = engine.device();
    let memory = engine.memory();
    let limit = memory.limit_bytes.map(|limit| {
        (
            limit.saturating_sub(memory.bytes),
            format!("under the {} limit", Bytes(limit)),
        )
    });
    let machine = if let Some(free) = device.backend.free_bytes() {
        let movable: usize = device.movable().iter().map(|data| data.bytes).sum();
        Some((free + movable, "on the device".into()))
    } else {
        let probe = device.heap_probe.get().filter(|_| wanted > WORTH_ASKING);
        probe
            .and_then(|probe| probe())
            .map(|free| (free, "on this machine".into()))
    };
    limit
        .into_iter()
        .chain(machine)
        .min_by_key(|&(free, _)| free)
        .filter(|&(free, _)| free < wanted)
}

/// Has the device give back any freed memory that it has kept for reuse.
pub fn trim(engine: &Engine) {
    engine.device().backend.trim();
}

/// A table of the lines that hold the most, to follow a message.
pub fn largest_holders(engine: &Engine) -> String {
    engine.device().ledger.borrow().largest_holders()
}

/// While this lives, a tensor of data may move to the host if its device runs out of room. Kernels
/// then read just the rows that they need from there.
pub struct Streamable {
    engine: Engine,
    buffer: Weak<Buffer>,
}

impl Streamable {
    /// `None` if the tensor has no values.
    pub fn new(data: &Tensor) -> Option<Self> {
        let buffer = Rc::downgrade(data.buffer().ok()?);
        data.engine()
            .device()
            .streamable
            .borrow_mut()
            .push(buffer.clone());
        Some(Self {
            engine: data.engine().clone(),
            buffer,
        })
    }
}

impl Drop for Streamable {
    fn drop(&mut self) {
        let mut streamable = self.engine.device().streamable.borrow_mut();
        if let Some(index) = streamable.iter().position(|data| data.ptr_eq(&self.buffer)) {
            streamable.swap_remove(index);
        }
    }
}
