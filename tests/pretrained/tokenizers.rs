//! `Tokenizer`. tests/interop/check_transformers.py compares published ones with transformers.

use serde_json::json;

use super::{VOCABULARY, copy_of};
use crate::harness::Folder;

/// A byte-level tokenizer as GPT-2's and Llama's are, with each printable character of ASCII and these special tokens.
pub fn byte_level(special: &[&str]) -> String {
    // Such a vocabulary spells a space and a newline with these two letters.
    let letters = ('!'..='~').chain(['Ġ', 'Ċ']).map(String::from);
    let tokens = special
        .iter()
        .map(|&token| token.to_owned())
        .chain(letters)
        .chain(["hi".to_owned()]);
    let vocabulary: serde_json::Value = tokens
        .zip(0..)
        .map(|(token, id): (_, u32)| (token, json!(id)))
        .collect();
    let added = special.iter().enumerate().map(|(id, token)| {
        json!({
            "id": id, "content": token, "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    });
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    let definition = json!({
        "version": "1.0",
        "truncation": { "direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0 },
        "added_tokens": Vec::from_iter(added),
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": { "type": "BPE", "vocab": vocabulary, "merges": ["h i"] },
    });
    definition.to_string()
}

#[test]
fn a_vocabulary_alone_gives_berts_tokenizer() {
    for vocabulary in [
        VOCABULARY.to_owned(),
        format!("\u{feff}{}", VOCABULARY.replace('\n', "\r\n")),
    ] {
        copy_of("BertModel", json!({}))
            .with("vocab.txt", vocabulary)
            .checks_itself(include_str!("tokenizers.rhai"));
    }
}

#[test]
fn its_settings_and_added_tokens_count() {
    Folder::new()
        .with("vocab.txt", VOCABULARY)
        .with("tokenizer_config.json", r#"{"do_lower_case": false, "model_max_length": 5}"#)
        .with("added_tokens.json", r#"{"nnscript": 23}"#)
        .eval(r#"print(Tokenizer(".").encode("Cafe nnscript The film", #{ truncation: true }).input_ids.to_array());"#)
        .prints("[[2, 21, 23, 1, 3]]");
}

#[test]
fn one_with_no_padding_token_pads_with_its_end_and_forgets_how_it_last_cut() {
    let script = r#"let tokenizer = Tokenizer(".");
        let batch = tokenizer.encode(["hi !\n", "!"]);
        assert(batch.keys() == ["attention_mask", "input_ids"]);
        assert(batch.input_ids.to_array() == [[98, 96, 2, 97], [2, 1, 1, 1]]);
        assert(tokenizer.decode(batch.input_ids) == ["hi !\n", "!"]);"#;
    Folder::new()
        .with("tokenizer.json", byte_level(&["<x>", "<|endoftext|>"]))
        .checks_itself(script);
}

#[test]
fn mistakes_are_named() {
    let folder = Folder::new()
        .with("good/vocab.txt", VOCABULARY)
        .with("bad/tokenizer.json", "{\"model\": 1}");
    let folder = folder.with("other/vocab.txt", "a\nb\n");
    let cases: [(&str, &[&str]); 11] = [
        (
            r#"Tokenizer(".")"#,
            &["neither tokenizer.json nor vocab.txt"],
        ),
        (r#"Tokenizer("bad")"#, &["tokenizer.json"]),
        (r#"Tokenizer("other")"#, &["vocab.txt", "unk_token"]),
        (
            r#"Tokenizer("good", #{ revision: "main" })"#,
            &["good is a folder"],
        ),
        (r#"t.encode(["a", ()])"#, &["texts must be a string"]),
        (
            r#"t.encode("a", #{ max_length: 2 })"#,
            &["no room beside 2 special tokens"],
        ),
        (
            r#"t.encode("a", #{ text_pair: ["a", "a"] })"#,
            &["1 texts", "text_pair has 2"],
        ),
        (
            r#"t.encode("a", #{ truncation: true })"#,
            &["give max_length"],
        ),
        (
            r#"t.encode("a", #{ padding: "max_length", max_length: 1 << 40 })"#,
            &["up to 16777216 tokens"],
        ),
        (r#"t.decode([5, -100])"#, &["no token -100", "23"]),
        (r#"t.decode([0.5])"#, &["whole numbers"]),
    ];
    for (script, phrases) in cases {
        folder
            .eval(&format!(r#"let t = Tokenizer("good"); {script}"#))
            .fails(phrases);
    }
}

#[test]
fn a_tokenizer_is_saved_only_where_files_are_granted() {
    let folder = Folder::new().with("inside/tokenizer.json", byte_level(&[]));
    let engine = nnscript_core::Engine::cpu();
    let runner = nnscript::Runner::new(&engine, Silent)
        .files(nnscript::Files::Within(folder.path("inside")));
    let script = format!(
        "Tokenizer({:?}).save_pretrained({:?})",
        folder.path("inside"),
        folder.path("outside")
    );
    let error = runner.run("test", &script).unwrap_err();
    assert!(error.to_string().contains("outside the folder"), "{error}");
    assert!(!folder.path("outside").exists());
}

struct Silent;

impl nnscript::Host for Silent {
    fn print(&self, _text: &str) {}
}
