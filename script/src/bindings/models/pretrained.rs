//! Models from the folders and the hub of Hugging Face's transformers.

use std::path::{Path, PathBuf};

use nnscript_core::nn::Model;
use nnscript_core::{DType, Tensor};
use nnscript_io::formats::unreadable;
use nnscript_io::pretrained::{self, Generation, Options, Sampling, Source, Task};
use rhai::Dynamic;

use super::building::model;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::{OneOrMore, is_tensor};
use crate::bindings::calls::registry::{Function, function};
use crate::fault::Result;
use crate::hub::{HubFile, is_plain};

/// As in `refs/pr/1`.
const MAX_REVISION_PARTS: usize = 8;

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "from_pretrained(source, #{ task, num_labels, dtype: \"float32\", revision })",
            "A BERT, DistilBERT, RoBERTa, GPT-2, Llama, ViT or ResNet, from a folder or by its name on the Hugging \
             Face Hub. `task` is \
             `\"features\"`, `\"classification\"`, `\"token_classification\"` or `\"causal_lm\"`, by default what the \
             checkpoint has. With `\"bfloat16\"`, the matrices below the head are frozen in that type.",
            from_pretrained,
        ),
        function(
            "model.generate(input_ids, #{ max_new_tokens: 20, min_new_tokens: 0, temperature: 0.0, top_k, top_p, \
             eos_token_id })",
            "Each prompt and its continuation by a language model, as rows padded on the right. The prompts are a \
             tensor, arrays of any lengths, or `#{ input_ids, attention_mask }`. At temperature 0, each token is the \
             likeliest.",
            generate,
        ),
        function(
            "model.save_pretrained(path)",
            "Writes such a model as a folder that transformers opens.",
            |call| {
                Ok(pretrained::save(
                    &call.get::<PathBuf>("path")?,
                    &model(call)?,
                )?)
            },
        ),
    ]
}

/// Has `read` go through the files of the call's `source`: a folder if there is one, or else a model on the hub.
pub(super) fn with_source<T>(
    call: &Call,
    read: impl FnOnce(&Source) -> nnscript_core::Result<T>,
) -> Result<T> {
    let run = call.site.run;
    let model: String = call.get("source")?;
    let revision: Option<String> = call.get("revision")?;
    let name = Path::new(&model);
    let folder = run.admit(name);
    if let Ok(folder) = &folder
        && folder.is_dir()
    {
        if revision.is_some() {
            return Err(call.misuse(format!(
                "revision is for a model on the hub, but {model} is a folder"
            )));
        }
        // Each file is admitted too, since it may be a link.
        let find = |file: &str| {
            folder
                .join(file)
                .exists()
                .then(|| run.admit(name.join(file)))
                .transpose()
        };
        return Ok(read(&Source::new(name, find))?);
    }

    let is_name = is_plain(&model, 2) && !folder.as_ref().is_ok_and(|path| path.exists());
    let Some(hub) = run.hub().filter(|_| is_name) else {
        if is_name {
            let why = "there is no such folder to use, and this program does not let scripts download models";
            return Err(unreadable(name, why).into());
        }
        return Err(unreadable(&folder?, "there is no such folder")
            .with_help("give the folder that has config.json, or a name such as \"google-bert/bert-base-uncased\"")
            .into());
    };
    let revision = revision.as_deref().unwrap_or("main");
    if !is_plain(revision, MAX_REVISION_PARTS) {
        return Err(call.misuse(format!("{revision:?} is no branch, tag or commit")));
    }
    let find = |file: &str| {
        if !is_plain(file, 1) {
            return Err(unreadable(
                name,
                format!("it lists {file:?}, which is no plain name of a file"),
            ));
        }
        hub.fetch(
            HubFile {
                model: &model,
                revision,
                name: file,
            },
            &*run.host,
        )
    };
    Ok(read(&Source::new(name, find))?)
}

fn from_pretrained(call: &Call) -> Result<Model> {
    let in_bfloat16 = match call.get("dtype")? {
        DType::F32 => false,
        DType::BF16 => true,
        other => return Err(call.misuse(format!("dtype must be float32 or bfloat16, not {other}"))),
    };
    let options = Options {
        in_bfloat16,
        task: call
            .get::<Option<String>>("task")?
            .as_deref()
            .map(Task::named)
            .transpose()?,
        num_labels: call.get("num_labels")?,
    };
    let loaded = with_source(call, |source| {
        pretrained::load(source, call.engine(), options)
    })?;
    if !loaded.new_layers.is_empty() {
        let layers = loaded.new_layers.join(", ");
        call.site.run.warn(&format!(
            "the checkpoint has no weights that suit {layers}, so the head is new; train it before relying on it"
        ));
    }
    Ok(loaded.model)
}

fn generate(call: &Call) -> Result<Tensor> {
    let ends = call.get::<Option<OneOrMore<usize>>>("eos_token_id")?;
    let options = Generation {
        max_new_tokens: call.get("max_new_tokens")?,
        min_new_tokens: call.get("min_new_tokens")?,
        eos_token_ids: ends.map(|ends| {
            ends.0
                .into_iter()
                .map(|id| id.try_into().unwrap_or(i32::MAX))
                .collect()
        }),
        sampling: Sampling {
            temperature: call.get("temperature")?,
            top_k: call.get("top_k")?,
            top_p: call.get("top_p")?,
        },
    };
    let given: Dynamic = call.get("input_ids")?;
    Ok(pretrained::generate(
        &model(call)?,
        &prompts(call, &given)?,
        &options,
    )?)
}

/// The tokens of each prompt, without padding. A single row is one prompt.
pub(super) fn prompts(call: &Call, given: &Dynamic) -> Result<Vec<Vec<i32>>> {
    if let Ok(items) = given.as_array_ref()
        && items.iter().any(|item| item.is_array() || is_tensor(item))
    {
        let each = items.iter().map(|item| rows_of_ids(call, item, "a prompt"));
        return Ok(each.collect::<Result<Vec<_>>>()?.concat());
    }
    let Ok(named) = given.as_map_ref() else {
        return rows_of_ids(call, given, "input_ids");
    };
    let Some(ids) = named.get("input_ids") else {
        return Err(call.misuse("the map has no input_ids"));
    };
    let mut prompts = rows_of_ids(call, ids, "input_ids")?;
    if let Some(mask) = named.get("attention_mask") {
        let mask = rows_of_ids(call, mask, "attention_mask")?;
        if !mask.iter().map(Vec::len).eq(prompts.iter().map(Vec::len)) {
            return Err(call.misuse("attention_mask must have the shape of input_ids"));
        }
        for (prompt, mask) in prompts.iter_mut().zip(mask) {
            let mut counts = mask.into_iter();
            prompt.retain(|_| counts.next() != Some(0));
        }
    }
    Ok(prompts)
}

fn rows_of_ids(call: &Call, value: &Dynamic, name: &str) -> Result<Vec<Vec<i32>>> {
    let tensor: Tensor = call.site.convert(value, name)?;
    let ids = tensor.astype(DType::I32)?;
    if !(1..=2).contains(&tensor.rank())
        || ids.not_equal(&tensor)?.to_vec::<bool>()?.contains(&true)
    {
        return Err(call.misuse(format!(
            "{name} must be whole numbers in one or two axes, not {}",
            tensor.spec()
        )));
    }
    let length = tensor.shape()[tensor.rank() - 1];
    let rows = if tensor.rank() == 1 {
        1
    } else {
        tensor.shape()[0]
    };
    let ids = ids.to_vec::<i32>()?;
    Ok((0..rows)
        .map(|row: usize| ids[row * length..][..length].to_vec())
        .collect())
}
