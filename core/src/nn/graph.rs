//! The steps between a model's inputs and its outputs, in an order that they can run in.

use alloc::{collections::BTreeMap, rc::Rc, vec, vec::Vec};

use super::{
    Context, Layer,
    sharing::Sharing,
    symbol::{Node, Source, Step, Symbol, close},
};
use crate::{OPEN, Result, Spec, Tensor, Variable, order::sorted_by};

type Key = (usize, usize);

/// Where a graph starts and stops.
#[derive(Clone)]
pub(super) struct Ends {
    pub inputs: Vec<Symbol>,
    pub outputs: Vec<Symbol>,
    /// The terms of `add_loss`.
    pub losses: Vec<Symbol>,
}

pub(super) struct Graph {
    pub ends: Ends,
    /// Each with the moment that the walk from the outputs first met it.
    nodes: Vec<(Rc<Node>, usize)>,
    /// The last node that reads each value, after which it is let go.
    last_use: BTreeMap<Key, usize>,
}

fn symbols(node: &Node) -> impl DoubleEndedIterator<Item = &Symbol> {
    node.sources
        .iter()
        .filter_map(|source| if let Source::Symbol(symbol) = source { Some(symbol) } else { None })
}

pub(super) fn address(node: &Rc<Node>) -> usize {
    Rc::as_ptr(node).addr()
}

impl Graph {
    pub fn new(ends: &Ends) -> Result<Self> {
        let (mut nodes, mut met, results) =
            (Vec::new(), BTreeMap::new(), || ends.outputs.iter().chain(&ends.losses));
        let mut pending: Vec<_> = results().rev().map(|symbol| (symbol, false)).collect();
        while let Some((symbol, sources_done)) = pending.pop() {
            let node = &symbol.node;
            if sources_done {
                nodes.push((node.clone(), met[&address(node)]));
            } else if ends.inputs.iter().all(|input| input.key() != symbol.key())
                && !met.contains_key(&address(node))
            {
                ensure!(!matches!(node.step, Step::Input(_)), Argument,
                    "the model depends on an Input of shape {} that is not among its inputs", symbol.spec().shape;
                    "list every Input that the outputs were computed from");
                met.insert(address(node), met.len());
                pending.push((symbol, true));
                pending.extend(symbols(node).rev().map(|source| (source, false)));
            }
        }
        let mut last_use = BTreeMap::new();
        last_use.extend(
            nodes
                .iter()
                .enumerate()
                .flat_map(|(index, (node, _))| symbols(node).map(move |s| (s.key(), index))),
        );
        last_use.extend(results().map(|symbol| (symbol.key(), nodes.len())));
        Ok(Self { ends: ends.clone(), last_use, nodes })
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Rc<Node>> {
        self.nodes.iter().map(|(node, _)| node)
    }

    /// Whether anything reads `input`.
    pub fn uses(&self, input: &Symbol) -> bool {
        self.last_use.contains_key(&input.key())
    }

    /// Each use of a layer with its first output, in Keras's order: furthest from the outputs first.
    pub fn layers(&self) -> Vec<(Layer, Spec)> {
        let mut depths = BTreeMap::<usize, usize>::new();
        let mut layers = Vec::new();
        for (node, met) in self.nodes.iter().rev() {
            let depth = depths.get(&address(node)).copied().unwrap_or(0);
            for source in symbols(node) {
                let known = depths.entry(address(&source.node)).or_default();
                *known = (depth + 1).max(*known);
            }
            if let Step::Layer(layer, _) = &node.step {
                layers.push((depth, *met, (layer.clone(), Symbol { node: node.clone(), output: 0 }.spec())));
            }
        }
        let layers = sorted_by(sorted_by(layers, |&(_, met, _)| met), |&(depth, ..)| !depth);
        layers.into_iter().map(|(.., layer)| layer).collect()
    }

    /// The variables that plain tensor operations use.
    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        let sources = self.nodes().flat_map(|node| &node.sources);
        sources.filter_map(|source| if let Source::Weight(variable) = source { Some(variable) } else { None })
    }

    /// The outputs for `inputs`, which have been made to fit.
    pub fn run(&self, inputs: &[Tensor], context: Context) -> Result<Vec<Tensor>> {
        let (engine, mut values) = (inputs[0].engine(), BTreeMap::new());
        values.extend(self.ends.inputs.iter().map(Symbol::key).zip(inputs.iter().cloned()));
        let mut sharing = engine.share().map(|_| Sharing::new(&self.ends.inputs));
        for (index, (node, _)) in self.nodes.iter().enumerate() {
            let value = |source: &Source| match source {
                Source::Symbol(symbol) => Ok(values[&symbol.key()].clone()),
                Source::Constant(tensor) => Ok(tensor.clone()),
                Source::Weight(variable) => variable.value(),
            };
            let operands = node.sources.iter().map(value).collect::<Result<Vec<_>>>()?;
            for key in symbols(node).map(Symbol::key).filter(|key| self.last_use[key] == index) {
                values.remove(&key);
            }
            let pass =
                |sharing: &mut Sharing| sharing.pass(Symbol { node: node.clone(), output: 0 }, &operands);
            let pooled = sharing.as_mut().map_or(Ok(None), pass)?;
            let outputs = match &node.step {
                _ if pooled.is_some() => pooled.unwrap_or_default(),
                Step::Op(op) => engine.apply_all(op.clone(), &operands.iter().collect::<Vec<_>>())?,
                Step::Layer(layer, switches) => layer.forward(&operands, *switches, context)?,
                Step::Fill(spec, value) => {
                    vec![engine.full(self.close(spec.shape, inputs)?, *value, spec.dtype)?]
                }
                Step::Random(shape, distribution, stream) if shape.first() == Some(&OPEN) => {
                    vec![stream.draw_by_sample(self.close(*shape, inputs)?, *distribution)?]
                }
                Step::Random(shape, distribution, stream) => {
                    vec![stream.draw(self.close(*shape, inputs)?, *distribution)?]
                }
                Step::Input(_) => operands,
            };
            values.extend(
                outputs.into_iter().enumerate().map(|(output, tensor)| ((address(node), output), tensor)),
            );
        }
        let value = |symbol: &Symbol| values[&symbol.key()].clone();
        if let Some(losses) = context.losses {
            for term in &self.ends.losses {
                let is_split = sharing.as_ref().is_none_or(|sharing| sharing.is_split(term));
                losses.borrow_mut().push(if is_split { value(term) } else { value(term).apportioned()? });
            }
        }
        Ok(self.ends.outputs.iter().map(value).collect())
    }

    /// `shape` with the batch size of `inputs`, and their first open length.
    fn close(&self, shape: crate::Shape, inputs: &[Tensor]) -> Result<crate::Shape> {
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
