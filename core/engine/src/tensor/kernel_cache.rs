//! The kernels of the latest eager elementwise operations. On a small tensor, preparing one takes longer than running it.

use alloc::{rc::Rc, vec::Vec};
use core::cell::RefCell;

use crate::{
    backend::Kernel,
    op::{Elementwise, Function},
    shape::Spec,
};

/// Enough for the body of a loop. A microcontroller has no heap to spare.
const CAPACITY: usize = if cfg!(target_os = "none") { 0 } else { 16 };

/// All that an elementwise kernel depends on.
#[derive(PartialEq)]
pub(super) struct Key {
    function: Function,
    /// By their bits, so that zero is not taken for minus zero.
    literals: [Option<(u64, bool)>; 3],
    inputs: [Option<Spec>; 3],
}

impl Key {
    pub fn new(op: &Elementwise, mut inputs: impl Iterator<Item = Spec>) -> Self {
        Self {
            function: op.function,
            literals: op
                .literals
                .map(|literal| literal.map(|literal| (literal.value.to_bits(), literal.integer))),
            inputs: core::array::from_fn(|_| inputs.next()),
        }
    }
}

/// It holds no tensor, since a kernel is told of its operands only when it runs.
#[derive(Default)]
pub(crate) struct KernelCache(RefCell<Vec<(Key, Rc<dyn Kernel>)>>);

impl KernelCache {
    /// The kernel for `key`. If it has to be made, it replaces the oldest.
    pub(super) fn get(&self, key: Key, make: impl FnOnce() -> Rc<dyn Kernel>) -> Rc<dyn Kernel> {
        if CAPACITY == 0 {
            return make();
        }
        if let Some((_, kernel)) = self.0.borrow().iter().rfind(|(known, _)| *known == key) {
            return kernel.clone();
        }
        let kernel = make();
        let mut entries = self.0.borrow_mut();
        if entries.len() == CAPACITY {
            entries.remove(0);
        }
        entries.push((key, kernel.clone()));
        kernel
    }
}
