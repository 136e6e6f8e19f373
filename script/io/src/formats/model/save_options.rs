//! Smaller model files: without the optimizer's state, or with 16-bit weights.
//!
//! Anything new is made on an engine of its own, so saving takes none of the model's memory.

use std::collections::BTreeSet;

use nnscript_core::config::Value;
use nnscript_core::nn::Saved;
use nnscript_core::{DType, Engine, Result, Tensor};
use nnscript_nn::binding::Setting;

use crate::errors;
use crate::names;

/// The key under which a file lists the tensors that are cast back to `float32` on loading.
const CAST_WEIGHTS_KEY: &str = "narrowed";
/// A variance easily exceeds what float16 holds, and a mean needs its digits.
const KEPT_IN_FLOAT32: [&str; 5] = [
    "constant",
    "mean",
    "variance",
    "moving_mean",
    "moving_variance",
];

fn entry<'a>(map: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    let Value::Map(entries) = map else {
        return None;
    };
    entries
        .iter_mut()
        .find(|(name, _)| name == key)
        .map(|(_, value)| value)
}

fn texts(list: Option<&Value>) -> Vec<String> {
    list.and_then(|list| Vec::from_value(list).ok())
        .unwrap_or_default()
}

/// The names of the optimizer's slots, and of its learning rate and step count.
fn optimizer_tensors(config: &Value) -> (BTreeSet<String>, Vec<String>) {
    let part = |key| config.get("compiled")?.get("optimizer")?.get(key);
    let state = part("state")
        .and_then(|state| Vec::<Value>::from_value(state).ok())
        .unwrap_or_default();
    (
        state
            .iter()
            .flat_map(|entry| texts(entry.get("slots")))
            .collect(),
        texts(part("counters")),
    )
}

/// Leaves the model compiled, as if its optimizer had yet to take a step.
pub(super) fn drop_optimizer_state(saved: &mut Saved) -> Result<()> {
    let (slots, counters) = optimizer_tensors(&saved.config);
    saved.tensors.retain(|(name, _)| !slots.contains(name));
    if let Some((_, steps)) = saved
        .tensors
        .iter_mut()
        .find(|(name, _)| Some(name) == counters.last())
    {
        *steps = Engine::cpu().zeros([], DType::I32)?;
    }
    let state = ["compiled", "optimizer", "state"]
        .into_iter()
        .try_fold(&mut saved.config, entry);
    if let Some(state) = state {
        *state = Value::List(Vec::new());
    }
    Ok(())
}

/// Rounds the weights to `dtype`. Statistics and the optimizer's state stay as they are.
pub(super) fn cast_weights(saved: &mut Saved, dtype: DType) -> Result<()> {
    let (slots, counters) = optimizer_tensors(&saved.config);
    let host = Engine::cpu();
    let mut narrowed = Vec::new();
    for (name, tensor) in &mut saved.tensors {
        let role = name
            .split('#')
            .next()
            .and_then(|name| name.rsplit('/').next())
            .unwrap_or_default();
        if tensor.dtype() != DType::F32
            || KEPT_IN_FLOAT32.contains(&role)
            || slots.contains(name)
            || counters.contains(name)
        {
            continue;
        }
        let wide = host.tensor_from_bytes(tensor.shape(), DType::F32, &tensor.to_bytes()?)?;
        *tensor = wide.astype(dtype)?;
        if let Some(value) = overflow(&wide, tensor)? {
            let why = format!(
                "{dtype} cannot hold the value {value} of {}",
                names::quoted(name)
            );
            return Err(
                errors::argument(why).with_help("save with the dtype \"bfloat16\" or \"float32\"")
            );
        }
        narrowed.push(name.clone());
    }
    if let Value::Map(entries) = &mut saved.config {
        entries.push((CAST_WEIGHTS_KEY.into(), narrowed.to_value()));
    }
    Ok(())
}

/// A finite value that rounding has made infinite.
fn overflow(wide: &Tensor, narrow: &Tensor) -> Result<Option<f32>> {
    let mut pairs = wide
        .to_vec::<f32>()?
        .into_iter()
        .zip(narrow.astype(DType::F32)?.to_vec::<f32>()?);
    Ok(pairs
        .find(|(before, after)| before.is_finite() && after.is_infinite())
        .map(|(before, _)| before))
}

/// Undoes [`cast_weights`], a tensor at a time, and gives the type that the weights were stored in.
pub(super) fn restore_weights(saved: &mut Saved) -> Result<DType> {
    let narrowed = BTreeSet::from_iter(texts(saved.config.get(CAST_WEIGHTS_KEY)));
    let mut stored = DType::F32;
    for (_, tensor) in saved
        .tensors
        .iter_mut()
        .filter(|(name, _)| narrowed.contains(name))
    {
        stored = tensor.dtype();
        *tensor = tensor.astype(DType::F32)?;
    }
    Ok(stored)
}
