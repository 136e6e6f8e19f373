//! The operations that a gradient will have to go back through.

use alloc::{
    boxed::Box,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    vec::Vec,
};

use crate::{
    op::Op,
    tensor::{EngineExt, Tensor},
};

#[derive(Default)]
pub(crate) struct Tape {
    /// The ids of the tensors that depend on a source.
    pub tracked: BTreeSet<u64>,
    /// For each variable among the sources, by its identity, the ids of the values read from it.
    /// There are several if it is assigned between reads.
    pub reads: BTreeMap<usize, Vec<u64>>,
    pub entries: Vec<Entry>,
    /// The tape of the gradient that this one is nested in. It notes this one's backward pass too.
    pub outer: Option<Box<Tape>>,
    /// Whether a gradient has been taken inside this one.
    pub has_nested: bool,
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
        if let Some(outer) = &mut self.outer {
            outer.note(op.clone(), inputs, outputs);
        }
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

    /// Notes that the tensor `id` was read from a variable.
    pub fn note_read(&mut self, variable: usize, id: u64) {
        if let Some(outer) = &mut self.outer {
            outer.note_read(variable, id);
        }
        if let Some(reads) = self.reads.get_mut(&variable)
            && !reads.contains(&id)
        {
            reads.push(id);
            self.tracked.insert(id);
        }
    }

    /// Whether it or an outer tape follows `tensor`.
    pub fn tracks(&self, tensor: &Tensor) -> bool {
        self.tracked.contains(&tensor.id())
            || self
                .outer
                .as_ref()
                .is_some_and(|outer| outer.tracks(tensor))
    }
}
