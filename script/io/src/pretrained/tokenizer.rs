//! A checkpoint's tokenizer, which the `tokenizers` crate runs.

use std::path::Path;

use nnscript_core::{Engine, Error, Result, Tensor};
use nnscript_engine::budget::room_below;
use serde_json::{Value as Json, json};
use tokenizers::{DecodeOptions, EncodeOptions, Encoding, Override, TruncationParams};

use super::config::Config;
use super::{CONFIG_FILE, Source};
use crate::formats::{
    check_room, in_file, json, make_parent, read_text, unreadable, unwritable, write_whole,
};
use crate::{errors, names};

const DEFINITION_FILE: &str = "tokenizer.json";
const SETTINGS_FILE: &str = "tokenizer_config.json";
const VOCABULARY_FILE: &str = "vocab.txt";
const MAX_BYTES: u64 = 256 << 20;
/// The most tokens in a row. A `model_max_length` above this stands for no limit.
const MAX_LENGTH: u64 = 1 << 24;

/// The special tokens by their setting, and what BERT, RoBERTa and GPT-2 call them where it is left out.
const SPECIAL_TOKENS: [(&str, &[&str]); 7] = [
    ("unk_token", &["[UNK]", "<unk>", "<|endoftext|>"]),
    ("cls_token", &["[CLS]", "<s>"]),
    ("sep_token", &["[SEP]", "</s>"]),
    ("mask_token", &["[MASK]", "<mask>"]),
    ("pad_token", &["[PAD]", "<pad>"]),
    ("bos_token", &["<s>", "<|endoftext|>"]),
    ("eos_token", &["</s>", "<|endoftext|>"]),
];

/// Turns text into a model's token ids, and back.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The text of its `tokenizer.json`.
    definition: String,
    settings: Config,
    has_token_types: bool,
}

/// The options of [`Tokenizer::encode`].
pub struct Encode {
    /// Longer rows are cut to this many tokens.
    pub max_length: Option<usize>,
    /// Shorter rows are padded to this many. By default, to the longest.
    pub pad_to: Option<usize>,
    /// Whether to add those that the model expects, such as `[CLS]`.
    pub add_special_tokens: bool,
}

impl Tokenizer {
    /// Reads `tokenizer.json`, or else BERT's `vocab.txt`.
    pub fn load(source: &Source) -> Result<Self> {
        let optional = |name| {
            source
                .find(name)?
                .map_or(Ok(Config::default()), |path| Config::read(&path))
        };
        let mut settings = optional("special_tokens_map.json")?;
        settings.extend(optional(SETTINGS_FILE)?);

        let (path, definition) = if let Some(path) = source.find(DEFINITION_FILE)? {
            let text = read_text(&path, MAX_BYTES)?;
            (path, text)
        } else if let Some(path) = source.find(VOCABULARY_FILE)? {
            let words = read_text(&path, MAX_BYTES)?;
            let definition = word_piece(&words, &settings, &optional("added_tokens.json")?)
                .map_err(in_file(&path))?;
            (path, definition.to_string())
        } else {
            let why = format!("it has neither {DEFINITION_FILE} nor {VOCABULARY_FILE}");
            return Err(unreadable(source.name, why)
                .with_help("open its tokenizer in transformers, and call save_pretrained"));
        };
        let inner = tokenizers::from_str(&definition).map_err(|error| unreadable(&path, error))?;

        let has_token_types = match optional(CONFIG_FILE)?.get("model_type") {
            Some(model_type) => model_type == "bert",
            None => inner.token_to_id("[CLS]").is_some(),
        };
        Ok(Self {
            inner,
            definition,
            settings,
            has_token_types,
        })
    }

    /// Writes the two files that transformers opens it from.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let path = folder.join(DEFINITION_FILE);
        make_parent(&path).map_err(|error| unwritable(folder, error))?;
        write_whole(&path, |file| file.write_all(self.definition.as_bytes()))?;
        json::write(
            &folder.join(SETTINGS_FILE),
            &self.settings.clone().into_value(),
        )
    }

    /// A model's inputs by name, with a row for each text or each pair of texts, padded on the right.
    pub fn encode(
        &self,
        engine: &Engine,
        texts: Vec<String>,
        seconds: Option<Vec<String>>,
        options: &Encode,
    ) -> Result<Vec<(&'static str, Tensor)>> {
        let rows = self.rows(texts, seconds, options)?;
        let longest = rows.iter().map(Encoding::len).max().unwrap_or(0);
        let length = options.pad_to.unwrap_or(longest);
        if length as u64 > MAX_LENGTH {
            return Err(errors::argument(format!(
                "a row may have up to {MAX_LENGTH} tokens, not {length}"
            )));
        }
        if longest > length {
            return Err(errors::argument(format!(
                "a text has {longest} tokens, and max_length is {length}"
            ))
            .with_help("leave out truncation: false"));
        }
        let shape = [rows.len(), length];
        let bytes = rows
            .len()
            .saturating_mul(length)
            .saturating_mul(size_of::<i32>());
        check_room(
            bytes,
            room_below(engine, bytes).map(|(free, _)| free),
            "the ids",
        )?;
        let table = |filler: i32, value: fn(&Encoding, usize) -> i32| {
            let mut values = Vec::with_capacity(rows.len() * length);
            for row in &rows {
                values.extend((0..row.len()).map(|step| value(row, step)));
                values.extend(std::iter::repeat_n(filler, length - row.len()));
            }
            engine.tensor(shape, &values)
        };

        // GPT-2 has no token for padding. Any will do, since the mask hides it.
        let filler = self
            .special_id("pad_token")
            .or(self.special_id("eos_token"))
            .unwrap_or(0);
        let mut inputs = vec![
            (
                "input_ids",
                table(filler as i32, |row, step| row.ids()[step] as i32)?,
            ),
            ("attention_mask", table(0, |_, _| 1)?),
        ];
        if self.has_token_types {
            let types = table(0, |row, step| {
                row.type_ids().map_or(0, |types| types[step].into())
            })?;
            inputs.push(("token_type_ids", types));
        }
        Ok(inputs)
    }

    fn rows(
        &self,
        texts: Vec<String>,
        seconds: Option<Vec<String>>,
        options: &Encode,
    ) -> Result<Vec<Encoding>> {
        let templates = self.inner.get_post_processor();
        let template = if seconds.is_some() {
            templates.pair()
        } else {
            templates.single()
        };
        let added = if options.add_special_tokens {
            template.n_special()
        } else {
            0
        };
        // The padding and the truncation that a tokenizer.json was saved with are left behind, as in transformers.
        let truncation = match options.max_length {
            Some(length) if length <= added => {
                let why = format!(
                    "max_length is {length}, which leaves no room beside {added} special tokens"
                );
                return Err(errors::argument(why));
            }
            Some(length) => Override::With(TruncationParams::new(length)),
            None => Override::Off,
        };
        let settings = EncodeOptions::default()
            .with_add_special_tokens(options.add_special_tokens)
            .without_padding()
            .with_truncation(truncation);
        let pending = match seconds {
            None => self.inner.encode(texts, &settings),
            Some(seconds) if seconds.len() == texts.len() => self
                .inner
                .encode(Vec::from_iter(texts.into_iter().zip(seconds)), &settings),
            Some(seconds) => {
                let why = format!(
                    "there are {} texts, but text_pair has {}",
                    texts.len(),
                    seconds.len()
                );
                return Err(errors::argument(why));
            }
        };
        pending.wait().map_err(failed)
    }

    /// The tokens of a text, with no special ones added.
    pub fn tokenize(&self, text: String) -> Result<Vec<String>> {
        let options = Encode {
            max_length: None,
            pad_to: None,
            add_special_tokens: false,
        };
        let rows = self.rows(vec![text], None, &options)?;
        let ids = rows.iter().flat_map(Encoding::ids);
        Ok(ids.filter_map(|&id| self.inner.id_to_token(id)).collect())
    }

    /// The text of some tokens.
    pub fn decode(&self, ids: &[i32], skip_special_tokens: bool) -> Result<String> {
        let known = |&id: &i32| {
            let known = u32::try_from(id)
                .ok()
                .filter(|&id| self.inner.id_to_token(id).is_some());
            known.ok_or_else(|| {
                errors::argument(format!(
                    "there is no token {id} among the tokenizer's {}",
                    self.vocab_size()
                ))
            })
        };
        let ids = ids.iter().map(known).collect::<Result<Vec<_>>>()?;
        let options = DecodeOptions::default().with_skip_special_tokens(skip_special_tokens);
        self.inner.decode(&ids, &options).map_err(failed)
    }

    /// The id of a token, if it has it.
    pub fn token_to_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// The id of the special token that a setting such as `pad_token` names.
    pub fn special_id(&self, setting: &str) -> Option<u32> {
        if let Some(token) = named_token(&self.settings, setting) {
            return self.token_to_id(token);
        }
        let (_, usual) = SPECIAL_TOKENS.iter().find(|(known, _)| *known == setting)?;
        usual.iter().find_map(|token| self.token_to_id(token))
    }

    /// The number of tokens, with the added ones.
    pub fn vocab_size(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    /// The most tokens that its model takes, if it says.
    pub fn model_max_length(&self) -> Option<usize> {
        let length = self
            .settings
            .get("model_max_length")
            .or(self.settings.get("max_len"))?;
        length
            .as_u64()
            .filter(|&length| length <= MAX_LENGTH)
            .map(|length| length as usize)
    }
}

fn failed(error: tokenizers::Error) -> Error {
    errors::argument(format!("the tokenizer failed: {error}"))
}

/// A token is given as its text, or as a map with that under `content`.
fn named_token<'a>(settings: &'a Config, setting: &str) -> Option<&'a str> {
    let token = settings.get(setting)?;
    token.as_str().or(token["content"].as_str())
}

/// What the `tokenizer.json` of BERT's tokenizer would be, for a vocabulary with a token on each line.
fn word_piece(lines: &str, settings: &Config, added: &Config) -> Result<Json> {
    settings.require("do_basic_tokenize", true)?;
    settings.require("never_split", Json::Null)?;
    let vocabulary: Json = lines
        .lines()
        .zip(0..)
        .map(|(token, id): (_, u32)| (token, json!(id)))
        .collect();
    let entry = |token: &str, id: &Json, is_special: bool| {
        json!({
            "id": id, "content": token, "special": is_special, "normalized": !is_special,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    };
    let mut tokens = Vec::new();
    let mut special = |setting: &str, usual: &str| {
        let token = named_token(settings, setting).unwrap_or(usual);
        let id = vocabulary.get(token).or(added.get(token));
        tokens.extend(id.map(|id| entry(token, id, true)));
        id.map(|id| json!([token, id])).ok_or_else(|| {
            errors::file(format!("it lacks the {setting}, {}", names::quoted(token)))
        })
    };
    let unknown = special("unk_token", "[UNK]")?;
    let start = special("cls_token", "[CLS]")?;
    let separator = special("sep_token", "[SEP]")?;
    // It works without these two.
    special("pad_token", "[PAD]").ok();
    special("mask_token", "[MASK]").ok();
    for (token, id) in added.entries() {
        if !tokens
            .iter()
            .take(SPECIAL_TOKENS.len())
            .any(|known| known["content"] == *token)
        {
            tokens.push(entry(token, id, false));
        }
    }
    tokens.sort_by_key(|token| token["id"].as_u64());

    Ok(json!({
        "version": "1.0",
        "added_tokens": tokens,
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": settings.flag("tokenize_chinese_chars", true)?,
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.flag("do_lower_case", true)?,
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "model": {
            "type": "WordPiece",
            "unk_token": unknown[0],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
        "post_processor": { "type": "BertProcessing", "cls": start, "sep": separator },
        "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
    }))
}
