//! Models in Hugging Face's folders. tests/interop/check_transformers.py records the cases.

mod hub;
mod tokenizers;

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::{Folder, Outcome, nnscript, root};

const VOCABULARY: &str = include_str!("vocab.txt");

fn cases() -> PathBuf {
    root().join("tests/pretrained/cases")
}

fn run(folder: &Folder, script: &str, argument: String) -> Outcome {
    folder.run(&["--quiet", "-e", script, &argument])
}

fn checks_itself(script: &str) {
    let outcome = run(
        &Folder::new(),
        script,
        format!("cases={}", cases().display()),
    );
    assert_eq!(outcome.succeeds().stderr, "");
}

/// A folder with a copy of a case, whose configuration has these changes.
fn copy_of(case: &str, changes: Value) -> Folder {
    let folder = Folder::new();
    for file in fs::read_dir(cases().join(case))
        .unwrap()
        .map(Result::unwrap)
    {
        fs::copy(file.path(), folder.path("").join(file.file_name())).unwrap();
    }
    let mut config: Value =
        serde_json::from_slice(&fs::read(folder.path("config.json")).unwrap()).unwrap();
    config
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    folder.with("config.json", config.to_string())
}

/// A cache for `HF_HUB_CACHE`, with tiny models under the names that the manual and the examples use.
pub fn stand_in_cache() -> Folder {
    const SMOLLM: &str = "models--HuggingFaceTB--SmolLM2-135M-Instruct";
    const DISTILBERT: &str = "models--distilbert--distilbert-base-uncased";
    // The topics of examples/data/tickets.csv can be told by their words.
    let tickets = fs::read_to_string(root().join("examples/data/tickets.csv"))
        .unwrap()
        .to_lowercase();
    let words = std::collections::BTreeSet::from_iter(
        tickets.split(|letter: char| !letter.is_alphabetic()),
    );
    let words = words
        .into_iter()
        .filter(|word| !word.is_empty() && !VOCABULARY.lines().any(|known| known == *word));
    let vocabulary = String::from_iter(
        VOCABULARY
            .lines()
            .chain(words)
            .map(|word| format!("{word}\n")),
    );
    let distilbert = json!({
        "model_type": "distilbert", "vocab_size": vocabulary.lines().count(),
        "dim": 32, "n_heads": 2, "hidden_dim": 32, "n_layers": 1,
    });
    let smollm = json!({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 99, "eos_token_id": 1,
        "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 2,
    });
    let file = |model: &str, name: &str| format!("{model}/snapshots/0/{name}");
    let cache = Folder::new()
        .with(&format!("{DISTILBERT}/refs/main"), "0")
        .with(&file(DISTILBERT, "config.json"), distilbert.to_string())
        .with(&file(DISTILBERT, "vocab.txt"), vocabulary)
        .with(&format!("{SMOLLM}/refs/main"), "0")
        .with(&file(SMOLLM, "config.json"), smollm.to_string())
        .with(
            &file(SMOLLM, "tokenizer.json"),
            tokenizers::byte_level(&["<|im_start|>", "<|im_end|>"]),
        );
    let [distilbert, smollm] = [DISTILBERT, SMOLLM].map(|model| file(model, ""));
    cache
        .run(&[
            "-e",
            include_str!("random_weights.rhai"),
            &format!("distilbert={distilbert}"),
            &format!("llama={smollm}"),
        ])
        .succeeds();
    cache
}

#[test]
fn every_family_and_head_agrees_with_transformers() {
    let all = Vec::from_iter(
        fs::read_dir(cases())
            .unwrap()
            .map(|case| case.unwrap().path()),
    );
    assert_eq!(all.len(), 16);
    for case in all {
        let outcome = run(
            &Folder::new(),
            include_str!("agreement.rhai"),
            format!("source={}", case.display()),
        );
        assert_eq!(outcome.stderr, "", "{}", case.display());
        outcome.succeeds();
    }
}

#[test]
fn generating() {
    checks_itself(include_str!("generating.rhai"));
}

#[test]
fn adapting() {
    checks_itself(include_str!("adapting.rhai"));
}

#[test]
fn older_names_and_another_prefix_load_the_same() {
    let script = r#"let ids = tensor([[3, 4, 5]]);
        let expected = from_pretrained(".").predict(ids);
        let weights = load("model.safetensors");
        let renamed = #{ "cls.predictions.bias": ones([23]) };
        for name in weights.keys() {
            let older = `bert.${name}`;
            older.replace("LayerNorm.weight", "LayerNorm.gamma");
            older.replace("LayerNorm.bias", "LayerNorm.beta");
            renamed[older] = weights[name];
        }
        save("model.safetensors", renamed);
        assert_close(from_pretrained(".").predict(ids), expected);"#;
    copy_of("BertModel", json!({ "architectures": ["BertForMaskedLM"] })).checks_itself(script);
}

#[test]
fn a_new_head_is_announced_and_its_labels_are_saved() {
    let script = r#"let model = from_pretrained(".", #{ num_labels: 2 });
        model.metadata = model.metadata + #{ labels: ["no", "yes"] };
        model.save_pretrained("tuned");
        print(model.predict(tensor([[3, 4]])).shape);"#;
    let folder = copy_of("BertForSequenceClassification", json!({}));
    folder
        .eval(script)
        .succeeds()
        .says(&["suit classifier, so the head is new"])
        .prints("[1, 2]");
    folder.checks_itself(r#"assert(from_pretrained("tuned").metadata.labels == ["no", "yes"]);"#);
}

#[test]
fn a_configuration_that_is_not_implemented_or_does_not_fit_is_refused() {
    let cases: [(&str, Value, &[&str]); 10] = [
        (
            "BertModel",
            json!({ "model_type": "t5" }),
            &["config.json", "\"t5\"", "distilbert"],
        ),
        (
            "BertModel",
            json!({ "position_embedding_type": "relative_key" }),
            &["relative_key", "not implement"],
        ),
        (
            "BertModel",
            json!({ "hidden_act": "mish" }),
            &["hidden_act", "mish"],
        ),
        (
            "BertModel",
            json!({ "num_hidden_layers": 3 }),
            &["no weight", "encoder.layer.2."],
        ),
        (
            "BertModel",
            json!({ "num_hidden_layers": 1000000 }),
            &["num_hidden_layers", "1 to 256"],
        ),
        (
            "BertModel",
            json!({ "vocab_size": 24 }),
            &["word_embeddings", "[23, 8]", "[24, 8]"],
        ),
        (
            "BertModel",
            json!({ "num_attention_heads": 3 }),
            &["3 heads", "8 features"],
        ),
        (
            "GPT2LMHeadModel",
            json!({ "n_embd": "8" }),
            &["n_embd", "whole number"],
        ),
        (
            "LlamaForCausalLM",
            json!({ "rope_scaling": { "type": "yarn" } }),
            &["rope_scaling", "yarn"],
        ),
        (
            "LlamaForCausalLM",
            json!({ "quantization_config": { "bits": 4 } }),
            &["quantization_config"],
        ),
    ];
    for (case, changes, phrases) in cases {
        copy_of(case, changes)
            .eval(r#"from_pretrained(".")"#)
            .fails(phrases);
    }
}

#[test]
fn missing_and_broken_files_are_named() {
    let load = r#"from_pretrained(".")"#;
    let folder = copy_of("BertModel", json!({})).with("model.safetensors", "{}");
    folder.eval(load).fails(&["model.safetensors"]);
    fs::remove_file(folder.path("model.safetensors")).unwrap();
    folder
        .eval(load)
        .fails(&["neither model.safetensors", "pytorch_model.bin"]);
    let index = "model.safetensors.index.json";
    let folder = folder.with(index, r#"{"weight_map": {"a": "../other.safetensors"}}"#);
    folder
        .eval(load)
        .fails(&[index, "no name of a file beside it"]);
    folder
        .with(index, r#"{"weight_map": {"a": "gone.safetensors"}}"#)
        .eval(load)
        .fails(&["gone.safetensors"]);
}

#[test]
fn mistakes_are_named() {
    let folder = copy_of("GPT2LMHeadModel", json!({}));
    let cases: [(&str, &[&str]); 11] = [
        (
            r#"from_pretrained("nowhere")"#,
            &["nowhere", "HF_HUB_OFFLINE", "a folder that exists"],
        ),
        (
            r#"from_pretrained(".", #{ task: "translation" })"#,
            &["no task", "causal_lm"],
        ),
        (
            r#"from_pretrained(".", #{ num_labels: 2 })"#,
            &["num_labels has no use"],
        ),
        ("model.predict(ones([1, 17]))", &["17 steps", "at most 16"]),
        (
            "model.generate([1, 2], #{ max_new_tokens: 15 })",
            &["17 tokens", "at most 16"],
        ),
        (
            "model.generate([[1], []], #{ max_new_tokens: 2 })",
            &["each must have a token"],
        ),
        ("model.generate([1.5])", &["whole numbers"]),
        ("model.generate([23], #{ max_new_tokens: 2 })", &["23"]),
        (
            "model.generate([1], #{ top_k: 5 })",
            &["no effect", "temperature"],
        ),
        (
            r#"from_pretrained(".", #{ task: "features" }).generate([1])"#,
            &["only a language model"],
        ),
        (
            r#"Sequential([Input([1]), Dense(1)]).save_pretrained("out")"#,
            &["from_pretrained", "model.save"],
        ),
    ];
    for (script, phrases) in cases {
        folder
            .eval(&format!(r#"let model = from_pretrained("."); {script}"#))
            .fails(phrases);
    }
}

#[test]
fn adapters_of_version_1_load() {
    let script = format!(
        r#"let fixtures = {:?};
        let ids = tensor([[5, 9, 3]]);
        let whole = load_model(`${{fixtures}}/model_v1_adapters.safetensors`);
        let model = from_pretrained(".", #{{ dtype: "bfloat16" }});
        let untuned = model.predict(ids);
        model.load_lora_weights(`${{fixtures}}/adapters_v1.safetensors`);
        assert_close(model.predict(ids), whole.metadata.predicted);
        assert_close(whole.predict(ids), whole.metadata.predicted);
        assert((untuned - model.predict(ids)).abs().max() > 0.01);"#,
        root().join("tests/fixtures")
    );
    copy_of("GPT2ForSequenceClassification", json!({})).checks_itself(&script);
}

#[test]
fn padding_is_left_out_and_changes_nothing() {
    let folder = copy_of(
        "LlamaForSequenceClassification",
        json!({ "max_position_embeddings": 300 }),
    );
    folder.eval(include_str!("padding.rhai")).succeeds();
}

#[test]
fn a_fit_of_unequal_rows_takes_what_its_plan_says() {
    let script = r#"let model = from_pretrained(".");
        let mask = arange(512).expand_dims(0) < random_int([83, 1], 1, 400);
        let x = #{ input_ids: random_int([83, 512], 0, 23), attention_mask: mask };
        let y = random_int([83], 0, 3);
        model.compile(Adam(), SparseCategoricalCrossentropy(#{ from_logits: true }));
        let options = #{ batch_size: 2, epochs: 2, validation_split: 0.1, verbose: 0 };
        let plan = model.plan(x, y, options);
        let data = memory().bytes - plan.weights;
        let before = memory().peak_bytes;
        model.fit(x, y, options);
        assert(memory().peak_bytes > before);
        assert(memory().peak_bytes == data + plan.total, `${memory().peak_bytes - data}, not ${plan}`);"#;
    copy_of(
        "LlamaForSequenceClassification",
        json!({ "max_position_embeddings": 512 }),
    )
    .checks_itself(script);
}

#[test]
fn the_examples_learn_from_tiny_models() {
    let cache = stand_in_cache();
    let run = |name: &str, arguments: [&str; 3]| {
        let mut command = nnscript();
        command
            .current_dir(cache.path(""))
            .env("HF_HUB_CACHE", cache.path(""));
        let script = root().join("examples/pretrained").join(name);
        Outcome::of(command.arg(script).args(arguments)).succeeds()
    };
    // With no pretraining, 48 rows teach it little about the rest.
    run(
        "classify.rhai",
        ["learning_rate=0.005", "epochs=15", "expect=0.4"],
    )
    .says(&[" accuracy: 1.0000"]);
    run(
        "lora.rhai",
        ["learning_rate=0.01", "epochs=300", "--memory-limit=8MB"],
    );
}
