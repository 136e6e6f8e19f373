//! The model file: round trips, `inspect`, and files that are wrong.

use std::fs;

use serde_json::json;

use crate::harness::{Folder, SMALL_MODEL, eval, root, run};

const FIXTURE: &str = "tests/fixtures/model_v1.safetensors";

#[test]
fn a_loaded_model_predicts_and_goes_on_training_with_the_same_bits() {
    let script = "let x = random_normal([12, 3]);
        let y = random_normal([12, 2]);
        let gain = Variable(ones([4]));
        let input = Input([3]);
        let twice = Dense(4, \"tanh\");
        let hidden = BatchNormalization().apply(twice.apply(input)) * gain + Lambda(
            |h| h.clip(-inf, 0.1)
        ).apply(twice.apply(-input));
        let model = Model(input, Dense(2).apply(Dropout(0.3).apply(hidden)));
        model.compile(#{
            optimizer: Adam(ExponentialDecay(0.01, 2, 0.9)),
            loss: |a, b| (a - b).abs().sum(-1),
            metrics: [\"mse\"]
        });
        let options = #{ epochs: 2, batch_size: 5, shuffle: false, verbose: 0 };
        let exactly = #{ rtol: 0, atol: 0 };
        model.fit(x, y, options);
        model.save(\"a.safetensors\");
        let loaded = load_model(\"a.safetensors\");
        loaded.save(\"b.safetensors\");
        assert_close(loaded.predict(x), model.predict(x), exactly);
        assert(loaded.fit(x, y, options) == model.fit(x, y, options));
        assert_close(loaded.predict(x), model.predict(x), exactly);";
    let folder = Folder::new();
    folder.eval(script).succeeds();
    assert_eq!(
        fs::read(folder.path("a.safetensors")).unwrap(),
        fs::read(folder.path("b.safetensors")).unwrap()
    );
}

#[test]
fn metadata_comes_back_as_it_was() {
    let script = "model.metadata = #{
            names: [\"é\\n\", ()], whole: 2, real: 2.0, tiny: 0.1 + 0.2, far: -inf
        };
        model.metadata.mean = tensor([1, 2]);
        model.save(\"m\");
        print(load_model(\"m\").metadata);";
    let expected = "#{\"far\": -inf, \"mean\": [1, 2], \"names\": [\"é\\n\", ()], \"real\": 2.0, \
        \"tiny\": 0.30000000000000004, \"whole\": 2}";
    Folder::new()
        .eval(&format!("{SMALL_MODEL} {script}"))
        .prints(expected);
    eval(&format!("{SMALL_MODEL} model.metadata = #{{ f: || 1 }};"))
        .fails(&["plain data", "a closure"]);
}

#[test]
fn weights_load_only_into_a_model_of_the_same_shapes() {
    let script = "model.save(\"m\");
        let twin = Sequential([Input([3]), Dense(1)]);
        twin.load_weights(\"m\");
        assert_close(twin.predict(x), model.predict(x));
        print(\"same\");
        Sequential([Input([4]), Dense(1)]).load_weights(\"m\");";
    assert_eq!(
        Folder::new()
            .eval(&format!("{SMALL_MODEL} {script}"))
            .fails(&["[3, 1]", "[4, 1]"])
            .stdout,
        "same\n"
    );
}

#[test]
fn saving_and_loading_in_a_loop_holds_no_more() {
    let script = "model.fit(x, y);
        assert_no_leak(20, |round| { model.save(\"m\"); load_model(\"m\").predict(x); });";
    Folder::new()
        .eval(&format!("{SMALL_MODEL} {script}"))
        .succeeds();
}

#[test]
fn a_file_of_version_1_still_loads() {
    // Its weights are [[1], [2]] and [0.5], and a Lambda doubles the result.
    let script = format!(
        "let model = load_model({FIXTURE:?});
        print([model.predict([[3, 4]]).item(), model.metadata.unit]);"
    );
    eval(&script).prints("[23.0, \"kg\"]");
}

#[test]
fn a_file_of_version_1_with_narrow_weights_still_loads() {
    let fixture = "tests/fixtures/model_v1_float16.safetensors";
    eval(&format!(
        "print(load_model({fixture:?}).predict([[3, 4]]).item())"
    ))
    .prints("23.0");
    assert!(
        run(&["inspect", fixture])
            .stdout
            .contains("with float16 weights")
    );
}

#[test]
fn weights_saved_in_16_bits_come_back_rounded_in_half_the_room() {
    let script = r#"let x = random_normal([8, 100]) * 1000;
        let scale = Normalization();
        scale.adapt(x);
        let model = Sequential([
            Input([100]), scale, Dense(200), Dropout(0.1), BatchNormalization(), Dense(100)
        ]);
        model.compile("adam", "mse");
        model.fit(x, x);
        model.save("float32", #{ include_optimizer: false });
        for dtype in ["float16", "bfloat16"] {
            model.save(dtype, #{ dtype: dtype });
            let loaded = load_model(dtype);
            for (weight, i) in model.get_weights() {
                let is_statistic = i in [0, 1, 2, 7, 8];
                let expected = if is_statistic {
                    weight
                } else { weight.astype(dtype).astype("float32") };
                assert(loaded.get_weights()[i].dtype == weight.dtype);
                assert_close(loaded.get_weights()[i], expected, #{ rtol: 0, atol: 0 });
            }
            let fresh = load_model(dtype);
            fresh.compile("adam", "mse");
            let options = #{ epochs: 2, shuffle: false };
            assert(
                loaded.fit(x, x, options) == fresh.fit(x, x, options), "the optimizer starts afresh"
            );
        }
        model.save("whole.safetensors", #{ dtype: "float16", include_optimizer: true });
        let tensors = load("whole.safetensors");
        print([tensors["dense/kernel"].dtype, tensors["dense/kernel/Adam velocity"].dtype]);"#;
    let folder = Folder::new();
    folder.eval(script).prints(r#"["float16", "float32"]"#);
    let [wide, half, brain] = ["float32", "float16", "bfloat16"]
        .map(|name| fs::metadata(folder.path(name)).unwrap().len());
    assert!(
        wide < 180_000 && half.max(brain) < wide * 6 / 10,
        "{wide}, {half} and {brain} bytes"
    );

    let huge = format!("{SMALL_MODEL} model.set_weights([full([3, 1], 70000), zeros([1])]);");
    folder
        .eval(&format!(
            "{huge} model.save(\"m\", #{{ dtype: \"float16\" }})"
        ))
        .fails(&["70000", "dense/kernel", "bfloat16"]);
    folder
        .eval(&format!(
            "{huge} model.save(\"m\", #{{ dtype: \"uint8\" }})"
        ))
        .fails(&["not as uint8"]);
}

#[test]
fn inspect_shows_what_is_in_a_file() {
    let shown = run(&["inspect", FIXTURE]).succeeds().stdout;
    for phrase in [
        "format version 1",
        "dense (Dense)",
        "Input: float32 [(), 2]",
        "Adam",
        "MeanSquaredError",
        r#"{"unit":"kg"}"#,
    ] {
        assert!(shown.contains(phrase), "{phrase:?} is not in:\n{shown}");
    }
    run(&["inspect"]).exits(2).says(&["required", "<MODEL>"]);
}

#[test]
fn a_file_that_is_not_a_whole_model_is_refused() {
    let good = fs::read(root().join(FIXTURE)).unwrap();
    let changed = |from: &str, to: &str| {
        let at = good
            .windows(from.len())
            .position(|window| window == from.as_bytes())
            .unwrap();
        [&good[..at], to.as_bytes(), &good[at + to.len()..]].concat()
    };
    for (contents, phrase) in [
        (
            good[..good.len() - 1].to_vec(),
            "not a whole safetensors file",
        ),
        (b"PK\x03\x04 as Keras saves".to_vec(), "zip"),
        (
            changed("version\":\"1", "version\":\"2"),
            "use a newer nnscript",
        ),
        (
            changed("nnscript.model", "somebody.model"),
            "lacks the version, the model or the checksum",
        ),
        (
            changed("nnscript.model\":\"{", "nnscript.model\":\"["),
            "not valid JSON",
        ),
        (
            changed("units\\\":1", "units\\\":7"),
            "do not match their checksum",
        ),
        (
            fs::read(root().join("tests/keras_parity/cases/gru.safetensors")).unwrap(),
            "no nnscript model",
        ),
    ] {
        let folder = Folder::new().with("m", contents);
        folder
            .eval("load_model(\"m\")")
            .fails(&["cannot read m", phrase]);
        folder.run(&["inspect", "m"]).fails(&[phrase]);
    }
}

#[test]
fn a_description_that_claims_too_much_is_refused_before_any_tensor_is_read() {
    let doubling =
        |place: usize| json!({ "nodes": vec![json!({ "apply": { "layer": place } }); 2] });
    let layers = |layers: Vec<_>| json!({ "layers": layers }).to_string();
    for (description, phrase) in [
        ("[".repeat(100_000), "nested more than 127 deep"),
        ("[0,".repeat(1_000_000), "the limit is 1000000"),
        (layers(vec![json!({}); 10_001]), "more than 10000 layers"),
        (
            layers(
                [json!({})]
                    .into_iter()
                    .chain((0..30).map(doubling))
                    .collect(),
            ),
            "more than 200000 steps",
        ),
    ] {
        let notes = json!({
            "nnscript.format_version": "1",
            "nnscript.model": description,
            "nnscript.crc32": "0",
        });
        let tensor = json!({ "dtype": "U8", "shape": [2000], "data_offsets": [0, 2000] });
        let header = json!({ "__metadata__": notes, "too large": tensor }).to_string();
        let file = [
            &(header.len() as u64).to_le_bytes(),
            header.as_bytes(),
            &[0; 2000],
        ]
        .concat();
        let outcome = Folder::new().with("m", file).run(&[
            "--memory-limit",
            "1kB",
            "-e",
            "load_model(\"m\")",
        ]);
        outcome.fails(&["cannot read m", phrase]);
    }
}

#[test]
fn a_name_that_promises_another_format_is_refused() {
    Folder::new()
        .eval(&format!("{SMALL_MODEL} model.save(\"m.keras\")"))
        .fails(&[".safetensors"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_save_that_fails_half_way_leaves_the_previous_file_whole() {
    let folder = Folder::new().with("m", "previous");
    let limited = "trap '' XFSZ; ulimit -f 8; exec \"$0\" -e 'Sequential([Input([100]), \
        Dense(100)]).save(\"m\")'";
    let mut shell = std::process::Command::new("sh");
    shell
        .current_dir(folder.path(""))
        .args(["-c", limited, env!("CARGO_BIN_EXE_nnscript")]);
    crate::harness::Outcome::of(&mut shell).fails(&["cannot write m"]);
    assert_eq!(fs::read_to_string(folder.path("m")).unwrap(), "previous");
    assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 1);
}

#[test]
#[cfg(target_os = "linux")]
fn every_writer_takes_the_longest_name_that_the_file_system_does() {
    let folder = Folder::new();
    let writers = [
        ("safetensors", "model.save(path); load_model(path)"),
        (
            "checkpoint",
            "model.fit(x, y, #{ callbacks: [ModelCheckpoint(path)] })",
        ),
        ("onnx", "model.export_onnx(path)"),
        ("npy", "save(path, x); load(path)"),
        ("npz", "save(path, #{ x: x })"),
        ("json.gz", "save(path, [1])"),
        ("csv", "write_csv(path, Table(#{ a: [1] }))"),
        ("log", "model.fit(x, y, #{ callbacks: [CSVLogger(path)] })"),
        ("png", "save_img(path, ones([2, 2, 3]))"),
        ("svg", "plot(#{ loss: [1] }, path)"),
        (
            "jsonl",
            "search(#{ a: uniform(0, 1) }, |hp| hp.a, #{ trials: 1, journal: path })",
        ),
    ];
    let name = |extension: &str| format!("{}{:a>15}", "東".repeat(80), format!(".{extension}"));
    let writes =
        writers.map(|(extension, write)| format!("let path = {:?}; {write};", name(extension)));
    folder
        .run(&[
            "--profile",
            &name("html"),
            "-e",
            &format!("{SMALL_MODEL} {}", writes.concat()),
        ])
        .succeeds();
    assert!(
        writers
            .iter()
            .all(|(extension, _)| folder.path(&name(extension)).is_file())
    );
    assert_eq!(
        fs::read_dir(folder.path("")).unwrap().count(),
        writers.len() + 1
    );

    let outcome = folder
        .run(&["--profile", &format!("a{}", name("html")), "-e", "print(1)"])
        .exits(2);
    assert_eq!(outcome.says(&["too long"]).stdout, "");
}
