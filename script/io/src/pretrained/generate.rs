//! Continuing prompts with a language model, with a cache of its keys and values.
//!
//! Prompts are padded on the left, so that each step writes the same slot of the cache in every row:
//!
//! ```text
//! slots     0  1  2 | 3  4  5        one plan reads the prompts, and one makes every later step
//! row 0     a  b  c | .  .  .
//! row 1     -  -  d | .  .  .
//! ```

use std::cell::RefCell;
use std::collections::BTreeMap;

use nnscript_core::nn::Model;
use nnscript_core::ops::{self, AttentionOptions};
use nnscript_core::{DType, Distribution, Plan, Result, Spec, Tensor, Variable, Workspace};
use nnscript_engine::ext::EngineExt;

use super::net::Net;
use super::{Sampling, Task, origin_of};
use crate::errors;

/// The options of [`generate`].
pub struct Generation {
    /// The most tokens to add to each prompt.
    pub max_new_tokens: usize,
    /// No row ends before it has this many.
    pub min_new_tokens: usize,
    /// The tokens that end a row. By default the checkpoint's.
    pub eos_token_ids: Option<Vec<i32>>,
    /// How each token is chosen.
    pub sampling: Sampling,
}

/// The keys and the values of each attention by its name, as `[batch, slots, heads, size]`.
type Cache = RefCell<BTreeMap<String, [Variable; 2]>>;

/// One run of a model's layers, on the prompts or on one new token for each.
pub(super) struct Pass<'a> {
    pub model: &'a Model,
    pub ids: &'a Tensor,
    /// Which slots hold a token, these included.
    pub mask: Tensor,
    /// The slot of the first of `ids`.
    slot: &'a Tensor,
    /// How many slots of each row are padding, as `[batch, 1]`.
    padding: &'a Tensor,
    is_prompt: bool,
    cache: &'a Cache,
}

impl Pass<'_> {
    fn slots(&self) -> usize {
        self.mask.shape()[1]
    }

    pub fn positions(&self, limit: usize) -> Result<Tensor> {
        if self.slots() > limit {
            let why = format!(
                "the prompt and max_new_tokens come to {} tokens, and the model takes at most {limit}",
                self.slots()
            );
            return Err(errors::argument(why));
        }
        let steps = self.model.engine().count_to(self.ids.shape()[1])?;
        steps.add(self.slot)?.sub(self.padding)?.maximum(0)
    }

    /// Adds the keys and the values to the cache, and attends to all that is in it.
    pub fn attend(&self, name: &str, [query, key, value]: [Tensor; 3]) -> Result<Tensor> {
        let engine = self.model.engine();
        let steps = key.shape()[1];
        let mut cache = self.cache.borrow_mut();
        let mut options = AttentionOptions::default();
        let mask = self.mask.expand_dims(1)?.expand_dims(1)?;
        if self.is_prompt {
            let store = |x: &Tensor| {
                let all = x.pad([[0, 0], [0, self.slots() - steps], [0, 0], [0, 0]], 0.0)?;
                let variable = Variable::zeros(engine, all.spec());
                variable.set_name("key/value cache");
                variable.assign(&all).map(|()| variable)
            };
            cache.insert(name.into(), [store(&key)?, store(&value)?]);
            options.is_causal = true;
            options.mask = Some(mask.slice(3, ..steps as isize)?);
            return ops::dot_product_attention(&query, &key, &value, &options);
        }

        let is_new = engine
            .count_to(self.slots())?
            .equal(self.slot)?
            .reshape([-1, 1, 1])?;
        let [keys, values] = &cache[name];
        keys.assign(&is_new.select(key, keys.value()?)?)?;
        values.assign(&is_new.select(value, values.value()?)?)?;
        options.mask = Some(mask);
        ops::dot_product_attention(&query, &keys.value()?, &values.value()?, &options)
    }
}

/// Each prompt followed by its continuation, as rows that are padded on the right.
pub fn generate(model: &Model, prompts: &[Vec<i32>], options: &Generation) -> Result<Tensor> {
    let (config, family) = origin_of(model)?;
    if family.task_of(&config) != Task::CausalLm {
        return Err(errors::argument("only a language model can generate")
            .with_help("load a GPT-2 or a Llama with task: \"causal_lm\""));
    }
    options.check(prompts)?;
    let ends = options
        .eos_token_ids
        .clone()
        .map_or_else(|| config.ids("eos_token_id"), Ok)?;
    let filler = config
        .ids("pad_token_id")?
        .iter()
        .chain(&ends)
        .copied()
        .find(|&id| id >= 0)
        .unwrap_or(0);

    let engine = model.engine();
    let batch = prompts.len();
    let longest = prompts.iter().map(Vec::len).max().unwrap_or(0);
    let slots = longest.saturating_add(options.max_new_tokens);
    let cache = Cache::default();
    let plan_for = |steps: usize, is_prompt: bool| {
        let [ids, slot, padding] =
            [&[batch, steps][..], &[], &[batch, 1]].map(|shape| Spec::new(shape, DType::I32));
        Plan::record(engine, &[ids?, slot?, padding?], |inputs| {
            let [ids, slot, padding] = [0, 1, 2].map(|index| &inputs[index]);
            let every = engine.count_to(slots)?;
            let mask = every
                .greater_equal(padding)?
                .minimum(every.less(slot.add(steps as i64)?)?)?;
            let pass = Pass {
                model,
                ids,
                mask,
                slot,
                padding,
                is_prompt,
                cache: &cache,
            };
            let mut net = Net::new(engine, &config, family.prefix);
            net.pass = Some(&pass);
            Ok(vec![(family.build)(&net, Task::CausalLm)?])
        })
    };
    let mut plans = [plan_for(longest, true)?, plan_for(1, false)?];
    let mut workspace = Workspace::new(
        engine,
        plans[0].workspace_bytes().max(plans[1].workspace_bytes()),
    )?;

    let padding = Vec::from_iter(prompts.iter().map(|prompt| (longest - prompt.len()) as i32));
    let padding = engine.tensor([batch, 1], &padding)?;
    let left_padded = |prompt: &Vec<i32>| [&vec![0; longest - prompt.len()][..], prompt].concat();
    let mut ids = Vec::from_iter(prompts.iter().flat_map(left_padded));
    let mut rows = prompts.to_vec();
    let mut has_ended = vec![false; batch];
    for step in 0..options.max_new_tokens {
        engine.check_interrupt()?;
        let slot = if step == 0 { 0 } else { longest + step - 1 };
        let inputs = [
            engine.tensor([batch, ids.len() / batch], &ids)?,
            engine.tensor([], &[slot as i32])?,
            padding.clone(),
        ];
        let logits = plans[step.min(1)].run(&mut workspace, &inputs)?.get(0)?;
        ids = options.choose(
            &logits,
            if step < options.min_new_tokens {
                &ends
            } else {
                &[]
            },
        )?;
        for ((row, has_ended), id) in rows.iter_mut().zip(&mut has_ended).zip(&ids) {
            if !*has_ended {
                row.push(*id);
                *has_ended = ends.contains(id);
            }
        }
        if !has_ended.contains(&false) {
            break;
        }
    }

    let width = rows.iter().map(Vec::len).max().unwrap_or(0);
    rows.iter_mut().for_each(|row| row.resize(width, filler));
    engine.tensor([batch, width], &rows.concat())
}

impl Generation {
    fn check(&self, prompts: &[Vec<i32>]) -> Result<()> {
        if prompts.is_empty() || prompts.iter().any(Vec::is_empty) {
            return Err(
                errors::argument("there must be a prompt, and each must have a token")
                    .with_help("start an empty one with the model's bos_token_id"),
            );
        }
        let Self {
            min_new_tokens,
            max_new_tokens,
            ..
        } = *self;
        if min_new_tokens > max_new_tokens {
            let why = format!(
                "min_new_tokens is {min_new_tokens}, which is above max_new_tokens, {max_new_tokens}"
            );
            return Err(errors::argument(why));
        }
        self.sampling.check()
    }

    /// A token for each row of `logits`, which is none of `banned`.
    fn choose(&self, logits: &Tensor, banned: &[i32]) -> Result<Vec<i32>> {
        let batch = logits.shape()[0];
        let mut drawn = vec![0.0f32; batch];
        if self.sampling.draws() {
            drawn = logits
                .engine()
                .random(
                    [batch],
                    Distribution::Uniform {
                        low: 0.0,
                        high: 1.0,
                    },
                )?
                .to_vec()?;
        }
        let mut values = logits.to_vec::<f32>()?;
        if values.iter().any(|logit| logit.is_nan()) {
            return Err(errors::argument("the model's logits are NaN")
                .with_help("its training may have diverged"));
        }
        let choose = |(row, drawn): (&mut [f32], f32)| {
            for &id in banned {
                if let Some(logit) = row.get_mut(id as usize) {
                    *logit = f32::NEG_INFINITY;
                }
            }
            self.sampling.choose(row, drawn.into()) as i32
        };
        Ok(values
            .chunks_mut(logits.size() / batch)
            .zip(drawn)
            .map(choose)
            .collect())
    }
}
