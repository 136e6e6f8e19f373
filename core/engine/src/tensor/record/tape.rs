//! The operations that a gradient will have to go back through.

use alloc::{collections::BTreeSet, rc::Rc, vec::Vec};

use crate::{
    op::Op,
    tensor::{EngineExt, Tensor},
};

#[derive(Default)]
pub(crate) struct Tape {
    /// The ids of the tensors that depend on a variable.
    pub tracked: BTreeSet<u64>,
    pub entries: Vec<Entry>,
}

pub(crate) struct Entry {
    pub op: Op,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    /// That of the scope which it was asked for in.
    pub name: Option<Rc<str>>,
}

impl Tape {
    pub fn note(&mut self, op: Op, inputs: &[&Tensor], outputs: &[Tensor]) {
        let mut floats = outputs
            .iter()
            .filter(|output| output.dtype().is_float())
            .peekable();
        if floats.peek().is_some()
            && inputs
                .iter()
                .any(|input| self.tracked.contains(&input.id()))
        {
            self.tracked.extend(floats.map(Tensor::id));
            self.entries.push(Entry {
                op,
                inputs: inputs.iter().copied().cloned().collect(),
                outputs: outputs.into(),
                name: outputs[0].engine().scope().name,
            });
        }
    }
}
