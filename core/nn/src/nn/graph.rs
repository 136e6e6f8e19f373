//! The steps between a model's inputs and its outputs, in an order that they can run in.

use alloc::{collections::BTreeMap, rc::Rc, vec, vec::Vec};

use super::{
    Context, Layer,
    sharing::Sharing,
    symbol::{Node, Source, Step, Symbol, close},
};
use crate::{
    OPEN, Result, Shape, Spec, Tensor, Variable,
    order::{TryVec, sorted_by},
};

/// Where a graph starts and stops.
#[derive(Clone)]
pub(super) struct Ends {
    pub inputs: Vec<Symbol>,
    pub outputs: Vec<Symbol>,
    /// The terms of `add_loss`.
    pub losses: Vec<Symbol>,
}

/// Its values are numbered: the inputs, and then each node's outputs.
pub(super) struct Graph {
    pub ends: Ends,
    /// Each with the moment that the walk from the outputs first met it.
    nodes: Vec<(Rc<Node>, usize)>,
    /// The number of each node's first output, by the node's address.
    firsts: BTreeMap<usize, usize>,
    /// For each value, the last node that reads it, after which it is let go.
    last_use: Vec<Option<usize>>,
}

fn symbols(node: &Node) -> impl DoubleEndedIterator<Item = &Symbol> {
    node.sources
        .iter()
        .filter_map(|source| if let Source::Symbol(symbol) = source { Some(symbol) } else { None })
}

fn address(node: &Rc<Node>) -> usize {
    Rc::as_ptr(node).addr()
}

impl Graph {
    pub fn new(ends: &Ends) -> Result<Self> {
        let last_use = vec![None; ends.inputs.len()];
        let mut graph = Self { ends: ends.clone(), nodes: Vec::new(), firsts: BTreeMap::new(), last_use };
        let results = || ends.outputs.iter().chain(&ends.losses);
        // A node comes up twice: when it is met, and with that moment once its sources are done.
        let (mut pending, mut moment) = (Vec::from_iter(results().rev().map(|symbol| (symbol, None))), 0);
        while let Some((symbol, met)) = pending.pop() {
            let node = &symbol.node;
            if let Some(met) = met {
                graph.push(node, met);
            } else if !ends.inputs.contains(symbol) && !graph.firsts.contains_key(&address(node)) {
                ensure!(!matches!(node.step, Step::Input(_)), Argument,
                    "the model depends on an Input of shape {} that is not among its inputs", symbol.spec().shape;
                    "list every Input that the outputs were computed from");
                pending.push((symbol, Some(moment)));
                pending.extend(symbols(node).rev().map(|source| (source, None)));
                moment += 1;
            }
        }
        results().for_each(|symbol| graph.note_use(symbol));
        Ok(graph)
    }

    fn push(&mut self, node: &Rc<Node>, met: usize) {
        symbols(node).for_each(|symbol| self.note_use(symbol));
        self.firsts.insert(address(node), self.last_use.len());
        self.last_use.resize(self.last_use.len() + node.outputs(), None);
        self.nodes.push((node.clone(), met));
    }

    /// Notes that whatever comes next reads `symbol`.
    fn note_use(&mut self, symbol: &Symbol) {
        let number = self.number(symbol);
        self.last_use[number] = Some(self.nodes.len());
    }

    /// The number of one of its values.
    pub fn number(&self, symbol: &Symbol) -> usize {
        let as_input = self.ends.inputs.iter().position(|input| input == symbol);
        as_input.unwrap_or_else(|| self.firsts[&address(&symbol.node)] + symbol.output)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Rc<Node>> {
        self.nodes.iter().map(|(node, _)| node)
    }

    /// The first input that nothing reads.
    pub fn unused_input(&self) -> Option<usize> {
        self.last_use[..self.ends.inputs.len()].iter().position(Option::is_none)
    }

    /// Each use of a layer with its first output, in Keras's order: furthest from the outputs first.
    pub fn layers(&self) -> Vec<(Layer, Spec)> {
        // A node's depth is kept at its first output.
        let (mut depths, mut uses) = (vec![0; self.last_use.len()], Vec::new());
        for (node, met) in self.nodes.iter().rev() {
            let depth = depths[self.firsts[&address(node)]];
            for &source in symbols(node).filter_map(|source| self.firsts.get(&address(&source.node))) {
                depths[source] = depths[source].max(depth + 1);
            }
            if let Step::Layer(layer, _) = &node.step {
                uses.push((depth, *met, layer, node));
            }
        }
        let uses = sorted_by(sorted_by(uses, |&(_, met, ..)| met), |&(depth, ..)| !depth);
        uses.iter().map(|&(.., layer, node)| (layer.clone(), node.spec(0))).collect()
    }

    /// The variables that plain tensor operations use.
    pub fn variables(&self) -> Vec<Variable> {
        let mut variables = Vec::new();
        for source in self.nodes().flat_map(|node| &node.sources) {
            if let Source::Weight(variable) = source {
                variables.push(variable.clone());
            }
        }
        variables
    }

    /// The outputs for `inputs`, which have been made to fit.
    pub fn run(&self, inputs: &[Tensor], context: Context) -> Result<Vec<Tensor>> {
        let mut values = Vec::from_iter(inputs.iter().cloned().map(Some));
        let value = |values: &[Option<Tensor>], symbol: &Symbol| {
            values[self.number(symbol)].clone().expect("a value is kept until its last use")
        };
        let mut sharing = inputs[0].engine().share().map(|_| Sharing::new(self, context.split));
        for (index, node) in self.nodes().enumerate() {
            let operand = |source: &Source| match source {
                Source::Symbol(symbol) => Ok(value(&values, symbol)),
                Source::Constant(tensor) => Ok(tensor.clone()),
                Source::Weight(variable) => variable.value(),
            };
            let operands = node.sources.iter().map(operand).try_vec()?;
            for number in symbols(node).map(|symbol| self.number(symbol)) {
                values[number].take_if(|_| self.last_use[number] == Some(index));
            }
            let split = sharing.as_ref().map(|sharing| sharing.operands_of(node));
            let outputs = match sharing.as_mut().map_or(Ok(None), |sharing| sharing.pass(node, &operands))? {
                Some(pooled) => pooled,
                None => {
                    self.step(&node.step, operands, inputs, Context { split: split.as_deref(), ..context })?
                }
            };
            debug_assert_eq!(outputs.len(), node.outputs());
            values.extend(outputs.into_iter().map(Some));
        }
        if let Some(losses) = context.losses {
            for symbol in &self.ends.losses {
                let (term, is_split) =
                    (value(&values, symbol), sharing.as_ref().is_none_or(|it| it.is_split(symbol)));
                losses.borrow_mut().push(if is_split { term } else { term.apportioned()? });
            }
        }
        Ok(self.ends.outputs.iter().map(|symbol| value(&values, symbol)).collect())
    }

    fn step(
        &self,
        step: &Step,
        operands: Vec<Tensor>,
        inputs: &[Tensor],
        context: Context,
    ) -> Result<Vec<Tensor>> {
        let engine = inputs[0].engine();
        let made = match step {
            Step::Op(op) => return engine.apply_all(op.clone(), &operands.iter().collect::<Vec<_>>()),
            Step::Layer(layer, switches) => return layer.forward(&operands, *switches, context),
            Step::Fill(spec, value) => engine.full(self.close(spec.shape, inputs)?, *value, spec.dtype),
            Step::Random(shape, distribution, stream) if shape.first() == Some(&OPEN) => {
                stream.draw_by_sample(self.close(*shape, inputs)?, *distribution)
            }
            Step::Random(shape, distribution, stream) => {
                stream.draw(self.close(*shape, inputs)?, *distribution)
            }
            Step::Input(_) => unreachable!("a graph has no node for an input"),
        };
        Ok(vec![made?])
    }

    /// `shape` with the batch size of `inputs`, and their first open length.
    fn close(&self, shape: Shape, inputs: &[Tensor]) -> Result<Shape> {
        let open_length = |(declared, given): (&Symbol, &Tensor)| {
            declared
                .spec()
                .shape
                .iter()
                .zip(&*given.shape())
                .skip(1)
                .find(|(size, _)| **size == OPEN)
                .map(|(_, &size)| size)
        };
        let length = self.ends.inputs.iter().zip(inputs).find_map(open_length);
        let closed =
            close(shape, [inputs[0].shape().first().copied().unwrap_or(OPEN), length.unwrap_or(OPEN)])?;
        ensure!(
            !closed.is_open(),
            Shape,
            "the shape {shape} has an open size that the model's inputs do not"
        );
        Ok(closed)
    }
}
