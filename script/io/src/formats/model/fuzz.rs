//! Seeded fuzzing of what reads an architecture. A good description is changed at random, and must
//! then be refused or give a model that can be used, with no panic. `FUZZ_ROUNDS` makes it go on
//! for longer.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use nnscript::{Files, Host, Runner};
use nnscript_core::nn::{Model, Saved};
use nnscript_core::train::{Batch, Data, Fit};
use nnscript_core::{Engine, OPEN, Tensor};
use serde_json::{Value as Json, json};

use super::{file, keras, limits, onnx};
use crate::formats::{Location, fuzz::Dice, json, zip::Archive};

const MEMORY_LIMIT: usize = 20_000_000;

/// A model with custom operations, a custom loss and several kinds of layer, trained a little.
const ELABORATE: &str = r#"
    let x = Input([(), 2]);
    let gain = Variable(ones([2]));
    let y = Lambda(
        |x| (x * gain).flip(1).cumsum(1).pad([[0, 0], [1, 0], [0, 0]]) + random_normal([2])
    ).apply(x);
    y = TimeDistributed(
        Sequential([Dense(4), Reshape([2, 2, 1]), UpSampling2D(2), AveragePooling2D(2), Flatten()])
    ).apply(y);
    y = SimpleRNN(2, "relu").apply(Dropout(0.1).apply(y.slice(1, 0, 3)));
    let model = Model(
        x,
        concatenate(
            [y.softmax(), one_hot(y.argmax(1), 2), y.sort(1).mean(#{ axis: 1, keepdims: true })], 1
        )
    );
    model.compile(#{
        optimizer: Adam(CosineDecay(0.1, 9)), loss: |a, b| (a - b).abs(), metrics: ["mae", AUC()]
    });
    model.fit(ones([2, 3, 2]), ones([2, 5]), #{ verbose: 0 });
    model.save("elaborate");"#;

struct Silent;

impl Host for Silent {
    fn print(&self, _: &str) {}
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/fixtures")
        .join(name)
}

fn run(folder: &Path, engine: &Engine, script: &str) -> Result<(), nnscript::Error> {
    Runner::new(engine, Silent)
        .files(Files::Within(folder.into()))
        .run("fuzz", script)
}

impl Dice {
    /// Changes a few values, mostly into others of their kind so that the damage gets past the
    /// first checks.
    fn damage_json(&mut self, good: &Json) -> (Json, Vec<String>) {
        let mut damaged = good.clone();
        let mut changes = Vec::new();
        let mut places = Vec::new();
        pointers(good, String::new(), &mut places);
        for _ in 0..=self.below(2) {
            let place = &places[self.below(places.len())];
            let Some(value) = damaged.pointer_mut(place) else {
                continue;
            };
            let same_key = |other: &&String| other.rsplit('/').next() == place.rsplit('/').next();
            let alike: Vec<_> = places.iter().filter(same_key).collect();
            let numbers = [
                0,
                1,
                2,
                -1,
                -2,
                9,
                65_536,
                1 << 31,
                1 << 40,
                i64::MAX,
                i64::MIN,
            ];
            let others = [
                json!(null),
                json!([]),
                json!({}),
                json!(""),
                json!(true),
                json!(-0.5),
                json!(1e300),
                json!([[0]]),
            ];
            match (self.below(8), &mut *value) {
                (0..=4, Json::Number(_) | Json::Null) => {
                    *value = json!(numbers[self.below(numbers.len())])
                }
                (0..=4, Json::Bool(flag)) => *flag = !*flag,
                (0 | 1, Json::Array(items)) if !items.is_empty() => {
                    _ = items.remove(self.below(items.len()))
                }
                (2 | 3, Json::Array(items)) if !items.is_empty() => {
                    items.push(items[self.below(items.len())].clone())
                }
                (0..=6, _) => {
                    *value = good
                        .pointer(alike[self.below(alike.len())])
                        .unwrap()
                        .clone()
                }
                _ => *value = others[self.below(others.len())].clone(),
            }
            changes.push(format!("{place} = {value}"));
        }
        (damaged, changes)
    }
}

fn pointers(json: &Json, place: String, all: &mut Vec<String>) {
    match json {
        Json::Array(items) => (0..)
            .zip(items)
            .for_each(|(index, item)| pointers(item, format!("{place}/{index}"), all)),
        Json::Object(entries) => entries
            .iter()
            .for_each(|(key, item)| pointers(item, format!("{place}/{key}"), all)),
        _ => {}
    }
    all.push(place);
}

/// `attempt` gives whether its input was accepted, and what had been done to it. Both outcomes must
/// occur.
fn fuzz(
    usual_rounds: usize,
    mut attempt: impl FnMut(&mut Dice, &Engine, &mut Vec<String>) -> bool,
) {
    // A round here takes far longer than one of a data file.
    let thousands = std::env::var("FUZZ_ROUNDS")
        .map_or(1, |rounds| rounds.parse::<usize>().unwrap().div_ceil(1000));
    let rounds = usual_rounds * thousands;
    let engine = Engine::cpu();
    let mut accepted = 0;
    let mut panics = Vec::new();
    engine.set_memory_limit(Some(MEMORY_LIMIT));
    for round in 0..rounds {
        let mut dice = Dice((round as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mut changes = Vec::new();
        match catch_unwind(AssertUnwindSafe(|| {
            attempt(&mut dice, &engine, &mut changes)
        })) {
            Ok(is_accepted) => accepted += usize::from(is_accepted),
            Err(_) => panics.push(format!("round {round}: {changes:?}")),
        }
    }
    assert!(panics.is_empty(), "{}", panics.join("\n"));
    assert!(
        0 < accepted && accepted < rounds,
        "{accepted} of {rounds} were accepted"
    );
    assert_eq!(engine.memory().tensors, 0);
}

/// Does with a model what its user would. Each step may fail.
fn exercise(model: &Model) {
    let zeros = |ends: Vec<Tensor>| {
        let closed = |end: &Tensor| {
            Vec::from_iter(
                end.shape()
                    .iter()
                    .map(|&size| if size == OPEN { 3 } else { size }),
            )
        };
        ends.iter()
            .map(|end| model.engine().zeros(closed(end), end.dtype()))
            .collect::<Result<Vec<_>, _>>()
    };
    let _ = (model.summary(), model.to_saved());
    let _ = zeros(model.inputs()).and_then(|x| {
        let data = Data::rows(Batch::new(&x, &zeros(model.outputs())?))?;
        model.predict_data(&data, Default::default())?;
        let _ = onnx::translate(model);
        model.fit_data(&data, Fit::epochs(1))
    });
}

fn load_keras(contents: &keras::Contents, engine: &Engine) -> nnscript_core::Result<Model> {
    Ok(keras::load(Path::new("fuzz"), contents, engine, true)?.model)
}

#[test]
fn a_damaged_architecture_is_refused_or_usable() {
    let folder = tempfile::tempdir().unwrap();
    let host = Engine::cpu();
    run(folder.path(), &host, ELABORATE).unwrap();
    let from_keras = super::load(&fixture("keras_3_16.keras"), &host)
        .unwrap()
        .model
        .to_saved()
        .unwrap();
    let good = [
        file::read(&folder.path().join("elaborate"), &host).unwrap(),
        from_keras,
    ];
    let good = good.map(|saved| (json::from_value(&saved.config).unwrap(), saved.tensors));
    fuzz(200, |dice, engine, changes| {
        let ((config, tensors), damaged);
        (config, tensors) = good[dice.below(2)].clone();
        (damaged, *changes) = dice.damage_json(&config);
        let copy = |tensor: &Tensor| {
            engine.tensor_from_bytes(tensor.shape(), tensor.dtype(), &tensor.to_bytes()?)
        };
        let tensors = tensors
            .iter()
            .map(|(name, tensor)| (name.clone(), copy(tensor).unwrap()))
            .collect();
        limits::check_stored(&damaged).is_ok()
            && Model::from_saved(
                engine,
                Saved {
                    config: json::to_value(damaged),
                    tensors,
                },
            )
            .inspect(exercise)
            .is_ok()
    });
}

#[test]
fn a_damaged_keras_config_is_refused_or_usable() {
    let good = ["keras_3_16.keras", "keras_3_8.keras", "keras_text.keras"].map(fixture);
    fuzz(300, |dice, engine, changes| {
        let mut contents = keras::unzip(Location::Disk(&good[dice.below(good.len())])).unwrap();
        (contents.config, *changes) = dice.damage_json(&contents.config);
        load_keras(&contents, engine).inspect(exercise).is_ok()
    });
}

#[test]
fn a_damaged_config_of_keras_2_is_refused_or_usable() {
    let bytes = fs::read(fixture("keras_2.h5")).unwrap();
    let open = || keras::Weights::open(bytes.clone()).unwrap();
    let good = keras::legacy::description(&open()).unwrap();
    fuzz(200, |dice, engine, changes| {
        let damaged = &mut Json::Null;
        (*damaged, *changes) = dice.damage_json(&good);
        keras::legacy::contents(damaged.take(), open())
            .and_then(|contents| load_keras(&contents, engine))
            .inspect(exercise)
            .is_ok()
    });
}

impl Dice {
    fn damage_hdf5(&mut self, good: &[u8], changes: &mut Vec<String>) -> Vec<u8> {
        // Most of such a file is padding.
        let places = Vec::from_iter((0..good.len() - 8).filter(|&at| good[at] != 0));
        let mut bytes = good.to_vec();
        for _ in 0..=self.below(6) {
            let at = places[self.below(places.len())] + self.below(8);
            let byte = [0, 1, 0x7f, 0xff, self.below(256)][self.below(5)];
            let count = [1, 1, 4, 8][self.below(4)].min(bytes.len() - at);
            bytes[at..at + count].fill(byte as u8);
            changes.push(format!("{count} bytes at {at} = {byte}"));
        }
        bytes
    }
}

#[test]
fn damaged_keras_weights_are_refused_or_read() {
    let path = fixture("keras_3_16.keras");
    let mut archive = Archive::open(Location::Disk(&path)).unwrap();
    let good = archive.read("model.weights.h5", 1 << 20).unwrap();
    fuzz(100, |dice, engine, changes| {
        let bytes = dice.damage_hdf5(&good, changes);
        let mut contents = keras::unzip(Location::Disk(&path)).unwrap();
        let model = load_keras(&contents, engine).unwrap();
        let _ = keras::load_weights(Location::Memory(&bytes), &model);
        keras::Weights::open(bytes).is_ok_and(|weights| {
            contents.weights = weights;
            load_keras(&contents, engine).is_ok()
        })
    });
}

#[test]
fn a_damaged_h5_file_is_refused_or_read() {
    let good = fs::read(fixture("keras_2.h5")).unwrap();
    fuzz(100, |dice, engine, changes| {
        let bytes = dice.damage_hdf5(&good, changes);
        super::load_from(Location::Memory(&bytes), engine, true).is_ok()
    });
}

#[test]
fn a_damaged_backup_is_refused_or_resumed() {
    let script = fs::read_to_string(fixture("backup_v1.rhai")).unwrap();
    let good = fixture("backup_v1.safetensors");
    let good = file::read(&good, &Engine::cpu()).unwrap();
    let config = json::from_value(&good.config).unwrap();
    let folder = tempfile::tempdir().unwrap();
    fuzz(40, |dice, engine, changes| {
        let mut damaged = config.clone();
        (damaged["fit"], *changes) = dice.damage_json(&config["fit"]);
        let saved = Saved {
            config: json::to_value(damaged),
            tensors: good.tensors.clone(),
        };
        fs::create_dir_all(folder.path().join("backup")).unwrap();
        file::write(&folder.path().join("backup/fit-1.safetensors"), &saved).unwrap();
        run(folder.path(), engine, &script).is_ok()
    });
}

#[test]
fn any_flipped_bit_in_a_model_file_is_noticed() {
    let good = fs::read(fixture("model_v1.safetensors")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::cpu();
    let path = folder.path().join("model");
    let mut dice = Dice(1);
    let every_bit = std::env::var_os("FUZZ_ROUNDS").is_some();
    for at in 0..good.len() {
        let one = dice.below(8);
        for bit in if every_bit { 0..8 } else { one..one + 1 } {
            let mut bytes = good.clone();
            bytes[at] ^= 1 << bit;
            fs::write(&path, bytes).unwrap();
            assert!(
                super::load(&path, &engine).is_err(),
                "bit {bit} of byte {at} can be flipped"
            );
        }
    }
}
