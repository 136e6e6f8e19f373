//! An optimizer of the user's own. It has every optimizer's options, and is stored without its
//! code.

use alloc::{vec, vec::Vec};

use super::{
    Optimizer,
    rules::{CommonOptions, Method, OptimizerClass, Update},
    schedules::Schedule,
};
use crate::{
    DType, Result, Spec, Tensor, Variable,
    collect::TryVec,
    config::{Closure, Setting, Sizing, Value},
    nn::TracedFunction,
};

const MOST_SLOTS: usize = 64;

/// How an optimizer changes one weight. It is traced once for each shape of weight.
pub trait UpdateRule {
    /// How many tensors it keeps for each weight. They have the weight's shape, and start at zero.
    fn slots(&self) -> usize;

    /// Replaces the slots with their next values, and returns the new weight.
    fn update(&self, update: &Update, slots: &mut [Tensor]) -> Result<Tensor>;
}

impl Optimizer {
    /// An optimizer with your own rule, and the learning rate, weight decay and clipping of any
    /// other.
    ///
    /// ```
    /// # use nnscript_nn::{prelude::*, train::{Optimizer, Update, UpdateRule}};
    /// struct SignDescent;
    ///
    /// impl UpdateRule for SignDescent {
    ///     fn slots(&self) -> usize {
    ///         0
    ///     }
    ///
    ///     fn update(&self, update: &Update, _: &mut [Tensor]) -> Result<Tensor, Error> {
    ///         update.weight - update.gradient.sign()?.mul(update.rate)?
    ///     }
    /// }
    ///
    /// let engine = Engine::cpu();
    /// let w = [Variable::new(&engine.scalar(1.0)?)?];
    /// let optimizer = Optimizer::from(Optimizer::custom(SignDescent).learning_rate(0.25));
    /// optimizer.build(&engine, &w)?.apply(&[engine.scalar(40.0)?])?;
    /// assert_eq!(w[0].value()?.item()?, 0.75);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn custom(rule: impl UpdateRule + 'static) -> CustomOptimizer {
        let count = rule.slots();
        let function = TracedFunction::new(move |inputs| {
            let (update, slots) = unpack(inputs);
            let mut results = slots.to_vec();
            let weight = rule.update(&update, &mut results)?;
            results.insert(0, weight);
            Ok(results)
        });
        CustomOptimizer::new(TracedRule(function)).slots(count)
    }
}

/// From the parts of an [`Update`] and the slots, to the new weight and the new slots.
#[derive(Clone, Debug)]
pub struct TracedRule(TracedFunction);

fn unpack(inputs: &[Tensor]) -> (Update<'_>, &[Tensor]) {
    let [weight, gradient, rate, step, slots @ ..] = inputs else {
        unreachable!("a rule is only ever given an update")
    };
    (
        Update {
            weight,
            gradient,
            rate,
            step,
            factors: &[],
        },
        slots,
    )
}

fn call_closure(closure: &Closure, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (update, slots) = unpack(inputs);
    let arguments = vec![
        Value::tensor(update.weight),
        Value::tensor(update.gradient),
        Value::List(slots.iter().map(Value::tensor).collect()),
        Value::tensor(update.rate),
        Value::tensor(update.step),
    ];
    let result = closure.call("|weight, gradient, slots, rate, step|", arguments)?;
    let Value::List(parts) = &result else {
        return Ok(vec![result.to_tensor(update.weight)?]);
    };
    let [weight, Value::List(slots)] = &parts[..] else {
        return Err(result.unexpected("[weight, slots] from an optimizer's rule"));
    };
    [weight]
        .into_iter()
        .chain(slots)
        .map(|part| part.to_tensor(update.weight))
        .try_vec()
}

impl Setting for TracedRule {
    fn from_value(value: &Value) -> Result<Self> {
        match value.downcast::<Closure>() {
            Some(closure) => Ok(Self(TracedFunction(
                closure.layer(Sizing::Exact, call_closure),
            ))),
            None => TracedFunction::from_value(value)
                .map(Self)
                .map_err(|_| value.unexpected("a closure")),
        }
    }

    fn to_value(&self) -> Value {
        self.0.to_value()
    }
}

optimizer! {
    /// An optimizer with a rule of your own.
    CustomOptimizer as "Optimizer" (
        /// `|weight, gradient, slots, rate, step| [weight, slots]`, where `step` counts from 1.
        rule: TracedRule,
    ) {
        /// How many tensors it keeps for each weight. They start at zero.
        slots: usize = 0,
    }
    learning_rate: 0.001, weight_decay: None, positional: 1
}

impl CustomOptimizer {
    fn check_results(&self, results: &[Tensor], weight: Spec) -> Result<()> {
        ensure!(
            results.len() == 1 + self.slots && results.iter().all(|it| it.shape() == weight.shape),
            Shape,
            "an optimizer's rule must give a weight and {} slot(s) of shape {}, not {:?}",
            self.slots,
            weight.shape,
            Vec::from_iter(results.iter().map(Tensor::shape));
            "the option slots says how many it keeps, which is at most {MOST_SLOTS}"
        );
        Ok(())
    }
}

impl Method for CustomOptimizer {
    fn slots(&self) -> Vec<(&'static str, f64)> {
        vec![("slot", 0.0); self.slots.min(MOST_SLOTS)]
    }

    fn update(&self, update: &Update, slots: &[Variable]) -> Result<Tensor> {
        let parts = [update.weight, update.gradient, update.rate, update.step];
        let mut inputs = parts.iter().map(|part| part.astype(DType::F32)).try_vec()?;
        inputs.append(&mut slots.iter().map(Variable::value).try_vec()?);
        let mut results = self.rule.0.apply_all(&inputs)?;
        self.check_results(&results, update.weight.spec())?;
        for (slot, value) in slots.iter().zip(&results[1..]) {
            slot.assign(value)?;
        }
        Ok(results.swap_remove(0))
    }

    fn prepare(&self, weight: &Variable) -> Result<()> {
        let spec = weight.spec().with_dtype(DType::F32);
        let scalar = Spec::scalar(DType::F32);
        let mut specs = vec![spec, spec, scalar, scalar];
        specs.extend(Method::slots(self).iter().map(|_| spec));
        self.check_results(&self.rule.0.prepare(weight.engine(), &specs)?, spec)
    }
}
