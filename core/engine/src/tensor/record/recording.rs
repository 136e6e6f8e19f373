//! Turning tensor operations into a program, instead of running them.

use alloc::{collections::BTreeMap, rc::Rc, vec, vec::Vec};

use crate::{
    Engine, Result, Shape, Spec, Tensor, Variable,
    engine::with_slot,
    op::{Elementwise, Op},
    order::TryVec,
    ranks::Share,
    scope::Scope,
    tensor::Storage,
};

/// Operations in the order that they were asked for. Each value is written once.
#[derive(Default)]
pub(crate) struct Program {
    pub nodes: Vec<Node>,
    pub values: Vec<Value>,
    pub constants: Vec<Tensor>,
    pub variables: Vec<VariableUse>,
    pub outputs: Vec<Use>,
    /// Present if it is one rank's part of a batch.
    pub share: Option<Share>,
}

pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<Use>,
    pub outputs: Vec<usize>,
    pub scope: Scope,
    /// Its result is summed over the ranks, so it must run exactly once.
    pub is_pooled: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Value {
    pub spec: Spec,
    pub source: Source,
    /// The variable that holds this value when the program ends.
    pub assigned_to: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Input(usize),
    Constant(usize),
    /// What the variable held when the program began.
    Variable(usize),
    Node(usize),
}

/// A value under some shape. Reshaping makes a new use and no new value.
#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub value: usize,
    pub shape: Shape,
    /// The id of the tensor that stood for it, which a tape may be tracking.
    tensor: u64,
}

pub(crate) struct VariableUse {
    pub variable: Variable,
    initial: usize,
    current: Use,
}

impl VariableUse {
    pub fn is_assigned(&self) -> bool {
        self.current.value != self.initial
    }
}

impl Program {
    pub fn spec(&self, used: &Use) -> Spec {
        self.values[used.value].spec.with_shape(used.shape)
    }

    pub fn input_specs(&self, node: &Node) -> Vec<Spec> {
        node.inputs.iter().map(|used| self.spec(used)).collect()
    }

    fn add_value(&mut self, spec: Spec, source: Source) -> usize {
        self.values.push(Value { spec, source, assigned_to: None });
        self.values.len() - 1
    }

    fn add_node(&mut self, op: Op, inputs: Vec<Use>, specs: &[Spec], scope: Scope) -> &[usize] {
        let node = self.nodes.len();
        let outputs = specs.iter().map(|&spec| self.add_value(spec, Source::Node(node))).collect();
        self.nodes.push(Node { op, inputs, outputs, scope, is_pooled: false });
        &self.nodes[node].outputs
    }

    /// `used`, or a copy of it unless it is computed here and no variable has claimed it.
    fn own_value(&mut self, used: Use) -> Use {
        let value = &self.values[used.value];
        if matches!(value.source, Source::Node(_)) && value.assigned_to.is_none() {
            return used;
        }
        let spec = self.spec(&used);
        Use {
            value: self.add_node(Elementwise::cast(spec.dtype).into(), vec![used], &[spec], Scope::default())
                [0],
            ..used
        }
    }
}

pub(crate) struct Recording {
    id: u64,
    pub program: Program,
    /// The value of each constant by its buffer, and the index of each variable by its identity.
    constants: BTreeMap<usize, usize>,
    variables: BTreeMap<usize, usize>,
}

impl Recording {
    /// Calls `function` on tensors that have only shapes, and returns what it asked for.
    pub fn of(
        engine: &Engine,
        inputs: &[Spec],
        function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
    ) -> Result<Program> {
        let mut recording = Self {
            id: engine.new_id(),
            program: Program::default(),
            constants: BTreeMap::new(),
            variables: BTreeMap::new(),
        };
        let mut tensors = Vec::with_capacity(inputs.len());
        for (index, input) in inputs.iter().enumerate() {
            let spec = Spec::new(input.shape, input.dtype)?;
            let value = recording.program.add_value(spec, Source::Input(index));
            tensors.push(Tensor::new(engine, spec, recording.storage(value)));
        }
        let state = &engine.0;
        let (outputs, recording) = with_slot(&state.recording, Some(recording), || {
            with_slot(&state.tape, None, || function(&tensors)).0
        });
        recording.expect("only this function removes a recording").finish(engine, &outputs?)
    }

    fn finish(mut self, engine: &Engine, outputs: &[Tensor]) -> Result<Program> {
        for index in 0..self.program.variables.len() {
            if self.program.variables[index].is_assigned() {
                let last = self.program.own_value(self.program.variables[index].current);
                self.program.values[last.value].assigned_to = Some(index);
            }
        }
        for output in outputs {
            engine.check_owns(output.engine())?;
            let used = self.use_of(output)?;
            let used = self.program.own_value(used);
            self.program.outputs.push(used);
        }
        Ok(self.program)
    }

    /// Says when a long recording should look whether it has been interrupted.
    pub fn is_at_milestone(&self) -> bool {
        (self.program.nodes.len() + 1).is_multiple_of(super::STEPS_BETWEEN_CHECKS)
    }

    fn storage(&self, value: usize) -> Storage {
        Storage::Recorded { recording: self.id, value }
    }

    fn use_of(&mut self, tensor: &Tensor) -> Result<Use> {
        let value = match *tensor.storage() {
            Storage::Recorded { recording, value } if recording == self.id => value,
            _ => *self.constants.entry(Rc::as_ptr(tensor.buffer()?).addr()).or_insert_with(|| {
                self.program.constants.push(tensor.clone());
                self.program.add_value(tensor.spec(), Source::Constant(self.program.constants.len() - 1))
            }),
        };
        Ok(Use { value, shape: tensor.shape(), tensor: tensor.id() })
    }

    pub fn push(
        &mut self,
        engine: &Engine,
        op: Op,
        inputs: &[&Tensor],
        specs: &[Spec],
    ) -> Result<Vec<Tensor>> {
        let (uses, recording) = (inputs.iter().map(|input| self.use_of(input)).try_vec()?, self.id);
        let outputs = self.program.add_node(op, uses, specs, engine.scope()).iter().zip(specs);
        Ok(outputs
            .map(|(&value, &spec)| Tensor::new(engine, spec, Storage::Recorded { recording, value }))
            .collect())
    }

    fn variable(&mut self, variable: &Variable) -> &mut VariableUse {
        let program = &mut self.program;
        let index = *self.variables.entry(variable.identity()).or_insert_with(|| {
            let index = program.variables.len();
            let initial = program.add_value(variable.spec(), Source::Variable(index));
            let current = Use { value: initial, shape: variable.shape(), tensor: variable.engine().new_id() };
            program.variables.push(VariableUse { variable: variable.clone(), initial, current });
            index
        });
        &mut program.variables[index]
    }

    pub fn read(&mut self, variable: &Variable) -> Tensor {
        let current = self.variable(variable).current;
        Tensor::with_id(variable.engine(), current.tensor, variable.spec(), self.storage(current.value))
    }

    pub fn assign(&mut self, variable: &Variable, value: &Tensor) -> Result<()> {
        // A new id, because gradients do not pass through an assignment.
        let current = Use { tensor: variable.engine().new_id(), ..self.use_of(value)? };
        self.variable(variable).current = current;
        Ok(())
    }
}

#[cfg(feature = "nn")]
impl Tensor {
    /// One that only has a shape, since it belongs to no recording.
    pub(crate) fn without_values(engine: &Engine, spec: Spec) -> Self {
        Self::new(engine, spec, Storage::Recorded { recording: engine.new_id(), value: 0 })
    }

    /// While a plan is recorded, the input of the operation that made this tensor or the one that
    /// it was reshaped from, if `accept` takes that operation.
    pub(crate) fn made_by(&self, accept: impl Fn(&Op) -> bool) -> Option<Self> {
        let recording = self.engine().0.recording.borrow();
        let (recording, &Storage::Recorded { recording: id, value }) = (recording.as_ref()?, self.storage())
        else {
            return None;
        };
        let program = &recording.program;
        let Source::Node(node) = (id == recording.id).then(|| program.values[value].source)? else {
            return None;
        };
        let input = program.nodes[node].inputs.first().filter(|_| accept(&program.nodes[node].op))?;
        Some(Self::with_id(self.engine(), input.tensor, program.spec(input), recording.storage(input.value)))
    }
}
