//! An optimizer's state as plain data: inside a stored model, or on its own for a loop of the
//! user's.

use alloc::{format, string::String, vec, vec::Vec};

use super::{Optimizer, OptimizerState};
use crate::{
    Result, Variable, budget,
    collect::TryVec,
    config::{Setting, Value},
    ext::VariableExt,
    nn::{Loader, Saved, Saver},
};

/// The version of a state that is stored on its own.
const VERSION: i64 = 1;

impl OptimizerState {
    /// Its step count, its learning rate, and then the slots of each variable that it was built
    /// for.
    pub fn variables(&self) -> Vec<Variable> {
        let mut all = vec![self.steps.clone(), self.learning_rate.clone()];
        all.extend(
            self.variables
                .iter()
                .flat_map(|weight| self.slots_of(weight)),
        );
        all
    }

    /// Its [`variables`](Self::variables) as plain data, for [`restore`](Self::restore). The
    /// weights themselves are left out.
    pub fn to_saved(&self) -> Result<Saved> {
        self.check_has_variables()?;
        let named = |(index, variable): (usize, &Variable)| {
            Ok((format!("state/{index}"), variable.value()?))
        };
        let about = Value::map([
            ("version", Value::Int(VERSION)),
            (
                "class_name",
                Value::Text(self.optimizer.0.class().name.into()),
            ),
        ]);
        Ok(Saved {
            config: Value::map([("optimizer_state", about)]),
            tensors: self.variables().iter().enumerate().map(named).try_vec()?,
        })
    }

    /// Goes back to what [`to_saved`](Self::to_saved) gave for an optimizer of this class, and
    /// variables of these shapes. The tensors may be on any engine. On an error, nothing is
    /// changed.
    pub fn restore(&self, saved: &Saved) -> Result<()> {
        self.check_has_variables()?;
        let Some(about) = saved.config.get("optimizer_state") else {
            bail!(File, "it is not an optimizer's state"; "a model's file is read with load_model")
        };
        let version: i64 = about.field("version")?;
        ensure!(
            version == VERSION,
            File,
            "it is an optimizer's state of version {version}, and this nnscript reads up to \
             {VERSION}";
            "use a newer nnscript"
        );
        let stored_class: String = about.field("class_name")?;
        let class = self.optimizer.0.class().name;
        ensure!(
            stored_class == class,
            File,
            "it is the state of {stored_class:?}, not of {class}"
        );

        let help = "build the optimizer with the same options, for the same variables";
        let variables = self.variables();
        ensure!(
            saved.tensors.len() == variables.len(),
            File,
            "it has {} tensors, and this optimizer has {}",
            saved.tensors.len(),
            variables.len();
            "{help}"
        );
        let mut values = vec![None; variables.len()];
        for (name, tensor) in &saved.tensors {
            let index = name
                .strip_prefix("state/")
                .and_then(|index| index.parse::<usize>().ok());
            if let Some(value) = index.and_then(|index| values.get_mut(index)) {
                *value = Some(tensor);
            }
        }
        for (variable, value) in variables.iter().zip(&values) {
            let fits = value.is_some_and(|value| value.spec() == variable.spec());
            ensure!(fits, File, "it has nothing that suits {variable:?}"; "{help}");
        }
        variables
            .iter()
            .zip(values.into_iter().flatten())
            .try_for_each(|(variable, value)| variable.reload(value))
    }

    fn check_has_variables(&self) -> Result<()> {
        ensure!(
            !self.variables.is_empty(),
            Argument,
            "this optimizer was not built for a list of variables";
            "a compiled model's optimizer is saved and loaded with the model"
        );
        Ok(())
    }

    /// The optimizer and its state for `weights`, as plain data.
    pub(crate) fn save(&self, weights: &[Variable], saver: &mut Saver) -> Result<Value> {
        let mut slots = Vec::new();
        let mut floats = weights
            .iter()
            .filter(|weight| weight.spec().dtype.is_float());
        floats.try_for_each(|weight| self.optimizer.0.prepare(weight))?;
        for weight in weights {
            let Some((weight, own)) = self.slots.borrow().get(&weight.identity()).cloned() else {
                continue;
            };
            // Planning declares slots without allocating them, and saving must not allocate them.
            if own.iter().all(|slot| budget::needs_memory(slot, false)) {
                continue;
            }
            slots.push(Value::map([
                ("weight", saver.variable(&weight)),
                ("slots", saver.variables(&own)),
            ]));
        }
        let counters = saver.variables(&[self.learning_rate.clone(), self.steps.clone()]);
        Ok(Value::map([
            ("optimizer", saver.plain(self.optimizer.to_value())?),
            ("counters", counters),
            ("state", Value::List(slots)),
        ]))
    }

    pub(crate) fn load(saved: &Value, loader: &Loader) -> Result<Self> {
        let optimizer = Optimizer::from_value(&loader.options(saved.field("optimizer")?)?)?;
        let mut state = optimizer.build(&loader.engine, &[])?;
        let checked = |fresh: &[Variable], stored: Vec<Variable>| {
            ensure!(
                stored
                    .iter()
                    .map(Variable::spec)
                    .eq(fresh.iter().map(Variable::spec)),
                Shape,
                "the optimizer's state is {stored:?}, where {fresh:?} is needed"
            );
            Ok(stored)
        };
        let counters = checked(
            &[state.learning_rate.clone(), state.steps.clone()],
            loader.variables(saved, "counters")?,
        )?;
        state.learning_rate = counters[0].clone();
        state.steps = counters[1].clone();
        for entry in saved.field::<Vec<Value>>("state")? {
            let weight = loader.variable(&entry.field::<String>("weight")?)?;
            let slots = checked(&state.slots_of(&weight), loader.variables(&entry, "slots")?)?;
            state
                .slots
                .borrow_mut()
                .insert(weight.identity(), (weight, slots));
        }
        Ok(state)
    }
}
