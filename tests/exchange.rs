//! Models to and from Keras, ONNX and PyTorch. tests/interop has the checks that need those
//! installed.

use std::fs;
use std::io::{Cursor, Read, Write};

use serde_json::{Value as Json, json};
use zip::write::SimpleFileOptions;

use crate::harness::{Folder, SMALL_MODEL, assert_errors, eval, root, run};

const KERAS: &str = "tests/fixtures/keras_3_16.keras";

#[test]
fn a_keras_file_predicts_and_goes_on_training_as_in_keras() {
    for version in ["3_16", "3_8"] {
        let script = format!(
            r#"let model = load_model("tests/fixtures/keras_{version}.keras");
            let keras = load("tests/fixtures/keras_{version}.safetensors");
            let x = [keras.tokens, keras.image];
            assert_close(model.predict(x), keras.before, #{{ atol: 1e-6 }});
            print(model.fit(x, keras.y, #{{ epochs: 2, shuffle: false }}).keys());
            assert_close(model.predict(x), keras.after, #{{ atol: 1e-5 }});"#
        );
        assert!(
            !eval(&script)
                .prints(r#"["accuracy", "loss"]"#)
                .stderr
                .contains("warning")
        );
    }
    let shown = run(&["inspect", KERAS]).succeeds().stdout;
    assert!(
        ["saved by Keras 3.16", "kind (Dense)", "Optimizer: SGD"]
            .iter()
            .all(|it| shown.contains(it)),
        "{shown}"
    );
    let script = format!(
        "assert_no_leak(5, |round| load_model({KERAS:?}).count_params());
        load_model({KERAS:?}, #{{ compile: false }}).optimizer"
    );
    eval(&script).fails(&["has not been compiled"]);
}

#[test]
fn what_a_keras_file_says_of_masks_activations_and_frozen_layers_is_kept() {
    let script = r#"for name in ["explicit_mask", "layer_as_activation"] {
            let keras = load(`tests/fixtures/reported/${name}.npz`);
            assert_close(load_model(`tests/fixtures/reported/${name}.keras`).predict(keras.x), keras.y,
                #{ atol: 1e-5 });
        }
        print(load_model("tests/fixtures/reported/partly_frozen.keras").trainable_weights.len());"#;
    eval(script).prints("4");
}

const PREDICTIONS: &str = r#"let keras = load("tests/fixtures/keras_predictions.safetensors");"#;

#[test]
fn vocabularies_come_with_a_keras_file() {
    let script = r#"let rows = Table(#{
            text: ["a FINE film!", "dull; new", ()], city: ["Köln", (), "Paris"], code: [20000001, 3, 0],
            age: [5, 30, 70]
        });
        assert_close(load_model("tests/fixtures/keras_text.keras").predict(rows), keras.keras_text, #{ atol: 1e-5 });"#;
    eval(&format!("{PREDICTIONS} {script}")).succeeds();
}

#[test]
fn h5_files_of_keras_2_and_3_are_loaded() {
    let folder = Folder::new();
    let script = format!(
        r#"{PREDICTIONS} let model = load_model("tests/fixtures/keras_2.h5");
        model.save({copy:?});
        for model in [model, load_model({copy:?})] {{
            assert_close(model.predict(keras.ids), keras.keras_2, #{{ atol: 1e-6 }});
        }}
        print(model.fit(keras.ids, keras.keras_2, #{{ verbose: 0 }}).keys());
        model.load_weights("tests/fixtures/keras_2.h5");
        assert_close(model.predict(keras.ids), keras.keras_2, #{{ atol: 1e-6 }});
        print(load_model("tests/fixtures/reported/legacy.h5").predict(ones([1, 2])).item());"#,
        copy = folder.path("copy.safetensors")
    );
    let outcome = eval(&script).prints("[\"accuracy\", \"loss\"]\n6.0");
    assert!(!outcome.stderr.contains("warning"), "{}", outcome.stderr);
}

#[test]
fn a_file_of_weights_alone_has_to_suit_the_model() {
    let setup = format!(
        r#"{PREDICTIONS} let path = "tests/fixtures/keras_3.weights.h5";
        fn stack(rest) {{ Sequential([Input([4]), Dense(3), Sequential([Dense(3), BatchNormalization()])] + rest) }}"#
    );
    eval(&format!(
        "{setup} let model = stack([Dropout(0.1), Dense(2)]); model.load_weights(path);
        assert_close(model.predict(keras.ids), keras.keras_3_weights, #{{ atol: 1e-6 }});
        let other = stack([Dense(5)]); let before = other.predict(keras.ids);
        try {{ other.load_weights(path); }} catch {{ assert_close(other.predict(keras.ids), before); print(1); }}"
    ))
    .prints("1");
    assert_errors(
        &setup,
        &[
            (
                "load_model(path)",
                &["weights, and no model", "load_weights"],
            ),
            (
                "stack([]).load_weights(path)",
                &["/layers/dense_1", "has no layer"],
            ),
            (
                "stack([Dense(5)]).load_weights(path)",
                &["[3, 2]", "[3, 5]"],
            ),
            (
                "stack([Dense(2), Dense(2)]).load_weights(path)",
                &["2 weights, but 0 are stored"],
            ),
            (
                "Sequential([Dense(2)]).load_weights(path)",
                &["no weights to load", "Input"],
            ),
            (
                "stack([]).load_weights(\"tests/fixtures/keras_2.h5\")",
                &["weights of 8 layers", "has 2"],
            ),
        ],
    );
}

/// A folder whose `m.keras` is the fixture with one of its entries changed.
fn repacked(changed: &str, change: impl Fn(Vec<u8>) -> Vec<u8>) -> Folder {
    let mut archive = zip::ZipArchive::new(fs::File::open(root().join(KERAS)).unwrap()).unwrap();
    let mut writer = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).unwrap();
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        writer
            .start_file(entry.name(), SimpleFileOptions::default())
            .unwrap();
        writer
            .write_all(&if entry.name() == changed {
                change(bytes)
            } else {
                bytes
            })
            .unwrap();
    }
    Folder::new().with("m.keras", writer.finish().unwrap().into_inner())
}

fn with_config(change: impl Fn(&mut Json)) -> Folder {
    repacked("config.json", |bytes| {
        let mut config = serde_json::from_slice(&bytes).unwrap();
        change(&mut config);
        config.to_string().into()
    })
}

fn layer<'a>(config: &'a mut Json, name: &str) -> &'a mut Json {
    config["config"]["layers"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .find(|layer| layer["name"] == name)
        .unwrap()
}

const LOAD: &str = "load_model(\"m.keras\")";

#[test]
fn what_a_keras_file_needs_and_we_lack_is_named() {
    let two_layers = with_config(|config| {
        layer(config, "kind")["class_name"] = json!("ConvLSTM2D");
        layer(config, "sequential")["config"]["layers"][1]["class_name"] = json!("Lambda");
    });
    two_layers.eval(LOAD).fails(&[
        "cannot read m.keras",
        "lacks: ConvLSTM2D, Lambda",
        "never run",
    ]);
    for (key, value, phrase) in [
        ("/module", json!("my_layers"), "lacks: Dense"),
        (
            "/config/kernel_constraint",
            json!({ "class_name": "MyConstraint" }),
            "kernel_constraint: \"MyConstraint\" is not",
        ),
        (
            "/config/activation",
            json!("sparsemax"),
            "\"sparsemax\" is unknown or not implemented",
        ),
        (
            "/config/dtype",
            json!("int8_from_float32"),
            "\"int8_from_float32\" is not implemented",
        ),
        (
            "/inbound_nodes/0/kwargs",
            json!({ "gain": 2 }),
            "calling it with \"gain\"",
        ),
    ] {
        with_config(|config| *layer(config, "kind").pointer_mut(key).unwrap() = value.clone())
            .eval(LOAD)
            .fails(&[phrase]);
    }
    with_config(|config| config["class_name"] = json!("MyModel"))
        .eval(LOAD)
        .fails(&["\"MyModel\", whose code"]);

    let residual = with_config(|config| {
        layer(config, "add")["inbound_nodes"][0]["args"][0][0]["config"]["keras_history"][0] =
            json!("embedding");
    });
    residual
        .eval(LOAD)
        .succeeds()
        .says(&["Keras drops the mask", "\"multi_head_attention\""]);

    let custom_loss =
        with_config(|config| config["compile_config"]["loss"] = json!({ "class_name": "Circle" }));
    custom_loss
        .eval(LOAD)
        .succeeds()
        .says(&["left uncompiled", "\"Circle\" is not implemented"]);
}

#[test]
fn a_keras_file_that_is_damaged_or_of_another_kind_is_refused() {
    let good = fs::read(root().join(KERAS)).unwrap();
    let mut flipped = good.clone();
    flipped[good.len() - 5000] ^= 1;
    let version = |number: &'static str| {
        repacked("metadata.json", move |_| {
            json!({ "keras_version": number }).to_string().into()
        })
    };
    let own_input = |config: &mut Json| {
        layer(config, "kind")["inbound_nodes"][0]["args"][0]["config"]["keras_history"][0] =
            json!("kind");
    };
    for (folder, phrase) in [
        (
            Folder::new().with("m.keras", &good[..good.len() / 2]),
            "not a whole zip archive",
        ),
        (Folder::new().with("m.keras", flipped), "checksum"),
        (
            Folder::new().with("m.keras", b"\x89HDF\r\n\x1a\n and so on"),
            "HDF5",
        ),
        (version("1.2.2"), "Keras 2 and 3"),
        (version("4.0.0"), "Keras 2 and 3"),
        (
            repacked("config.json", |_| b"[".repeat(100_000)),
            "nested more than 127 deep",
        ),
        (
            repacked("config.json", |_| b"[0,".repeat(2_000_000)),
            "the limit is 1000000",
        ),
        (
            repacked("config.json", |_| vec![b' '; 33_000_000]),
            "the limit is 32000000",
        ),
        (
            repacked("model.weights.h5", |bytes| bytes[..2000].into()),
            "its HDF5 data is damaged",
        ),
        (
            with_config(|config| layer(config, "kind")["config"]["units"] = json!(1u64 << 40)),
            "1099511627776",
        ),
        (
            with_config(|config| layer(config, "kind")["config"]["use_bias"] = json!(false)),
            "1 weights, but 2",
        ),
        (with_config(own_input), "depends on its own output"),
    ] {
        folder
            .run(&["--memory-limit", "1MB", "-e", LOAD])
            .fails(&["cannot read m.keras", phrase]);
    }
}

#[test]
fn a_small_keras_file_cannot_claim_endless_work() {
    let doubled = |inner: Json, id: usize| {
        let layers = [
            inner,
            json!({ "module": "keras.layers", "class_name": "ReLU", "shared_object_id": id - 1 }),
        ];
        json!({
            "module": "keras",
            "class_name": "Sequential",
            "shared_object_id": id,
            "config": { "layers": layers },
        })
    };
    let leaf = json!({ "module": "keras.layers", "class_name": "ReLU", "shared_object_id": 0 });
    let mut bomb = (1..30).fold(leaf, doubled);
    bomb["build_config"] = json!({ "input_shape": [null, 1] });
    with_config(|config| *config = bomb.clone())
        .eval(LOAD)
        .fails(&["more than 200000 steps"]);
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

#[test]
fn an_onnx_file_has_the_models_names_weights_and_operators_and_no_training() {
    let script = r#"let all = #{ return_sequences: true };
        let model = Sequential([
            Input([(), 2]),
            Conv1D(2, 2),
            Dropout(0.5),
            LSTM(2, all),
            Masking(),
            GRU(2),
            Dense(1, #{ name: "price" })
        ]);
        model.get_layer("price").set_weights([tensor([[1.5], [-2.25]]), tensor([7.0])]);
        model.metadata = #{ unit: "kg" };
        assert_no_leak(4, |round| model.export_onnx("a.onnx"));
        model.save("m");
        load_model("m").export_onnx("b.onnx");"#;
    let folder = Folder::new();
    folder.eval(script).succeeds();
    let file = fs::read(folder.path("a.onnx")).unwrap();
    assert!(file == fs::read(folder.path("b.onnx")).unwrap());
    for text in [
        "batch",
        "input_axis_1",
        "price/kernel",
        "\"\x04Conv",
        "\"\x04LSTM",
        "\"\x04Scan",
        r#"{"unit":"kg"}"#,
    ] {
        assert!(contains(&file, text.as_bytes()), "{text:?}");
    }
    assert!(
        contains(
            &file,
            &[1.5f32.to_le_bytes(), (-2.25f32).to_le_bytes()].concat()
        ) && !contains(&file, b"Random")
    );
}

#[test]
fn what_onnx_cannot_say_is_refused_and_nothing_is_written() {
    let folder = Folder::new();
    for (layers, phrase) in [
        ("Dense(1)", "start it with Input"),
        (
            "Input([(), 2]), SimpleRNN(2, \"relu\")",
            "give the Input fixed sizes",
        ),
        (
            "Input([(), (), 1]), Conv2D(1, 3, 2, \"same\", #{ dilation_rate: 2 })",
            "give the Input fixed sizes",
        ),
    ] {
        folder
            .eval(&format!("Sequential([{layers}]).export_onnx(\"m.onnx\")"))
            .fails(&["cannot be exported", phrase]);
    }
    folder
        .eval(&format!("{SMALL_MODEL} model.save(\"m.onnx\")"))
        .fails(&["export_onnx"]);
    assert!(!folder.path("m.onnx").exists());
}

/// PyTorch's `Conv2d(1, 2, 1)`, `BatchNorm2d(2)`, `Flatten()` and `Linear(4, 1)`, and the same
/// here.
const FROM_TORCH: &str = r#"
    save("torch.safetensors", #{
        "features.conv.weight": tensor([1.0, 10.0]).reshape([2, 1, 1, 1]),
        "features.conv.bias": zeros([2]),
        "features.bn.weight": tensor([1.0, 2.0]), "features.bn.bias": tensor([0.5, 0.0]),
        "features.bn.running_mean": tensor([0.5, 0.0]),
        "features.bn.running_var": tensor([1.0, 4.0]),
        "features.bn.num_batches_tracked": tensor(7),
        "fc.weight": tensor([[1.0, 2.0, 3.0, 4.0]]), "fc.bias": tensor([0.25]),
    });
    let features = Sequential(
        [Conv2D(2, 1, #{ name: "conv" }), BatchNormalization(#{ epsilon: 0 })],
        #{ name: "features" }
    );
    let model = Sequential([Input([1, 2, 1]), features, Flatten(), Dense(1)]);
    let names = #{ "features.batch_normalization": "features.bn", dense: "fc" };"#;

#[test]
fn pytorch_weights_load_through_a_name_map_with_their_layouts_converted() {
    // PyTorch flattens to [1, 2, 10, 20], which its kernel makes 1 + 4 + 30 + 80.
    let script = r#"model.load_torch_weights("torch.safetensors", #{ names: names });
        print([model.predict([[[[1.0], [2.0]]]]).item(), model.weights[-2].name]);"#;
    Folder::new()
        .eval(&format!("{FROM_TORCH} {script}"))
        .prints(r#"[115.25, "dense/kernel"]"#);

    let script = r#"let head = model.get_weights()[-2]; names.dense = ();
        model.load_torch_weights("torch.safetensors", #{ names: names, ignore: "fc" });
        assert_close(model.get_weights()[-2], head); print(model.get_weights()[0].flatten());"#;
    Folder::new()
        .eval(&format!("{FROM_TORCH} {script}"))
        .prints("[ 1.0, 10.0]");
}

#[test]
fn missing_unused_or_misshapen_pytorch_weights_are_an_error_that_changes_nothing() {
    for (change, phrases) in [
        (
            "names.remove(\"dense\");",
            &[
                "lacks \"dense.weight\", \"dense.bias\"",
                "no use for \"fc.bias\", \"fc.weight\"",
            ][..],
        ),
        ("names.dense = ();", &["no use for \"fc.bias\"", "ignore"]),
        (
            "names.dence = \"fc\";",
            &["no such layer", "did you mean dense?"],
        ),
        ("ignore = \"f\";", &["ignore has \"f\""]),
        (
            "names.dense = \"features.conv\";",
            &[
                "\"features.conv.weight\" of shape [2, 1, 1, 1]",
                "kernel of shape [4, 1]",
            ],
        ),
        (
            "model = Sequential([Input([1, 2, 1]), features, Flatten(), Normalization(#{ mean: [1, \
             2, 3, 4], variance: 1 }), model.layers[-1]]);",
            &["Permute([3, 1, 2])"],
        ),
    ] {
        let script = format!(
            r#"{FROM_TORCH}
            let ignore = ();
            {change} let before = model.get_weights()[0];
            try {{
                model.load_torch_weights("torch.safetensors", #{{ names: names, ignore: ignore }});
            }}
            catch (error) {{
                print((model.get_weights()[0] == before).all().item());
                throw error.message;
            }}"#
        );
        assert_eq!(Folder::new().eval(&script).fails(phrases).stdout, "true\n");
    }
}

#[test]
fn the_resnet_example_has_pytorchs_names_and_size() {
    let script = r#"import "examples/resnet/resnet18" as resnet;
        let model = resnet::build(#{ classes: 1000 });
        let trained = model.trainable_weights.reduce(
            |count, weight| count + weight.shape.reduce(|a, b| a * b, 1), 0
        );
        print([trained, model.get_layer("layer4.0.downsample.0").weights[0].shape]);"#;
    eval(script).prints("[11689512, [1, 1, 256, 512]]");
}
