//! How a back end has several of a plan's launches run as one kernel.

use alloc::{boxed::Box, vec::Vec};
use core::ops::Range;

use super::{Kernel, Work};

/// A launch of a plan, with the memory that it uses.
pub struct Dataflow<'a> {
    /// What it does.
    pub work: &'a Work,
    /// The memory of each input. All the values of one variable have the same number.
    pub inputs: &'a [usize],
    /// The memory of each output.
    pub outputs: &'a [usize],
    /// Whether an output is a variable's new value.
    pub assigns: bool,
}

/// The order in which a plan's launches run, and which of them run together.
pub struct Grouping {
    /// Each launch once. Two that use the same memory keep their order, unless both only read it.
    pub order: Vec<usize>,
    /// Earliest first.
    pub groups: Vec<Group>,
}

/// Launches that are one kernel. All their operands are alive throughout it, and none is overwritten unless it is a
/// variable.
pub struct Group {
    /// Where they are in the order.
    pub members: Range<usize>,
    /// Makes the kernel.
    pub prepare: PrepareGroup,
}

/// Takes the members' work, which by then says what is overwritten. The kernel's inputs are those of each member in
/// turn, and so are its outputs.
pub type PrepareGroup = Box<dyn FnOnce(&[&Work]) -> Box<dyn Kernel>>;

impl Grouping {
    /// Each of `count` launches on its own, in turn.
    pub fn none(count: usize) -> Self {
        Self {
            order: (0..count).collect(),
            groups: Vec::new(),
        }
    }
}
