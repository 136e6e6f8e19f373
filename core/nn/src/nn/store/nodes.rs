//! A model's graph as plain data, which refers to values by the graph's own numbers.

use alloc::{string::String, vec, vec::Vec};

use super::{Loader, Saver, ops};
use crate::{
    Distribution, RandomStream, Result, Shape, Spec,
    config::{Setting, Value},
    nn::{
        Model,
        definition::Switches,
        graph::Ends,
        network::{Kind, Network},
        symbol::{self, Source, Step, Symbol},
    },
    order::TryVec,
};

pub(super) fn spec_fields(spec: Spec) -> [(&'static str, Value); 2] {
    [("shape", spec.shape.to_value()), ("dtype", spec.dtype.to_value())]
}

pub(super) fn distribution_fields(distribution: Distribution) -> [(&'static str, Value); 2] {
    let (name, parameters) = match distribution {
        Distribution::Uniform { low, high } => ("uniform", [low, high]),
        Distribution::Normal { mean, stddev } => ("normal", [mean, stddev]),
        Distribution::TruncatedNormal { mean, stddev } => ("truncated_normal", [mean, stddev]),
        Distribution::Integers { low, high } => ("integers", [low.into(), high.into()]),
    };
    [("random", Value::Text(name.into())), ("parameters", parameters.to_value())]
}

fn spec_of(saved: &Value) -> Result<Spec> {
    Ok(Spec { shape: saved.field("shape")?, dtype: saved.field("dtype")? })
}

impl Saver {
    pub(super) fn network(&mut self, network: &Network) -> Result<Vec<(&'static str, Value)>> {
        ensure!(network.function.borrow().is_none(), Argument, "a custom layer, loss or metric has not seen its inputs yet, so it cannot be saved";
            "give the model an Input, or run fit or evaluate once first");
        let mut members = Vec::new();
        for (name, layer) in network.members.borrow().layers.clone() {
            members.push(Value::List(vec![name.to_value(), self.layer(&layer)?]));
        }
        let mut entry = vec![("members", Value::List(members))];
        let Some(graph) = network.ends().map(|_| network.graph()).transpose()? else { return Ok(entry) };

        let mut nodes = Vec::new();
        for node in graph.nodes() {
            let source = |source: &Source| match source {
                Source::Symbol(symbol) => graph.number(symbol).to_value(),
                Source::Weight(variable) => Value::map([("variable", self.variable(variable))]),
                Source::Constant(tensor) => {
                    Value::map([("constant", self.tensor("constant", tensor.clone()).to_value())])
                }
            };
            let sources = ("inputs", Value::List(node.sources.iter().map(source).collect()));
            nodes.push(Value::map(self.step(&node.step)?.into_iter().chain([sources])));
        }
        let numbered = |symbols: &[Symbol]| {
            Value::List(symbols.iter().map(|symbol| graph.number(symbol).to_value()).collect())
        };
        entry.extend([
            (
                "inputs",
                Value::List(
                    graph.ends.inputs.iter().map(|input| Value::map(spec_fields(input.spec()))).collect(),
                ),
            ),
            ("nodes", Value::List(nodes)),
            ("outputs", numbered(&graph.ends.outputs)),
            ("losses", numbered(&graph.ends.losses)),
        ]);
        Ok(entry)
    }

    fn step(&mut self, step: &Step) -> Result<Vec<(&'static str, Value)>> {
        Ok(match step {
            Step::Op(op) => ops::describe(op)?,
            Step::Layer(layer, Switches { training, has_mask, causal, scores }) => {
                let switches = [
                    ("has_mask", has_mask),
                    ("use_causal_mask", causal),
                    ("return_attention_scores", scores),
                ];
                let set =
                    switches.into_iter().filter(|(_, on)| **on).map(|(name, _)| (name, Value::Bool(true)));
                [("apply", self.layer(layer)?)]
                    .into_iter()
                    .chain(training.map(|on| ("training", Value::Bool(on))))
                    .chain(set)
                    .collect()
            }
            Step::Fill(spec, value) => {
                [("fill", ops::number(*value))].into_iter().chain(spec_fields(*spec)).collect()
            }
            Step::Random(shape, distribution, stream) => {
                let own = [("shape", shape.to_value()), ("state", self.variable(&stream.0))];
                distribution_fields(*distribution).into_iter().chain(own).collect()
            }
            Step::Input(_) => unreachable!("a graph has no node for an input"),
        })
    }
}

impl Loader {
    pub(super) fn network(&self, kind: Kind, saved: &Value) -> Result<Model> {
        let model = Model::of_kind(&self.engine, kind);
        for member in saved.field::<Vec<Vec<Value>>>("members")? {
            let [name, layer] = &member[..] else { bail!(File, "a member must be a name and a layer") };
            model
                .network()
                .members
                .borrow_mut()
                .push(String::from_value(name)?, &self.required_layer(layer)?);
        }
        let Some(inputs) = saved.field::<Option<Vec<Value>>>("inputs")? else {
            ensure!(kind == Kind::Sequential, File, "it has no inputs");
            return Ok(model);
        };
        let mut values = Vec::new();
        for Spec { shape, dtype } in inputs.iter().map(spec_of).try_vec()? {
            ensure!(shape.rank() > 0, File, "an input has no batch axis");
            values.append(&mut Symbol::all_of(&symbol::extend(
                &self.engine,
                Step::Input(Spec { shape, dtype }),
                vec![],
            )?));
        }
        let numbered = |values: &[Symbol], number: usize| {
            values
                .get(number)
                .cloned()
                .ok_or_else(|| error!(File, "value {number} is used before it is made"))
        };
        for node in saved.field::<Vec<Value>>("nodes")? {
            let source = |saved: &Value| match (
                saved.field::<Option<String>>("variable")?,
                saved.field::<Option<String>>("constant")?,
            ) {
                (Some(name), _) => self.variable(&name).map(Source::Weight),
                (_, Some(name)) => {
                    Ok(Source::Constant(self.variable(&name)?.value()?.with_notes(Default::default())))
                }
                _ => numbered(&values, usize::from_value(saved)?).map(Source::Symbol),
            };
            let sources = node.field::<Vec<Value>>("inputs")?.iter().map(source).try_vec()?;
            let step = self.step(&node, &sources.iter().map(Source::spec).collect::<Vec<_>>())?;
            values.append(&mut Symbol::all_of(&symbol::extend(&self.engine, step, sources)?));
        }
        let [outputs, losses] = ["outputs", "losses"].map(|key| {
            saved.field::<Vec<usize>>(key)?.into_iter().map(|number| numbered(&values, number)).try_vec()
        });
        let ends = Ends { inputs: values[..inputs.len()].into(), outputs: outputs?, losses: losses? };
        ensure!(!ends.inputs.is_empty() && !ends.outputs.is_empty(), File, "it has no inputs or no outputs");
        model.network().connect(ends).map(|()| model)
    }

    fn step(&self, saved: &Value, inputs: &[Spec]) -> Result<Step> {
        if let Some(layer) = saved.get("apply") {
            let is_on = |name| saved.field::<Option<bool>>(name).map(|on| on == Some(true));
            let (has_mask, causal, scores) =
                (is_on("has_mask")?, is_on("use_causal_mask")?, is_on("return_attention_scores")?);
            return Ok(Step::Layer(
                self.required_layer(layer)?,
                Switches { training: saved.field("training")?, has_mask, causal, scores },
            ));
        }
        if let Some(value) = saved.get("fill") {
            return Ok(Step::Fill(spec_of(saved)?, ops::number_from(value)?));
        }
        let Some(name) = saved.field::<Option<String>>("random")? else {
            return ops::restore(saved, inputs).map(Step::Op);
        };
        let ([a, b], shape): ([f64; 2], Shape) = (saved.field("parameters")?, saved.field("shape")?);
        let distribution = match &*name {
            "uniform" => Distribution::Uniform { low: a, high: b },
            "normal" => Distribution::Normal { mean: a, stddev: b },
            "truncated_normal" => Distribution::TruncatedNormal { mean: a, stddev: b },
            "integers" => Distribution::Integers { low: a as i32, high: b as i32 },
            _ => bail!(File, "there is no distribution {name:?}"),
        };
        let state = self.variable(&saved.field::<String>("state")?)?;
        ensure!(
            state.spec() == RandomStream::state(),
            File,
            "a random state must be {}, not {}",
            RandomStream::state(),
            state.spec()
        );
        Ok(Step::Random(shape, distribution, RandomStream(state)))
    }
}
