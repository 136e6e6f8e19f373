//! Text, categories and datasets that are made from others. Each script in this folder checks itself.

use crate::harness::{Folder, SMALL_MODEL, assert_errors, scripts};

scripts!(datasets, text, sampling);

#[test]
fn texts_are_read_as_people_save_them() {
    let utf16: Vec<u8> = "\u{feff}é\r\nb\r\n"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let folder = Folder::new()
        .with("plain.txt", "é\nb\n")
        .with("windows.txt", "\u{feff}é\r\nb\r\n")
        .with("old_mac.txt", "é\rb\r")
        .with("wide.txt", utf16)
        .with("latin.txt", b"a\n\xe9\n");
    folder
        .eval(
            r#"for name in ["plain", "windows", "old_mac", "wide"] {
                assert(read_lines(`${name}.txt`) == ["é", "b"] && read_text(`${name}.txt`) == "é\nb\n", name);
            }"#,
        )
        .succeeds();
    folder
        .eval(r#"read_lines("latin.txt")"#)
        .fails(&["latin.txt", "line 2", "UTF-8"]);
}

fn reviews() -> Folder {
    (0..20).fold(
        Folder::new().with("reviews/README", "about"),
        |folder, index| {
            let (class, word) = [("neg", "dull"), ("pos", "fine")][index % 2];
            folder.with(
                &format!("reviews/{class}/{index:02}.txt"),
                format!("Très {word} {index}"),
            )
        },
    )
}

#[test]
fn a_folder_of_texts_is_a_dataset() {
    reviews().checks_itself(
        r#"let parts = text_dataset_from_directory("reviews",
            #{ validation_split: 0.25, subset: "both", seed: 1, batch_size: 4 });
        assert(parts[0].class_names == ["neg", "pos"] && parts[0].len() == 4 && parts[1].len() == 2);
        for batch in text_dataset_from_directory("reviews",
            #{ shuffle: false, max_length: 6, batch_size: 11 }).take(1) {
            assert(batch[0][0] == "Très d" && batch[0][10] == "Très f" && batch[1][10].item() == 1);
        }
        let counts = TextVectorization(#{ output_mode: "multi_hot" });
        counts.adapt(parts[0]);
        let model = Sequential([counts, Dense(1, "sigmoid")]);
        model.compile(Adam(0.2), "binary_crossentropy", #{ metrics: ["accuracy"] });
        assert(model.fit(parts[0], #{ epochs: 8, validation_data: parts[1], verbose: 0 }).val_accuracy[-1] == 1.0);

        // The same seed keeps the two sides of a zip together.
        let same = || text_dataset_from_directory("reviews", #{ labels: (), seed: 3 });
        for pair in zip(same.call(), same.call()) { assert(pair[0] == pair[1]); }"#,
    );
}

/// Each makes `data` and `model`, with all that is random in a pipeline.
const PIPELINES: [&str; 4] = [
    "let data = images.map(|x, y| [flip.apply(x) + random_normal(x.shape), y]);",
    "let data = images.skip(1).map(|x, y| [flip.apply(x), y]);",
    "let data = zip(images.map(|x, y| [flip.apply(x), y]), images).map(|a, b| {
        let share = random_beta([], 0.5, 0.5);
        [share * a[0] + (1 - share) * b[0], share * a[1] + (1 - share) * b[1]]
    });",
    r#"let data = text_dataset_from_directory("reviews", #{ batch_size: 4 })
        .map(|x, y| [x, y + 0.1 * random_normal(y.shape)]);
    let words = TextVectorization();
    words.adapt(data);
    model = Sequential([words, Embedding(40, 2), Dropout(0.2), GlobalMaxPooling1D(), Dense(1)]);"#,
];

#[test]
fn a_pipeline_that_is_stopped_at_any_batch_resumes_to_the_same_bits() {
    for pipeline in PIPELINES {
        let script = |stop_at: usize| {
            format!(
                r#"let images = dataset(random_normal([18, 2, 2, 1]), random_normal([18]),
                    #{{ batch_size: 4, shuffle: true }});
                let flip = RandomFlip();
                let model = Sequential([Flatten(), Dense(1)]);
                {pipeline}
                model.compile(Adam(#{{ use_ema: true, gradient_accumulation_steps: 2 }}), "mse");
                let batches = 0;
                let crash = LambdaCallback(#{{ on_batch_begin: |batch, logs| {{
                    batches += 1;
                    if batches == {stop_at} {{ throw "a bad node"; }}
                }} }});
                let callbacks = [BackupAndRestore("backup", 1), crash];
                print(model.fit(data, #{{ epochs: 3, verbose: 0, callbacks: callbacks }}));
                print(model.get_weights().map(|weight| weight.to_array()));"#
            )
        };
        let whole = reviews().eval(&script(0)).succeeds().stdout;
        for stop_at in [2, 5, 6, 9, 12] {
            let folder = reviews();
            folder.eval(&script(stop_at)).fails(&["a bad node"]);
            assert_eq!(
                folder.eval(&script(0)).succeeds().stdout,
                whole,
                "at {stop_at} in {pipeline}"
            );
        }
    }
}

#[test]
fn callbacks_wait_for_the_epochs_that_validate() {
    let folder = Folder::new();
    folder
        .eval(&format!(
            r#"{SMALL_MODEL}
            let callbacks = [
                EarlyStopping(#{{ patience: 2 }}), CSVLogger("log.csv"),
                ModelCheckpoint("best-{{epoch}}.safetensors", #{{ save_best_only: true }}),
            ];
            let options = #{{ epochs: 20, validation_data: [x, -y], validation_freq: 3, callbacks: callbacks,
                verbose: 0 }};
            let history = model.fit(x, y, options);
            let log = read_csv("log.csv");
            print([history.loss.len(), history.val_loss.len(), log.len(), log.drop_missing().epoch.to_array()]);
            options.callbacks = [];
            options.validation_freq = [1, 20];
            print(model.fit(x, y, options).val_loss.len());"#
        ))
        .prints("[9, 3, 9, [2.0, 5.0, 8.0]]\n2");
    assert!(
        folder.path("best-3.safetensors").exists() && !folder.path("best-1.safetensors").exists()
    );
}

#[test]
fn mistakes_with_strings_are_explained() {
    assert_errors(
        r#"let words = TextVectorization(#{ vocabulary: ["a"], output_sequence_length: 2 });
        let text = Input([], #{ dtype: "string" });
        let model = Model(text, Dense(1).apply(words.apply(text)));
        model.compile("sgd", "mse");"#,
        &[
            (
                r#"TextVectorization().apply(["a"])"#,
                &["no vocabulary yet", "adapt"],
            ),
            ("model.predict([1, 2])", &["takes string, but got int32"]),
            (
                r#"model.predict(["a", 1])"#,
                &["an array of strings also has 1"],
            ),
            (
                r#"model.predict([["a", "b"], ["c"]])"#,
                &["rows of strings must be alike"],
            ),
            (
                r#"model.fit(["a"], ["yes"])"#,
                &["targets are strings", "StringLookup"],
            ),
            (
                r#"Sequential([Input([1]), Dense(1)]).predict(["a"])"#,
                &["takes float32, but got string"],
            ),
            (
                "Dense(1).apply(Input([2], #{ dtype: \"string\" }))",
                &["strings cannot be computed with"],
            ),
            ("words.apply([1, 2])", &["it takes strings, not int32"]),
            (
                "zeros([2], #{ dtype: \"string\" })",
                &["cannot have the dtype string"],
            ),
            (
                r#"model.export_onnx("text.onnx")"#,
                &["strings cannot be part of an exported"],
            ),
            (
                r#"jit(|x| x).fit(["a"])"#,
                &["step cannot take strings", "map"],
            ),
            (r#"words.set_vocabulary(["b", "c", "b"])"#, &["\"b\" twice"]),
            (
                r#"TextVectorization(#{ vocabulary: "words.txt" })"#,
                &["read_lines"],
            ),
            (
                r#"StringLookup(#{ vocabulary: ["a"], num_oov_indices: 0 }).apply(["b"])"#,
                &["\"b\" is not in the vocabulary"],
            ),
            (
                "IntegerLookup(#{ vocabulary: [1], num_oov_indices: 0 }).apply([7])",
                &["7 is not in the vocabulary"],
            ),
            (
                "IntegerLookup(#{ vocabulary: [3000000000] }).apply([7])",
                &["does not fit in int32"],
            ),
            (
                "IntegerLookup().adapt([0.5])",
                &["whole numbers", "Discretization"],
            ),
            (
                "CategoryEncoding(3).apply([[3]])",
                &["3 is not an id", "num_tokens"],
            ),
            (
                r#"let own = Sequential([text, TextVectorization(#{ standardize: |text| text })]);
                own.save("own.safetensors")"#,
                &["standardize or a split of your own cannot be saved"],
            ),
            (
                r#"regex_replace("a", "(", "")"#,
                &["pattern is not valid", "unclosed group"],
            ),
            (
                r#"regex_replace("a", "a", `\1`)"#,
                &["the pattern has 0 group(s)"],
            ),
        ],
    );
}

#[test]
fn mistakes_with_datasets_are_explained() {
    assert_errors(
        &format!("{SMALL_MODEL} let data = dataset(x, y, #{{ batch_size: 4 }});"),
        &[
            ("data.skip(4)", &["skip leaves no batches"]),
            (
                "zip(data, data.batch(2))",
                &["one batch size, not of 4 and 2"],
            ),
            ("generator(|step| [x]).len()", &["no steps has no length"]),
            (
                "generator(|step| [x]).cache()",
                &["no end cannot be cached"],
            ),
            (
                "model.fit(data.map(|x| x))",
                &["wrong number of parameters", "|x, y|"],
            ),
            (
                "model.fit(data.map(|x, y| [x, y[..1]]))",
                &["the dataset's map", "x has 4 samples but y has 1"],
            ),
            (
                "model.fit(data.map(|x, y| [x * y.sum().item(), y]))",
                &["has no values"],
            ),
            (
                "for batch in data.map(|x, y| throw \"no good\") { print(batch); }",
                &["no good"],
            ),
            ("data.prefetch(2)", &["not needed"]),
            (
                "model.fit(x, y, #{ validation_freq: 2 })",
                &["needs validation_data"],
            ),
            (
                r#"einsum("ij,jk", x, x)"#,
                &["axis 'j' has the sizes 3 and 16"],
            ),
            ("split(x, 2, 1)", &["cannot be split into 2 equal parts"]),
            ("take_along_axis(x, [[3]], 1)", &["out of range"]),
            (
                "MeanIoU(3).update_state([0, 1], ones([2, 3]))",
                &["sparse_y_pred: false"],
            ),
        ],
    );
}
