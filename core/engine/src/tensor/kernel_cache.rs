//! The kernels of the latest eager elementwise operations. A small one takes longer to prepare than to run.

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

#[cfg(test)]
mod tests {
    use super::CAPACITY;
    use crate::{DType, Engine, error::Result};

    #[test]
    fn operations_that_differ_only_slightly_do_not_share_a_kernel() -> Result<()> {
        let engine = Engine::cpu();
        let ones = engine.ones([2, 2], DType::F32)?;
        for zero in [0.0f32, -0.0] {
            assert_eq!(
                ones.mul(zero)?.to_vec::<f32>()?[0].to_bits(),
                zero.to_bits()
            );
        }

        let whole = ones.astype(DType::I32)?;
        assert_eq!(whole.add(1)?.to_vec::<i32>()?, [2; 4]);
        assert_eq!(whole.add(1.0)?.to_vec::<f32>()?, [2.0; 4]);
        assert_eq!(ones.add(1)?.to_vec::<f32>()?, [2.0; 4]);

        let pair = engine.tensor([2], &[1.0f32, 2.0])?;
        assert_eq!(ones.add(&pair)?.to_vec::<f32>()?, [2.0, 3.0, 2.0, 3.0]);
        assert_eq!(
            ones.add(pair.reshape([2, 1])?)?.to_vec::<f32>()?,
            [2.0, 2.0, 3.0, 3.0]
        );
        Ok(())
    }

    #[test]
    fn only_the_latest_kernels_are_kept_and_no_tensor() -> Result<()> {
        let engine = Engine::cpu();
        for len in 1..3 * CAPACITY {
            engine.ones([len], DType::F32)?.add(1.0)?;
        }
        assert_eq!(engine.0.kernels.0.borrow().len(), CAPACITY);
        assert_eq!(engine.memory().tensors, 0);
        Ok(())
    }
}
