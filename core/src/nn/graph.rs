//! The steps between a model's input and its output, in an order that they can run in.

use alloc::{collections::BTreeMap, rc::Rc, vec, vec::Vec};

use super::{
    Layer,
    symbol::{Node, Source, Step, Symbol},
};
use crate::{OPEN, Result, Spec, Tensor, Variable, order::sorted_by};

type Key = (usize, usize);

pub(super) struct Graph {
    input: Symbol,
    output: Symbol,
    /// Each with the moment that the walk from the output first met it.
    nodes: Vec<(Rc<Node>, usize)>,
    /// The last node that reads each value, after which it is let go.
    last_use: BTreeMap<Key, usize>,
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
    pub fn new(input: &Tensor, output: &Tensor) -> Result<Self> {
        let (Some(input), Some(output)) = (Symbol::of(input), Symbol::of(output)) else {
            bail!(Argument, "a model goes from an Input to a tensor computed from it, not between tensors with values";
                "start from Input(shape), and apply layers to that");
        };
        let (mut nodes, mut met) = (Vec::new(), BTreeMap::new());
        let mut pending = vec![(output, false)];
        while let Some((symbol, sources_done)) = pending.pop() {
            let node = &symbol.node;
            if sources_done {
                nodes.push((node.clone(), met[&address(node)]));
            } else if symbol.key() != input.key() && !met.contains_key(&address(node)) {
                ensure!(!matches!(node.step, Step::Input), Argument,
                    "the model's output depends on an Input of shape {} that is not the model's input", symbol.spec().shape;
                    "pass the Input that the output was computed from; several inputs are not implemented");
                met.insert(address(node), met.len());
                pending.push((symbol, true));
                pending.extend(symbols(node).rev().map(|source| (source, false)));
            }
        }
        let uses = nodes
            .iter()
            .enumerate()
            .flat_map(|(index, (node, _))| symbols(node).map(move |s| (s.key(), index)));
        let mut last_use = BTreeMap::new();
        last_use.extend(uses);
        Ok(Self { input: input.clone(), output: output.clone(), last_use, nodes })
    }

    pub fn input(&self) -> Spec {
        self.input.spec()
    }

    /// Each use of a layer with its output, in Keras's order: furthest from the model's output first.
    pub fn layers(&self) -> Vec<(Layer, Spec)> {
        let mut depths = BTreeMap::<usize, usize>::new();
        let mut layers = Vec::new();
        for (node, met) in self.nodes.iter().rev() {
            let depth = depths.get(&address(node)).copied().unwrap_or(0);
            for source in symbols(node) {
                let known = depths.entry(address(&source.node)).or_default();
                *known = (depth + 1).max(*known);
            }
            if let Step::Layer { layer, .. } = &node.step {
                layers.push((depth, *met, (layer.clone(), Symbol { node: node.clone(), output: 0 }.spec())));
            }
        }
        let layers = sorted_by(sorted_by(layers, |&(_, met, _)| met), |&(depth, ..)| !depth);
        layers.into_iter().map(|(.., layer)| layer).collect()
    }

    /// The variables that plain tensor operations use.
    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        let sources = self.nodes.iter().flat_map(|(node, _)| &node.sources);
        sources.filter_map(|source| if let Source::Weight(variable) = source { Some(variable) } else { None })
    }

    pub fn run(&self, x: &Tensor, training: bool) -> Result<Tensor> {
        let mut values = BTreeMap::new();
        values.insert(self.input.key(), self.accept(x)?);
        for (index, (node, _)) in self.nodes.iter().enumerate() {
            let value = |source: &Source| match source {
                Source::Symbol(symbol) => Ok(values[&symbol.key()].clone()),
                Source::Constant(tensor) => Ok(tensor.clone()),
                Source::Weight(variable) => variable.value(),
            };
            let inputs = node.sources.iter().map(value).collect::<Result<Vec<_>>>()?;
            for key in symbols(node).map(Symbol::key).filter(|key| self.last_use[key] == index) {
                values.remove(&key);
            }
            let outputs = match &node.step {
                Step::Op(op) => x.engine().apply_all(op.clone(), &inputs.iter().collect::<Vec<_>>())?,
                Step::Layer { layer, training: fixed } => {
                    vec![layer.forward(&inputs[0], fixed.unwrap_or(training))?]
                }
                Step::Input => inputs,
            };
            values.extend(
                outputs.into_iter().enumerate().map(|(output, tensor)| ((address(node), output), tensor)),
            );
        }
        Ok(values[&self.output.key()].clone())
    }

    /// `x` as the input was declared. Like Keras, this adds or drops a last axis of size one.
    fn accept(&self, x: &Tensor) -> Result<Tensor> {
        let (Spec { shape: declared, dtype }, given) = (self.input(), x.shape());
        let x = match (declared.last(), given.last()) {
            (Some(1), _) if declared.rank() == given.rank() + 1 => x.expand_dims(-1)?,
            (_, Some(1)) if given.rank() == declared.rank() + 1 => x.squeeze_axis(-1)?,
            _ => x.clone(),
        };
        let fits = |(&size, &other): (&usize, &usize)| size == OPEN || size == other;
        ensure!(x.rank() == declared.rank() && declared.iter().zip(&*x.shape()).all(fits), Shape,
            "the model takes batches of shape {declared}, but got {given}";
            "the first axis counts the samples; reshape the data or change the Input");
        x.astype(dtype)
    }
}
