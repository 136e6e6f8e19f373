//! Cutting a program out of symbols.

use alloc::{collections::BTreeMap, vec::Vec};

use super::{Program, Step, Traced, Use};
use crate::{
    collect::{TryVec, sorted_by},
    device::Scope,
    error::Result,
    op::Op,
    shape::{Size, Sizes, TensorType, Unknown},
    tensor::{
        Tensor,
        record::symbol::{Kind, Symbol, SymbolNode, in_order},
    },
};

impl Program<Step> {
    /// The steps that compute `outputs` from `inputs`, all of which are symbols of one engine.
    pub fn between(inputs: &[Tensor], outputs: &[Tensor]) -> Result<Self> {
        Self::of_function(inputs, &[], outputs, &Traced::default())
    }

    /// The same where `inputs` stand in for a function's `arguments`, whose sizes it may have
    /// captured.
    pub fn of_function(
        inputs: &[Tensor],
        arguments: &[Sizes],
        outputs: &[Tensor],
        traced: &Traced,
    ) -> Result<Self> {
        let input_index = |symbol: &Symbol| {
            inputs
                .iter()
                .position(|input| Symbol::of(input).is_some_and(|input| input.is(symbol)))
        };
        let roots = [outputs, &traced.assignments].concat();
        let mut order = in_order(&roots, &|symbol| input_index(symbol).is_some());
        if !traced.assignments.is_empty() {
            // Reads and assignments must keep the order that they were written in.
            let first = order.iter().map(|symbol| symbol.node.id).min().unwrap_or(0);
            order = sorted_by(order, |symbol| (symbol.node.id - first) as usize);
        }
        let mut meanings = Meanings {
            inputs,
            arguments,
            unnamed: Vec::new(),
        };
        for symbol in &order {
            ensure!(
                !matches!(symbol.node.kind, Kind::Input(_)),
                Argument,
                "the model depends on an Input of shape {} that is not among its inputs",
                symbol.node.types[0].sizes;
                "list every Input that the outputs were computed from"
            );
            meanings.learn_from(&symbol.node);
        }

        let mut program = Self::with_inputs(inputs.iter().map(Tensor::ty));
        program.guards = traced.guards.clone();
        program.nodes.reserve_exact(order.len());
        // The first output of each node, by its address.
        let mut firsts = BTreeMap::new();
        let use_of = |program: &mut Self, firsts: &BTreeMap<usize, usize>, tensor: &Tensor| {
            let value = match Symbol::of(tensor) {
                Some(symbol) => {
                    input_index(symbol).unwrap_or_else(|| firsts[&symbol.address()] + symbol.output)
                }
                None => program.add_constant(tensor),
            };
            Use {
                sizes: program.values[value].ty.sizes.clone(),
                ..Use::of(tensor, value)
            }
        };
        for symbol in order {
            let node = &symbol.node;
            let first = match &node.kind {
                Kind::Input(_) => unreachable!("it was refused above"),
                Kind::Read(variable) => program.add_variable(variable),
                Kind::Step(step) => {
                    let mut step = step.clone();
                    step.change_open_sizes(&mut |size| {
                        program.uses_sizes = true;
                        meanings.resolve(size)
                    })?;
                    let types = node
                        .types
                        .iter()
                        .map(|ty| meanings.resolve_type(ty))
                        .try_vec()?;
                    let uses = node
                        .operands
                        .iter()
                        .map(|operand| use_of(&mut program, &firsts, operand))
                        .collect();
                    program.add_node(step, uses, &types, Scope::default()).start
                }
            };
            firsts.insert(symbol.address(), first);
        }
        program.outputs = outputs
            .iter()
            .map(|output| use_of(&mut program, &firsts, output))
            .collect();
        program.values.shrink_to_fit();
        Ok(program)
    }
}

/// What the open sizes among some symbols stand for, in terms of the axes of a program's inputs.
struct Meanings<'a> {
    inputs: &'a [Tensor],
    /// The sizes of what each input stands in for, if anything.
    arguments: &'a [Sizes],
    /// Each bare `OPEN` that has been combined with another size, and that size.
    unnamed: Vec<(Size, Size)>,
}

impl Meanings<'_> {
    /// Notes each bare `OPEN` that `node` lines up with a better known size, as broadcasting does.
    fn learn_from(&mut self, node: &SymbolNode) {
        let lines_up = matches!(
            node.kind,
            Kind::Step(Step::Op(Op::Elementwise(_) | Op::Concatenate(_)) | Step::Call(_))
        );
        if !lines_up || node.operands.len() < 2 {
            return;
        }
        let Some(result) = node.types.first().map(|ty| &ty.sizes) else {
            return;
        };
        // A layer may take operands of other ranks, such as an initial state, without broadcasting
        // them.
        let is_call = matches!(node.kind, Kind::Step(Step::Call(_)));
        for operand in node
            .operands
            .iter()
            .filter(|operand| !is_call || operand.rank() == result.rank())
        {
            for (size, other) in operand.sizes().iter().rev().zip(result.iter().rev()) {
                let is_new =
                    size.is_unnamed() && self.unnamed.iter().all(|(known, _)| *known != size);
                if is_new
                    && other.fixed().is_none()
                    && !result.iter().any(|part| part.mentions(&size))
                {
                    self.unnamed.push((size, other));
                }
            }
        }
    }

    /// `size` as an expression over the inputs' axes.
    fn resolve(&self, size: &Size) -> Result<Size> {
        self.resolve_within(size, self.unnamed.len()).ok_or_else(|| {
            let mut is_bare = false;
            size.for_each_variable(&mut |variable| is_bare |= variable.is_unnamed());
            if is_bare {
                error!(
                    Shape,
                    "a () in a shape could stand for {} open lengths of the model's inputs",
                    self.lengths().count();
                    "take the size from the tensor that has it, as in x.shape[1]"
                )
            } else {
                error!(
                    Shape,
                    "the model uses an open size that cannot be worked out from its inputs";
                    "take sizes from tensors that follow from those inputs, in short expressions"
                )
            }
        })
    }

    /// One bare size may stand for another, so `depth` keeps a circle of them from going on for
    /// ever.
    fn resolve_within(&self, size: &Size, depth: usize) -> Option<Size> {
        size.substitute(&|part| {
            if self
                .inputs
                .iter()
                .any(|input| input.sizes().iter().any(|own| own == *part))
            {
                return Some(part.clone());
            }
            if let Some((own, _)) = self.captured().find(|(_, outer)| outer == part) {
                return Some(own);
            }
            if let Some((_, meaning)) = self
                .unnamed
                .iter()
                .find(|(unnamed, _)| depth > 0 && unnamed == part)
            {
                return self.resolve_within(meaning, depth - 1);
            }
            match part.as_variable()? {
                Unknown::Unnamed {
                    is_first_axis: true,
                } => self.inputs.first()?.sizes().iter().next(),
                // Whichever input a batch size was read from, a model has only its own, unless its
                // first axis was reshaped to be something else.
                Unknown::InputAxis { is_batch: true } => {
                    let batch = self.inputs.first()?.sizes().iter().next()?;
                    self.outer(&batch).as_variable().map(|_| batch)
                }
                Unknown::Unnamed {
                    is_first_axis: false,
                } => {
                    let mut lengths = self.lengths();
                    lengths.next().filter(|first| {
                        lengths.all(|other| self.outer(&other) == self.outer(first))
                    })
                }
                Unknown::Result => Some(part.clone()),
                Unknown::InputAxis { is_batch: false } | Unknown::TooComplex => None,
            }
        })
    }

    /// Each open size of an argument, after that of the input which stands in for it.
    fn captured(&self) -> impl Iterator<Item = (Size, Size)> {
        let pairs = self.inputs.iter().zip(self.arguments);
        pairs
            .flat_map(|(input, argument)| input.sizes().iter().zip(argument.iter()))
            .filter(|(_, outer)| outer.fixed().is_none())
    }

    /// What a size of an input stands in for, or else that size.
    fn outer(&self, size: &Size) -> Size {
        self.captured()
            .find(|(own, _)| own == size)
            .map_or(size.clone(), |(_, outer)| outer)
    }

    /// The open sizes of the inputs' samples.
    fn lengths(&self) -> impl Iterator<Item = Size> {
        let sizes = self
            .inputs
            .iter()
            .flat_map(|input| input.sizes().iter().skip(1));
        sizes.filter(|size| size.nominal().is_none())
    }

    /// A size that no step holds need not be known, so one that cannot be resolved stays as it is.
    fn resolve_type(&self, ty: &TensorType) -> Result<TensorType> {
        if ty.sizes.is_fixed() {
            return Ok(ty.clone());
        }
        let resolved = ty.sizes.iter().map(|size| {
            self.resolve_within(&size, self.unnamed.len())
                .unwrap_or(size)
        });
        Ok(ty.with_sizes(Sizes::new(resolved)?))
    }
}
