//! Running a scan: the plan of one step, many times.

use alloc::{boxed::Box, rc::Rc, vec, vec::Vec};
use core::cell::RefCell;

use super::operation::Scan;
use crate::{
    backend::{ALIGNMENT, Address, Kernel},
    device::Device,
    error::Result,
    plan::{Plan, PlanOptions},
    tensor::{
        Engine,
        record::recording::{Purpose, record_for},
    },
};

impl Scan {
    pub(super) fn prepare(&self, engine: &Engine) -> Result<Box<dyn Kernel>> {
        let types = Vec::from_iter(
            self.program.values[..self.program.inputs]
                .iter()
                .map(|input| input.ty.clone()),
        );
        let mut program = record_for(Purpose::Plan, engine, &types, |inputs| {
            self.step(engine, inputs)
        })?;
        program.shard = self.program.shard.clone();
        let plan = Plan::new(engine, program, PlanOptions::default())?;

        let mut slots = Vec::new();
        let mut end = 0;
        for ty in &types[..self.carries + self.sequences] {
            let bytes = ty.spec().bytes();
            slots.push(Slot { offset: end, bytes });
            end = end.saturating_add(bytes.next_multiple_of(ALIGNMENT));
        }
        Ok(Box::new(Loop {
            device: engine.device().clone(),
            slots,
            arena: end,
            scratch_bytes: end.saturating_add(plan.workspace_bytes()),
            output_bytes: plan.output_specs().map(|spec| spec.bytes()).collect(),
            carries: self.carries,
            steps: self.steps,
            reverse: self.reverse,
            state: RefCell::new((plan, vec![Address::default(); types.len()])),
        }))
    }
}

/// Where the scratch holds a carry, or one step of a sequence.
struct Slot {
    offset: usize,
    bytes: usize,
}

/// Runs the plan of one step many times. Kernels need aligned operands, so each step is copied in
/// and out.
struct Loop {
    device: Rc<Device>,
    slots: Vec<Slot>,
    /// Where the step's arena starts in the scratch.
    arena: usize,
    scratch_bytes: usize,
    output_bytes: Vec<usize>,
    carries: usize,
    steps: usize,
    reverse: bool,
    /// The plan, and the addresses of its inputs.
    state: RefCell<(Plan, Vec<Address>)>,
}

impl Kernel for Loop {
    fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }

    unsafe fn run(&self, inputs: &[Address], outputs: &[Address], scratch: Address) -> Result<()> {
        let (plan, addresses) = &mut *self.state.borrow_mut();
        addresses.copy_from_slice(inputs);
        for (address, slot) in addresses.iter_mut().zip(&self.slots) {
            *address = scratch.wrapping_add(slot.offset);
        }
        // SAFETY: each copy below is of one carry or one step, between a slot or an output of the
        // plan, which have that size, and an operand that holds one such or `steps` of them. The
        // slots, the arena and the operands do not overlap.
        let copy = |from, to, bytes| unsafe { self.device.copy(from, to, bytes) };

        for (carry, slot) in self.slots[..self.carries].iter().enumerate() {
            copy(inputs[carry], addresses[carry], slot.bytes)?;
        }
        for step in 0..self.steps {
            let time = if self.reverse {
                self.steps - 1 - step
            } else {
                step
            };
            for (input, slot) in self.slots.iter().enumerate().skip(self.carries) {
                copy(
                    inputs[input].wrapping_add(time * slot.bytes),
                    addresses[input],
                    slot.bytes,
                )?;
            }
            // SAFETY: the slots were just filled, the other inputs are the operation's own, and the
            // arena is the aligned rest of the scratch.
            let results = unsafe { plan.run_nested(addresses, scratch.wrapping_add(self.arena)) }?;
            for (output, (result, &bytes)) in results.zip(&self.output_bytes).enumerate() {
                let target = if output >= self.carries {
                    outputs[output].wrapping_add(time * bytes)
                } else if step + 1 < self.steps {
                    addresses[output]
                } else {
                    outputs[output]
                };
                copy(result, target, bytes)?;
            }
        }
        Ok(())
    }
}
