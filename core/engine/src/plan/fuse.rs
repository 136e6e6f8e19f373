//! Joining operations into launches: a chain of elementwise operations becomes one pass, and the
//! matmul or convolution that feeds it hands over its result tile by tile.
//!
//! One rule does it all. Going backwards, a node joins the launch that first uses its result if
//! that launch reads it position for position. A node only ever moves later, and never past a
//! use, so the order stays valid.

use alloc::{vec, vec::Vec};

use crate::{
    backend::{Fusion, Load, OpCall, Store, Term, Work},
    dtype::DType,
    program::{Node, Program, Source},
};

/// Work for the backend, with the values that it reads and writes.
#[derive(Clone)]
pub(super) struct Launch {
    pub work: Work,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    /// The node that it is known by: its call, or else its last.
    pub node: usize,
    /// It makes again what an earlier launch made.
    pub is_repeat: bool,
}

impl Launch {
    /// The inputs of its operation, and those of its fusion.
    pub fn split_inputs(&self) -> (&[usize], &[usize]) {
        let of_call = self.work.call().map_or(0, |call| call.inputs.len());
        self.inputs.split_at(of_call)
    }

    /// Whether it reads `value` only at the position that it is writing.
    pub fn reads_in_step(&self, value: usize) -> bool {
        let Some(fusion) = self.work.fusion() else {
            return false;
        };
        let (of_call, of_fusion) = self.split_inputs();
        let mut loads = of_fusion.iter().zip(&fusion.inputs);
        !of_call.contains(&value)
            && loads.all(|(&input, load)| input != value || load.spec.shape.size() == fusion.len)
    }
}

/// The nodes of one launch.
#[derive(Default)]
struct Group {
    /// The operation that is not elementwise, if any.
    call: Option<usize>,
    /// The elementwise nodes, last first.
    members: Vec<usize>,
    /// Upper bounds on the size of its fusion.
    terms: usize,
    outputs: usize,
    /// Whether more nodes may join: the group is elementwise, and does not work on integers.
    accepts_more: bool,
}

/// Who reads a value, as far as the backward walk has seen. Later groups have lower numbers.
#[derive(Clone, Copy, Default)]
struct Readers {
    first: Option<usize>,
    /// The first group reads it only position for position.
    in_step: bool,
    /// It is needed beyond the first group.
    escapes: bool,
}

pub(super) fn fuse(program: &Program, order: &[usize]) -> Vec<Launch> {
    let mut groups: Vec<Group> = Vec::new();
    let mut readers: Vec<_> = program
        .values
        .iter()
        .map(|value| Readers {
            escapes: value.assigned_to.is_some(),
            ..Readers::default()
        })
        .collect();
    program
        .outputs
        .iter()
        .for_each(|output| readers[output.value].escapes = true);
    let mut writers = vec![None; program.variables.len()];

    for &index in order.iter().rev() {
        let node = &program.nodes[index];
        let elementwise = node.op.is_elementwise();
        let result = program.values[node.outputs.start].ty.spec();
        let may_be_integer = elementwise && !result.dtype.is_float();
        let integer = may_be_integer
            && Fusion::needs_integers(&node.op, &program.input_specs(node), result.dtype);
        let Readers {
            first,
            in_step,
            escapes,
        } = readers[node.outputs.start];
        // Its operands are new terms; its function takes the place of the load of its result.
        let terms = if elementwise {
            node.inputs.len() + Fusion::constants_of(&node.op)
        } else {
            0
        };

        let may_join = |&target: &usize| {
            let group: &Group = &groups[target];
            // A variable must be read before the launch that overwrites it, or in step with it.
            let too_late =
                node.inputs
                    .iter()
                    .any(|input| match program.values[input.value].source {
                        Source::Variable(variable) => {
                            writers[variable] >= Some(target + usize::from(elementwise))
                        }
                        _ => false,
                    });
            (group.accepts_more && in_step && !too_late && !integer)
                && (elementwise || node.op.has_epilogue() && group.call.is_none())
                // Terms are `f32`, so only these types pass between them unrounded.
                && matches!(result.dtype, DType::F32 | DType::Bool)
                && group.terms + terms <= Fusion::MAX_TERMS
                && group.outputs + usize::from(escapes) <= Fusion::MAX_OUTPUTS
        };
        let joined = first.filter(may_join);
        let target = joined.unwrap_or_else(|| {
            groups.push(Group {
                accepts_more: elementwise && !integer,
                terms: 1,
                ..Group::default()
            });
            groups.len() - 1
        });
        let group = &mut groups[target];
        if elementwise {
            group.members.push(index)
        } else {
            group.call = Some(index)
        }
        readers[node.outputs.start].escapes |= joined.is_none();
        group.outputs += usize::from(readers[node.outputs.start].escapes);
        group.terms += terms;

        for output in node.outputs.clone() {
            if let Some(variable) = program.values[output].assigned_to {
                writers[variable] = Some(target);
            }
        }
        for input in &node.inputs {
            let in_step = elementwise && input.sizes.shape().size() == result.shape.size();
            let seen = &mut readers[input.value];
            seen.escapes |= seen.first.is_some_and(|first| first != target);
            match seen.first {
                Some(first) if first > target => {}
                Some(first) if first == target => seen.in_step &= in_step,
                _ => {
                    seen.first = Some(target);
                    seen.in_step = in_step;
                }
            }
        }
    }
    groups
        .iter()
        .rev()
        .map(|group| launch(program, group, &readers))
        .collect()
}

fn launch(program: &Program, group: &Group, readers: &[Readers]) -> Launch {
    let call = group.call.map(|index| &program.nodes[index]);
    let node = group.call.unwrap_or_else(|| group.members[0]);
    let describe = |node: &Node| {
        let outputs = program.values[node.outputs.clone()]
            .iter()
            .map(|value| value.ty.spec());
        OpCall::new(&node.op, program.input_specs(node), outputs.collect())
    };
    let mut inputs: Vec<usize> = call
        .iter()
        .flat_map(|node| &node.inputs)
        .map(|input| input.value)
        .collect();
    if let Some(call) = call
        && group.members.is_empty()
    {
        let outputs = call.outputs.clone().collect();
        return Launch {
            work: Work::Op(describe(call)),
            inputs,
            outputs,
            node,
            is_repeat: false,
        };
    }

    let first_load = inputs.len();
    let mut fusion = Fusion {
        terms: Vec::with_capacity(group.terms),
        inputs: Vec::with_capacity(group.terms.min(8)),
        ..Fusion::default()
    };
    // The term of each value that is computed here, and of each input.
    let mut computed = Vec::with_capacity(group.members.len() + 1);
    let mut loaded = Vec::with_capacity(group.terms);
    computed.extend(call.map(|node| (node.outputs.start, fusion.push(Term::OpResult))));
    for node in group
        .members
        .iter()
        .rev()
        .map(|&index| &program.nodes[index])
    {
        let shape = program.values[node.outputs.start].ty.shape();
        let specs = program.input_specs(node);
        let mut arguments = [0; 3];
        for ((input, &spec), argument) in node.inputs.iter().zip(&specs).zip(&mut arguments) {
            if let Some(&(_, term)) = computed.iter().find(|&&(value, _)| value == input.value) {
                *argument = term;
                continue;
            }
            let load = Load::new(spec, shape);
            let mut loads = inputs[first_load..].iter().zip(&fusion.inputs);
            if let Some(same) =
                loads.position(|(&value, &other)| value == input.value && other == load)
            {
                *argument = loaded[same];
                continue;
            }
            *argument = fusion.load(load);
            inputs.push(input.value);
            loaded.push(*argument);
        }
        computed.push((
            node.outputs.start,
            fusion.push_op(&node.op, &specs, &arguments[..specs.len()]),
        ));
        fusion.len = shape.size();
    }
    fusion.integer = !group.accepts_more;
    let mut outputs = Vec::with_capacity(group.outputs);
    for &(value, term) in computed
        .iter()
        .filter(|&&(value, _)| readers[value].escapes)
    {
        fusion.outputs.push(Store {
            term,
            dtype: program.values[value].ty.dtype,
            overwrites: None,
        });
        outputs.push(value);
    }
    let work = match call {
        Some(node) => Work::WithEpilogue(describe(node), fusion),
        None => Work::Elementwise(fusion),
    };
    Launch {
        work,
        inputs,
        outputs,
        node,
        is_repeat: false,
    }
}
