//! Never losing a run: backups against real kills, checkpoints, and what a fit logs.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use crate::harness::{Folder, SMALL_MODEL, nnscript, root};

/// Shuffling, dropout, batch statistics, Adam, and every callback that remembers anything.
const ON_TENSORS: &str = r#"
    let x = random_normal([45, 4]);
    let y = random_normal([45, 2]);
    let model = Sequential([
        Input([4]), Dense(16, "relu"), BatchNormalization(), Dropout(0.3), Dense(2)
    ]);
    model.compile(#{ optimizer: Adam(0.05), loss: "mse", metrics: ["mae"] });
    callbacks += [
        LearningRateScheduler(|epoch, rate| rate * 0.95),
        ReduceLROnPlateau(#{ patience: 2, cooldown: 1, factor: 0.5 }),
        EarlyStopping(#{ patience: 7, restore_best_weights: true }),
        ModelCheckpoint("best.safetensors", #{ save_best_only: true }),
        LambdaCallback(#{ on_train_begin: |logs| random_normal([1]) }),
    ];
    let history = model.fit(x, y, #{
        epochs: 30, batch_size: 8, validation_split: 0.2, verbose: 0, callbacks: callbacks
    });"#;

/// Epochs that end in the middle of a pass through the data.
const ACROSS_PASSES: &str = r#"
    let model = Sequential([Input([4]), GaussianNoise(0.1), Dense(2)]);
    model.compile(#{ optimizer: RMSprop(CosineDecay(0.1, 50)), loss: "mae" });
    let options = #{
        epochs: 9, batch_size: 3, steps_per_epoch: 4, verbose: 0, callbacks: callbacks
    };
    let history = model.fit(random_normal([20, 4]), random_normal([20, 2]), options);"#;

/// A model that has no weights until its first batch, which is random.
const ON_A_GENERATOR: &str = r#"
    let model = Sequential([Dense(3), Lambda(|x| x + random_normal([3])), Dense(1)]);
    model.compile(#{
        optimizer: SGD(#{ learning_rate: 0.01, momentum: 0.9 }), loss: |a, b| (a - b).abs()
    });
    let data = generator(|step| [random_normal([2 + step, 4]), ones([2 + step, 1])], #{ steps: 5 });
    let history = model.fit(data, #{ epochs: 7, verbose: 0, callbacks: callbacks });"#;

/// Rows that are read from a file, in the order of a formula.
const ON_FILES: &str = r#"
    save("x.npy", random_normal([21, 4]));
    let model = Sequential([Input([4]), Dropout(0.2), Dense(1)]);
    model.compile("adam", "mse");
    let data = dataset("x.npy", arange(21), #{ batch_size: 4, shuffle: true });
    let history = model.fit(data, #{
        epochs: 5, validation_data: data, verbose: 0, callbacks: callbacks
    });"#;

/// Batches that other threads decode ahead.
const ON_IMAGES: &str = r#"
    for image in 0..14 { save_img(`images/${image % 2}/${image}.png`, random_uniform([3, 3])); }
    let model = Sequential([Input([4, 4, 3]), RandomFlip(), Flatten(), Dense(1)]);
    model.compile("adam", "mae");
    let data = image_dataset_from_directory("images", #{ image_size: [4, 4], batch_size: 3 });
    let history = model.fit(data, #{ epochs: 6, verbose: 0, callbacks: callbacks });"#;

/// Three fits of like models on the same data, which must not take each other's backups.
const ONE_AFTER_ANOTHER: &str = r#"
    let x = random_normal([8, 4]);
    let model = ();
    let history = [];
    for member in 0..3 {
        model = Sequential([Input([4]), Dense(4)]);
        model.compile("adam", "mse");
        history.push(
            model.fit(x, x, #{ epochs: 3, batch_size: 2, verbose: 0, callbacks: callbacks })
        );
    }"#;

/// A folder whose `train.rhai` runs `fit` with `backup` among its callbacks, and leaves its results
/// in files. After each batch it prints more than a pipe holds, so it is never far ahead of whoever
/// reads that.
fn training(fit: &str, backup: &str) -> Folder {
    let script = format!(
        r#"let padding = "";
        padding.pad(100000, ' ');
        let report = |batch, logs| print(`${{batch}} ${{logs.loss}}${{padding}}`);
        let callbacks = [
            CSVLogger("log.csv"), LambdaCallback(#{{ on_batch_end: report }}), {backup}
        ];
        {fit}
        model.metadata = #{{ history: history, next: random_normal([2]) }};
        model.save("final.safetensors");"#
    );
    Folder::new()
        .with("train.rhai", script)
        .with("images/0/.keep", "")
        .with("images/1/.keep", "")
}

fn start(folder: &Folder) -> (Child, BufReader<ChildStdout>) {
    let mut command = nnscript();
    command
        .current_dir(folder.path(""))
        .args(["--quiet", "--threads", "1", "train.rhai"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command.spawn().unwrap();
    let output = BufReader::new(child.stdout.take().unwrap());
    (child, output)
}

fn batches(output: impl BufRead, most: usize) -> Vec<String> {
    output
        .lines()
        .take(most)
        .map(|line| line.unwrap().trim_end().to_owned())
        .collect()
}

/// Runs to the end, and gives what was printed for each batch.
fn finish(folder: &Folder) -> Vec<String> {
    let (mut child, output) = start(folder);
    let printed = batches(output, usize::MAX);
    assert!(child.wait().unwrap().success());
    printed
}

#[track_caller]
fn assert_same_results(folder: &Folder, expected: &Folder) {
    assert!(expected.path("final.safetensors").exists());
    for name in ["final.safetensors", "best.safetensors", "log.csv"] {
        assert!(
            fs::read(folder.path(name)).ok() == fs::read(expected.path(name)).ok(),
            "{name} differs"
        );
    }
}

#[test]
fn a_fit_that_is_killed_again_and_again_ends_with_the_same_bits() {
    for (fit, options, between_kills) in [
        (ON_TENSORS, "save_freq: 1", 2),
        (ON_TENSORS, "double_checkpoint: true", 7),
        (ACROSS_PASSES, "save_freq: 1", 2),
        (ON_A_GENERATOR, "save_freq: 2", 3),
        (ON_FILES, "save_freq: 1", 2),
        (ON_IMAGES, "save_freq: 2", 3),
    ] {
        let calm = training(fit, "");
        let folder = training(
            fit,
            &format!("BackupAndRestore(\"backup\", #{{ {options} }})"),
        );
        let total = finish(&calm).len();
        let mut kills = 0;
        // No attempt sees all the batches, so only one that resumes can get to the end.
        while !folder.path("final.safetensors").exists() {
            let (mut child, mut output) = start(&folder);
            let wanted = between_kills + kills % 3;
            if batches(&mut output, wanted).len() == wanted {
                // Spread over a step and the writing of its backup.
                std::thread::sleep(Duration::from_micros(kills as u64 * 1237 % 4000));
                child.kill().unwrap();
                kills += 1;
                child.wait().unwrap();
            } else {
                assert!(
                    child.wait().unwrap().success(),
                    "with {options}, the fit failed to resume"
                );
            }
            assert!(
                kills <= 2 * total,
                "with {options}, the fit gets no further"
            );
        }
        assert!(kills >= 4, "with {options}, there were only {kills} kills");
        // The last kill may have come after the results were saved, but before the script's end.
        if folder.path("backup").exists() {
            finish(&folder);
        }
        assert_same_results(&folder, &calm);
        assert!(!folder.path("backup").exists());
    }
}

#[test]
fn each_of_a_scripts_fits_resumes_from_its_own_backup() {
    let calm = training(ONE_AFTER_ANOTHER, "");
    let folder = training(ONE_AFTER_ANOTHER, "BackupAndRestore(\"backup\")");
    assert_eq!(finish(&calm).len(), 36);
    let (mut child, mut output) = start(&folder);
    batches(&mut output, 12 + 6);
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(folder.path("backup/fit-2.safetensors").exists());
    // The first fit is not run again, nor is the first epoch of the second.
    assert_eq!(finish(&folder).len(), 36 - 12 - 4);
    assert_same_results(&folder, &calm);
}

#[test]
#[cfg(unix)]
fn ctrl_c_finishes_the_batch_and_backs_up_so_that_none_is_lost_or_repeated() {
    let calm = training(ON_TENSORS, "");
    let folder = training(ON_TENSORS, "BackupAndRestore(\"backup\", false)");
    let expected = finish(&calm);
    let mut printed = Vec::new();
    assert!(expected.len() < 150, "it should stop early");
    for (before, signal) in [(2, "INT"), (1, "INT"), (3, "TERM"), (11, "INT")] {
        let (mut child, mut output) = start(&folder);
        printed.extend(batches(&mut output, before));
        let signal = std::process::Command::new("sh")
            .args(["-c", "kill -$0 $1", signal, &child.id().to_string()])
            .status();
        assert!(signal.unwrap().success());
        printed.extend(batches(output, usize::MAX));
        assert_eq!(child.wait().unwrap().code(), Some(130));
    }
    printed.extend(finish(&folder));
    assert_eq!(printed, expected);
    assert_same_results(&folder, &calm);
}

/// Fits for `epochs`, throwing at the start of epoch `crash`, and prints the epochs that it ran and
/// the last loss.
fn crashing(epochs: usize, crash: i32, callback: &str) -> String {
    format!(
        "let ran = []; let crash = LambdaCallback(#{{ on_epoch_begin: |epoch, logs| \
            if epoch == {crash} {{ throw \"crash\" }} else {{ ran.push(epoch) }} }});
        let history = model.fit(x, y, #{{ epochs: {epochs}, batch_size: 4, callbacks: [crash, \
            {callback}] }});
        print([ran, history.loss.len()]);"
    )
}

const BACKUP: &str = "BackupAndRestore(\"b\")";

fn crashed_after_two_epochs(callbacks: &str) -> Folder {
    let folder = Folder::new();
    folder
        .eval(&format!("{SMALL_MODEL} {}", crashing(4, 2, callbacks)))
        .fails(&["crash"]);
    folder
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_or_a_kill_in_the_middle_of_a_write_leaves_the_last_backup_whole() {
    let model = SMALL_MODEL
        .replace("Dense(1)", "Dense(4000, \"tanh\"), Dense(1)")
        .replace("0.1", "0.001");
    let folder = Folder::new().with("train.rhai", format!("{model} {}", crashing(4, -1, BACKUP)));
    folder
        .eval(&format!("{model} {}", crashing(4, 2, BACKUP)))
        .fails(&["crash"]);
    let before = fs::read(folder.path("b/fit-1.safetensors")).unwrap();
    // Past the limit a write fails as on a full disk if the signal is ignored, and otherwise ends
    // the process.
    for (signal, code) in [("trap '' XFSZ;", Some(1)), ("ulimit -c 0;", None)] {
        let mut shell = std::process::Command::new("sh");
        let limited = format!("{signal} ulimit -f 20; exec \"$0\" train.rhai");
        shell
            .current_dir(folder.path(""))
            .args(["-c", &limited, env!("CARGO_BIN_EXE_nnscript")]);
        let outcome = crate::harness::Outcome::of(&mut shell);
        assert_eq!(
            (
                outcome.code,
                outcome.stderr.contains("cannot write b/fit-1")
            ),
            (code, code.is_some())
        );
        assert!(fs::read(folder.path("b/fit-1.safetensors")).unwrap() == before);
    }
    folder
        .run(&["train.rhai"])
        .prints("[[2, 3], 4]")
        .says(&["Resuming from b/fit-1.safetensors, after 2 epoch(s)"]);
}

#[test]
fn a_fit_that_failed_goes_on_when_it_is_called_again() {
    let script = format!(
        "{SMALL_MODEL} try {{ {} }} catch {{ }} {}",
        crashing(4, 2, BACKUP),
        crashing(5, -1, BACKUP)
    );
    Folder::new().eval(&script).prints("[[2, 3, 4], 5]");
}

#[test]
fn a_backup_that_is_kept_lets_a_finished_fit_be_extended() {
    let folder = Folder::new();
    let kept = "BackupAndRestore(\"b\", #{ delete_checkpoint: false })";
    for (epochs, printed) in [(2, "[[0, 1], 2]"), (2, "[[], 2]"), (3, "[[2], 3]")] {
        folder
            .eval(&format!("{SMALL_MODEL} {}", crashing(epochs, -1, kept)))
            .prints(printed);
    }
}

#[test]
fn the_backup_of_another_fit_is_refused_and_left_alone() {
    let folder = crashed_after_two_epochs(BACKUP);
    let script = format!("{SMALL_MODEL} {}", crashing(4, -1, BACKUP));
    for (from, to, phrase) in [
        (
            "Dense(1)",
            "Dense(1, \"tanh\")",
            "activation is \"linear\" there, and \"tanh\" here",
        ),
        (
            "SGD(0.1)",
            "SGD(0.2)",
            "learning_rate is 0.1 there, and 0.2 here",
        ),
        (
            "batch_size: 4",
            "batch_size: 8",
            "batch_size is 4 there, and 8 here",
        ),
        ("[0.5]", "[0.6]", "its data's sums"),
        ("epochs: 4", "epochs: 1", "has reached epoch 2"),
    ] {
        folder
            .eval(&script.replace(from, to))
            .fails(&["cannot resume from b", phrase]);
    }
    folder.eval(&script).prints("[[2, 3], 4]");
}

#[test]
fn a_damaged_backup_is_an_error_unless_the_one_before_was_kept() {
    for (callback, is_kept) in [
        (BACKUP, false),
        (
            "BackupAndRestore(\"b\", #{ double_checkpoint: true })",
            true,
        ),
    ] {
        let folder = crashed_after_two_epochs(callback);
        let mut bytes = fs::read(folder.path("b/fit-1.safetensors")).unwrap();
        *bytes.last_mut().unwrap() ^= 4;
        let outcome = folder
            .with("b/fit-1.safetensors", bytes)
            .eval(&format!("{SMALL_MODEL} {}", crashing(4, -1, callback)));
        if is_kept {
            outcome
                .prints("[[1, 2, 3], 4]")
                .says(&["the backup before it"])
        } else {
            outcome.fails(&["checksum", "delete it to start afresh"])
        };
    }
}

#[test]
fn a_diverged_fit_replaces_neither_its_backup_nor_its_checkpoint() {
    let folder = Folder::new();
    let callbacks = "[BackupAndRestore(\"b\", 1), ModelCheckpoint(\"m\", #{ save_freq: 1 }), \
        LearningRateScheduler(|epoch, rate| 1e3)]";
    let script = format!(
        "{SMALL_MODEL} model.fit(x, y, #{{ epochs: 9, batch_size: 1, callbacks: {callbacks} }});"
    );
    folder.eval(&script).fails(&["NaN or infinite"]);
    for file in ["b/fit-1.safetensors", "m"] {
        folder
            .eval(&format!(
                "print(load_model({file:?}).get_weights()[0].abs().max().item() < 1e38)"
            ))
            .prints("true");
    }
}

#[test]
fn a_backup_of_version_1_still_resumes() {
    let script = fs::read_to_string(root().join("tests/fixtures/backup_v1.rhai")).unwrap();
    let backup = fs::read(root().join("tests/fixtures/backup_v1.safetensors")).unwrap();
    let folder = Folder::new().with("backup/fit-1.safetensors", backup);
    assert!(
        folder
            .run(&["inspect", "backup/fit-1.safetensors"])
            .stdout
            .starts_with("nnscript backup, format version 1")
    );
    let resumed = folder.eval(&script).succeeds().stdout;
    let whole = folder.eval(&script).succeeds().stdout;
    let [(resumed_steps, resumed), (whole_steps, whole)] =
        [&resumed, &whole].map(|text| text.split_once('\n').unwrap());
    assert_eq!([resumed_steps, whole_steps], ["4", "9"]);
    folder
        .eval(&format!("assert_close(tensor({resumed}), tensor({whole}))"))
        .succeeds();
}

#[test]
fn backups_and_checkpoints_take_no_memory_of_the_fits() {
    let peak = |folder: &Folder, callbacks: &str| {
        let stopping =
            "EarlyStopping(#{ monitor: \"loss\", patience: 9, restore_best_weights: true })";
        let fit = crashing(4, -1, &format!("{stopping}, {callbacks}"));
        let script = format!(
            "{SMALL_MODEL} model.predict(x); reset_peak(); {fit} print(memory().peak_bytes);"
        );
        folder
            .eval(&script)
            .succeeds()
            .stdout
            .lines()
            .last()
            .unwrap()
            .to_owned()
    };
    let all = "BackupAndRestore(\"b\", 1), ModelCheckpoint(\"m\", #{ save_weights_only: true }), \
        TensorBoard(\"logs\", 1)";
    let plain = peak(&Folder::new(), "");
    assert_eq!(
        [
            peak(&Folder::new(), all),
            peak(&crashed_after_two_epochs(all), all)
        ],
        [plain.clone(), plain]
    );
}

fn names_in(folder: &Folder, name: &str) -> Vec<String> {
    let entries = fs::read_dir(folder.path(name)).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

#[test]
fn checkpoints_are_named_by_their_template_and_kept_only_when_better() {
    // The weight goes 0, 1, 2, 3 and 4 by one batch an epoch, and the validation wants 2.
    let script = r#"
        let model = Sequential([
            Input([1]), Dense(1, #{ use_bias: false, kernel_initializer: "zeros" })
        ]);
        model.compile(SGD(1.0), "mae");
        model.fit([[1.0]], [[9.0]], #{ epochs: 4, validation_data: [[[1.0]], [[2.0]]], callbacks: [
            ModelCheckpoint("all/{{{epoch:02d}}}-{val_loss:.2f}-{loss}"),
            ModelCheckpoint("best/{epoch}", #{ save_best_only: true, verbose: 1 }),
            ModelCheckpoint("worst/{epoch}", #{
                save_best_only: true, mode: "max", initial_value_threshold: 1.5
            }),
            ModelCheckpoint("batches/{epoch}-{batch}", #{ save_freq: 3 }),
        ] });
        print(load_model("best/2").get_weights()[0].item());"#;
    let folder = Folder::new();
    folder.eval(script).prints("2.0").says(&[
        "Epoch 2: val_loss improved to 0; saved best/2",
        "Epoch 3: val_loss did not",
    ]);
    assert_eq!(
        names_in(&folder, "all"),
        ["{01}-1.00-9", "{02}-0.00-8", "{03}-1.00-7", "{04}-2.00-6"]
    );
    assert_eq!(
        ["best", "worst", "batches"].map(|name| names_in(&folder, name).join(" ")),
        ["1 2", "4", "3-1"]
    );
}

#[test]
fn a_callback_that_cannot_work_fails_before_the_first_epoch() {
    let folder = Folder::new().with("file", "");
    for (callback, phrase) in [
        (
            "ModelCheckpoint(\"best.keras\")",
            "end the name with .safetensors",
        ),
        ("ModelCheckpoint(\"{epoch\")", "braces"),
        ("ModelCheckpoint(\"{epoch:0999999999d}\")", "braces"),
        (
            "ModelCheckpoint(\"{val_loss}\")",
            "\"val_loss\", which this fit does not log",
        ),
        (
            "ModelCheckpoint(\"m\", #{ save_best_only: true })",
            "give fit validation_data",
        ),
        (
            "ModelCheckpoint(\"m\", #{ save_best_only: true, save_freq: 5 })",
            "only at the end of an epoch",
        ),
        (
            "ModelCheckpoint(\"m\", #{ initial_value_threshold: 1 })",
            "needs save_best_only",
        ),
        ("ModelCheckpoint(\"file/m\")", "cannot write"),
        ("BackupAndRestore(\"b\", 0)", "save_freq must be"),
        ("BackupAndRestore(\"file\")", "cannot write"),
        (
            "BackupAndRestore(\"a\"), BackupAndRestore(\"b\")",
            "keep one",
        ),
        ("TensorBoard(\"file\")", "cannot write"),
        ("TensorBoard(#{ write_images: true })", "not implemented"),
    ] {
        folder
            .eval(&format!("{SMALL_MODEL} {}", crashing(1, 0, callback)))
            .fails(&[phrase]);
    }
}

#[test]
fn a_resumed_fit_logs_each_step_once_for_tensorboard() {
    let callbacks = "BackupAndRestore(\"b\", 7), TensorBoard(\"logs\", 2, #{ update_freq: 2 })";
    let folder = crashed_after_two_epochs(callbacks);
    folder
        .eval(&format!("{SMALL_MODEL} {}", crashing(4, -1, callbacks)))
        .prints("[[2, 3], 4]");
    let [name] = &names_in(&folder, "logs/train")[..] else {
        panic!("there should be one event file")
    };
    let events = fs::read(folder.path(&format!("logs/train/{name}"))).unwrap();
    let count = |tag: &str| {
        events
            .windows(tag.len())
            .filter(|window| *window == tag.as_bytes())
            .count()
    };
    let tags = [
        "brain.Event:2",
        "epoch_loss",
        "epoch_learning_rate",
        "batch_loss",
        "dense/kernel/histogram",
    ];
    assert_eq!(tags.map(count), [1, 4, 4, 8, 2]);
    // The first record's length, and its checksum as TensorFlow writes it.
    assert_eq!(
        events[..12],
        [24, 0, 0, 0, 0, 0, 0, 0, 0xa3, 0x7f, 0x4b, 0x22]
    );
}

#[test]
fn plot_draws_each_log_with_its_validation_and_keeps_text_as_text() {
    let folder = Folder::new();
    let history = r#"#{ val_loss: [3, nan, 1, 2], loss: [2, 1, 0.5, 0.2], "<b>&": [1] }"#;
    folder
        .eval(&format!("plot({history}, \"curves.svg\")"))
        .succeeds();
    let svg = fs::read_to_string(folder.path("curves.svg")).unwrap();
    assert!(
        svg.contains("<title>loss, &lt;b&gt;&amp;</title>")
            && !svg.contains("<b>")
            && !svg.contains("NaN"),
        "{svg}"
    );
    assert_eq!(
        ["<g ", "<polyline"].map(|part| svg.matches(part).count()),
        [2, 4]
    );
    folder
        .eval("plot(#{ loss: [1] }, \"curves.png\")")
        .fails(&[".svg"]);
    folder
        .eval("plot(#{ loss: 1 }, \"curves.svg\")")
        .fails(&["\"loss\" must be an array"]);
    folder.eval("plot(#{}, \"curves.svg\")").fails(&["empty"]);
}
