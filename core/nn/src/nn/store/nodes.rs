//! A model's program as plain data. Values are numbered: the inputs, and then each node's outputs.

use alloc::{rc::Rc, string::String, vec, vec::Vec};

use super::{
    Loader, Saver,
    attributes::{Fields, InputSizes, describe_distribution, number_from, restore_distribution},
};
use crate::{
    OPEN, RandomStream, Result, Spec, Tensor,
    collect::TryVec,
    config::{Setting, Value},
    ext::VariableExt,
    nn::{
        Model,
        custom::Subgraph,
        layer::{LayerCall, definition::Switches},
        model::{
            graph::{Ends, Graph},
            network::{Kind, Network},
        },
    },
    op::{Arithmetic, Fill, Op, TensorType},
    program::{self, Draw, Source, Step, Traced, Use},
};

impl Saver {
    pub(super) fn network(&mut self, network: &Network) -> Result<Fields> {
        ensure!(
            network.function.borrow().is_none(),
            Argument,
            "a custom layer, loss or metric has not seen its inputs yet, so it cannot be saved";
            "give the model an Input, or run fit or evaluate once first"
        );
        let mut members = Vec::new();
        for (name, layer) in network.members.borrow().layers.clone() {
            members.push(Value::List(vec![name.to_value(), self.layer(&layer)?]));
        }
        let mut entry = vec![("members", Value::List(members))];
        if network.ends().is_some() {
            entry.append(&mut self.graph(&*network.graph()?)?);
        }
        let defaults = network.input_defaults.borrow();
        if !defaults.is_empty() {
            let describe = |(index, value): (&usize, &f64)| {
                Value::map([("input", index.to_value()), ("value", value.to_value())])
            };
            entry.push((
                "input_defaults",
                Value::List(defaults.iter().map(describe).collect()),
            ));
        }
        if let Some(mask) = network.padding_mask.get() {
            let fields = [
                ("input", mask.input.to_value()),
                ("max_length", mask.max_length.to_value()),
            ];
            entry.push(("padding_mask", Value::map(fields)));
        }
        if network.kind == Kind::Step {
            entry.push(("variables", self.variables(&network.loose.borrow())));
        }
        Ok(entry)
    }

    pub(super) fn graph(&mut self, graph: &Graph) -> Result<Fields> {
        let program = &graph.program;
        let inputs = &program.values[..program.inputs];
        let mut sizes = InputSizes(inputs.iter().map(|input| input.ty.sizes.clone()).collect());

        // Variables and constants are stored by name, so they take no number.
        let mut numbers = Vec::with_capacity(program.values.len());
        let mut next = 0usize;
        for value in &program.values {
            numbers.push(next);
            next += usize::from(matches!(value.source, Source::Input(_) | Source::Node(_)));
        }

        let mut nodes = Vec::new();
        for node in &program.nodes {
            let operand = |used: &Use| match program.values[used.value].source {
                Source::Input(_) | Source::Node(_) => numbers[used.value].to_value(),
                Source::Variable(index) => {
                    Value::map([("variable", self.variable(&program.variables[index]))])
                }
                Source::Constant(index) => Value::map([(
                    "constant",
                    self.tensor("constant", program.constants[index].clone())
                        .to_value(),
                )]),
            };
            let operands = Value::List(node.inputs.iter().map(operand).collect());
            let mut fields = self.step(&node.op, &sizes)?;
            fields.push(("inputs", operands));
            nodes.push(Value::map(fields));
            for result in &program.values[node.outputs.clone()] {
                sizes.note_result(&node.op, &result.ty.sizes);
            }
        }

        let input = |(input, name): (&program::Value, &Option<Rc<str>>)| {
            let mut fields = vec![
                ("shape", input.ty.shape().to_value()),
                ("dtype", input.ty.dtype.to_value()),
            ];
            let is_nominal = |&axis: &usize| {
                input.ty.shape()[axis] != OPEN && input.ty.sizes.get(axis).fixed().is_none()
            };
            let nominal = Vec::from_iter((0..input.ty.rank()).filter(is_nominal));
            if !nominal.is_empty() {
                fields.push(("also_open", nominal.to_value()));
            }
            if let Some(name) = name {
                fields.push(("name", Value::Text((**name).into())));
            }
            Value::map(fields)
        };
        let numbered = |uses: &[Use]| {
            Value::List(
                uses.iter()
                    .map(|used| numbers[used.value].to_value())
                    .collect(),
            )
        };
        let (outputs, losses) = program.outputs.split_at(graph.outputs);
        Ok(vec![
            (
                "inputs",
                Value::List(inputs.iter().zip(&graph.input_names).map(input).collect()),
            ),
            ("nodes", Value::List(nodes)),
            ("outputs", numbered(outputs)),
            ("losses", numbered(losses)),
        ])
    }

    fn step(&mut self, step: &Step, sizes: &InputSizes) -> Result<Fields> {
        match step {
            Step::Op(op) => sizes.describe_op(op),
            Step::Draw(draw) => {
                let mut fields = describe_distribution(draw.distribution)?;
                fields.push(("shape", sizes.describe_shape(&draw.sizes)?));
                fields.push(("state", self.variable(draw.stream.state())));
                Ok(fields)
            }
            Step::Assign(variable) => Ok(vec![("assign", self.variable(variable))]),
            Step::MaskOf(rank) => Ok(vec![("mask_of", rank.to_value())]),
            Step::WithMask => Ok(vec![("with_mask", Value::Bool(true))]),
            Step::Call(_) => {
                let Some(LayerCall { layer, switches }) = LayerCall::of(step) else {
                    bail!(
                        Argument,
                        "the model calls a function that is no layer, so it cannot be saved"
                    );
                };
                let mut fields = vec![("apply", self.layer(layer)?)];
                if let Some(training) = switches.training {
                    fields.push(("training", Value::Bool(training)));
                }
                let flags = [
                    ("has_mask", switches.has_mask),
                    ("use_causal_mask", switches.causal),
                    ("return_attention_scores", switches.scores),
                ];
                for (name, is_on) in flags {
                    if is_on {
                        fields.push((name, Value::Bool(true)));
                    }
                }
                Ok(fields)
            }
        }
    }
}

impl Loader {
    pub(super) fn network(&self, kind: Kind, saved: &Value) -> Result<Model> {
        let model = Model::of_kind(&self.engine, kind);
        for member in saved.field::<Vec<Vec<Value>>>("members")? {
            let [name, layer] = &member[..] else {
                bail!(File, "a member must be a name and a layer")
            };
            model
                .network()
                .members
                .borrow_mut()
                .push(String::from_value(name)?, &self.required_layer(layer)?);
        }
        match saved.field::<Option<Vec<Value>>>("inputs")? {
            Some(inputs) => {
                let ends = self.ends(&inputs, saved)?;
                ensure!(
                    ends.inputs.iter().all(|input| input.rank() > 0),
                    File,
                    "an input has no batch axis"
                );
                for (layer, input) in model.layers().iter().zip(&ends.inputs) {
                    if layer.class_name() == "InputLayer" {
                        layer.note_use(input);
                    }
                }
                model.network().connect(ends, &[])?;
                for default in saved
                    .field::<Option<Vec<Value>>>("input_defaults")?
                    .unwrap_or_default()
                {
                    model.set_input_default(default.field("input")?, default.field("value")?)?;
                }
                if let Some(mask) = saved.field::<Option<Value>>("padding_mask")? {
                    model.set_padding_mask(mask.field("input")?, mask.field("max_length")?)?;
                }
            }
            None if kind == Kind::Step => {
                drop(model.loose().replace(self.variables(saved, "variables")?))
            }
            None => ensure!(kind == Kind::Sequential, File, "it has no inputs"),
        }
        Ok(model)
    }

    pub(super) fn subgraph(&self, saved: &Value) -> Result<Subgraph> {
        let ends = self.ends(&saved.field::<Vec<Value>>("inputs")?, saved)?;
        Ok(Subgraph(Rc::new(Graph::new(&ends, &[])?)))
    }

    fn input(&self, saved: &Value) -> Result<Tensor> {
        let mut ty = TensorType::of_input(Spec {
            shape: saved.field("shape")?,
            dtype: saved.field("dtype")?,
        })?;
        for axis in saved
            .field::<Option<Vec<usize>>>("also_open")?
            .unwrap_or_default()
        {
            ensure!(axis < ty.rank(), File, "an input has no axis {axis}");
            let open = self.engine.input([OPEN], ty.dtype)?.size_of(1)?;
            ty.sizes = ty
                .sizes
                .with(axis, Arithmetic::ShownAs.apply(&open, &ty.sizes.get(axis)))?;
        }
        let name = saved.field::<Option<String>>("name")?;
        Ok(program::input_of_type(&self.engine, ty, name.as_deref()))
    }

    /// Makes the symbols again, through the checks that they first passed.
    fn ends(&self, inputs: &[Value], saved: &Value) -> Result<Ends> {
        let mut values = inputs.iter().map(|input| self.input(input)).try_vec()?;
        let mut traced = Traced::default();
        let mut sizes = InputSizes(values.iter().map(|input| input.sizes().clone()).collect());

        let mut blanks = Vec::new();
        for node in saved.field::<Vec<Value>>("nodes")? {
            let operands = node.field::<Vec<Value>>("inputs")?;
            let operands = operands
                .iter()
                .map(|operand| self.operand(operand, &values))
                .try_vec()?;
            let step = self.step(&node, &sizes, &mut blanks)?;
            let mut outputs =
                program::extend(&self.engine, step.clone(), &Vec::from_iter(&operands))?;
            for output in &outputs {
                sizes.note_result(&step, output.sizes());
            }
            if let Step::Assign(_) = step {
                traced.assignments.extend_from_slice(&outputs);
            } else if let (Some(call), Some(output)) = (LayerCall::of(&step), outputs.first()) {
                call.layer.note_use(output);
            }
            values.append(&mut outputs);
        }
        let [outputs, losses] = ["outputs", "losses"].map(|key| {
            saved
                .field::<Vec<usize>>(key)?
                .into_iter()
                .map(|number| numbered(&values, number))
                .try_vec()
        });
        let ends = Ends {
            inputs: values[..inputs.len()].into(),
            outputs: outputs?,
            losses: losses?,
            traced,
        };
        ensure!(
            !ends.inputs.is_empty() && !ends.outputs.is_empty(),
            File,
            "it has no inputs or no outputs"
        );
        Ok(ends)
    }

    fn operand(&self, saved: &Value, values: &[Tensor]) -> Result<Tensor> {
        if let Some(name) = saved.field::<Option<String>>("variable")? {
            return program::trace(&self.engine, || self.variable(&name)?.value());
        }
        if let Some(name) = saved.field::<Option<String>>("constant")? {
            return self.variable(&name)?.snapshot();
        }
        numbered(values, usize::from_value(saved)?)
    }

    /// `blanks` is filled when the first operation is met, since most graphs have only layers.
    fn step(&self, saved: &Value, sizes: &InputSizes, blanks: &mut Vec<Op>) -> Result<Step> {
        if let Some(layer) = saved.get("apply") {
            let is_on = |name| saved.field::<Option<bool>>(name).map(|on| on == Some(true));
            let switches = Switches {
                training: saved.field("training")?,
                has_mask: is_on("has_mask")?,
                causal: is_on("use_causal_mask")?,
                scores: is_on("return_attention_scores")?,
            };
            return Ok(Step::Call(Rc::new(LayerCall {
                layer: self.required_layer(layer)?,
                switches,
            })));
        }
        if let Some(name) = saved.field::<Option<String>>("assign")? {
            return Ok(Step::Assign(self.variable(&name)?));
        }
        if let Some(rank) = saved.field("mask_of")? {
            return Ok(Step::MaskOf(rank));
        }
        if saved.get("with_mask").is_some() {
            return Ok(Step::WithMask);
        }
        let shape = || sizes.restore_shape(&saved.field("shape")?);
        // A fill may also be spelled with its value under this key.
        if let Some(value) = saved.get("fill") {
            return Ok(Step::Op(
                Fill {
                    sizes: shape()?,
                    dtype: saved.field("dtype")?,
                    value: number_from(value)?,
                }
                .into(),
            ));
        }
        if saved.get("random").is_some() {
            let stream =
                RandomStream::from_state(self.variable(&saved.field::<String>("state")?)?)?;
            return Ok(Step::Draw(Draw {
                sizes: shape()?,
                distribution: restore_distribution(saved)?,
                stream,
            }));
        }
        if blanks.is_empty() {
            *blanks = Op::blanks();
        }
        sizes.restore_op(saved, blanks).map(Step::Op)
    }
}

fn numbered(values: &[Tensor], number: usize) -> Result<Tensor> {
    values
        .get(number)
        .cloned()
        .ok_or_else(|| error!(File, "value {number} is used before it is made"))
}
