//! The command line: options, arguments, streams, exit codes and Ctrl-C.

mod keyboard;

use crate::harness::{Folder, SMALL_MODEL, eval, run};

const TAKES_ARGUMENTS: &str =
    r#"print(args(#{ epochs: 10, rate: 0.5, name: "a", fast: false }).to_json())"#;

#[test]
fn a_script_without_tensors_leaves_stderr_empty() {
    assert_eq!(eval("print(1 + 1)").prints("2").stderr, "");
}

#[test]
fn a_script_with_tensors_ends_with_its_peak_and_nothing_alive() {
    let outcome = eval("let kept = ones([1000, 250]);").prints("");
    assert!(
        outcome.stderr.starts_with("peak memory: 1.0 MB in tensors"),
        "{}",
        outcome.stderr
    );
    assert!(
        outcome.stderr.ends_with("left alive: 0 tensors, 0 B\n"),
        "{}",
        outcome.stderr
    );
}

#[test]
fn progress_is_a_plain_line_an_epoch_on_stderr() {
    let outcome = eval(&format!(
        "{SMALL_MODEL} model.fit(x, y, #{{ epochs: 2, validation_split: 0.25 }});"
    ));
    let outcome =
        outcome
            .prints("")
            .says(&["Epoch 1/2  1/1", "Epoch 2/2", " - loss: ", " - val_loss: "]);
    assert_eq!(outcome.stderr.lines().count(), 3);
    assert!(!outcome.stderr.contains(['\r', '\x1b', '━']));
}

#[test]
fn quiet_keeps_results_and_errors_only() {
    let script = format!("{SMALL_MODEL} model.fit(x, y); print(7);");
    assert_eq!(run(&["--quiet", "-e", &script]).prints("7").stderr, "");
    run(&["--quiet", "-e", "throw \"no\""]).fails(&["error: no"]);
}

#[test]
fn a_script_can_ask_for_the_version() {
    eval("print(version())").prints(env!("CARGO_PKG_VERSION"));
}

#[test]
fn exit_fails_the_script_unless_its_status_is_0() {
    eval("print(1); exit(0); print(2);").prints("1");
    eval("exit(3)").fails(&["exit(3)"]);
    eval("exit(\"no data\")").fails(&["error: no data"]);
    eval("exit(false)").fails(&["must be a whole number"]);
}

#[test]
fn arguments_take_the_types_of_their_defaults() {
    run(&[
        "-e",
        TAKES_ARGUMENTS,
        "epochs=3",
        "rate=2",
        "name=7=8",
        "fast=true",
    ])
    .prints(r#"{"epochs":3,"fast":true,"name":"7=8","rate":2.0}"#);
}

#[test]
fn bad_usage_exits_with_2() {
    for (arguments, phrase) in [
        (&[][..], "give a script"),
        (&["new"], "<DIR>"),
        (&["completions", "cmd"], "possible values"),
        (&["-e", "1", "doc"], "cannot go with a script"),
        (&["--seed", "1", "doc"], "no use for --seed"),
        (&["--no-such-option"], "--no-such-option"),
        (&["--quiet"], "give a script"),
        (&["missing.rhai"], "cannot read missing.rhai"),
        (&["examples"], "it is a folder"),
        (&["--threads", "0", "-e", "1"], "--threads"),
        (&["--seed", "x", "-e", "1"], "--seed"),
        (&["--memory-limit", "lots", "-e", "1"], "517MB"),
        (&["-e", "1", "stray"], "name=value"),
        (&["-e", "print(1)", "epochs=3"], "takes no arguments"),
        (
            &["-e", "if false { args(#{}) }", "epochs=3"],
            "takes no arguments",
        ),
        (&["-e", TAKES_ARGUMENTS, "epoch=3"], "did you mean epochs?"),
        (&["-e", TAKES_ARGUMENTS, "epochs=1.5"], "a whole number"),
        (&["-e", TAKES_ARGUMENTS, "fast=yes"], "true or false"),
        (&["-e", TAKES_ARGUMENTS, "rate=1", "rate=2"], "twice"),
    ] {
        assert_eq!(run(arguments).exits(2).says(&[phrase]).stdout, "");
    }
}

#[test]
fn the_seed_decides_the_numbers_and_the_thread_count_does_not() {
    let script = "let x = random_normal([512, 64]);
        let model = Sequential([Input([64]), Dense(96), Dropout(0.2), Dense(64)]);
        model.compile(#{ optimizer: \"adam\", loss: \"mse\" });
        print(model.fit(x, x, #{ epochs: 2, batch_size: 128 }).loss);";
    let with = |options: &[&str]| run(&[options, &["-e", script]].concat()).succeeds().stdout;
    let plain = with(&[]);
    assert_eq!(plain, with(&["--seed", "0", "--threads", "1"]));
    assert_eq!(plain, with(&["--threads", "64"]));
    assert_ne!(plain, with(&["--seed", "1"]));
}

#[test]
fn memory_limits_are_read_in_decimal_and_binary_units() {
    for (limit, bytes) in [
        ("517MB", "517000000"),
        ("2MiB", "2097152"),
        ("1.5GB", "1500000000"),
        ("4096", "4096"),
    ] {
        run(&["--memory-limit", limit, "-e", "print(memory().limit_bytes)"]).prints(bytes);
    }
}

#[test]
fn a_script_saved_on_windows_or_made_executable_runs() {
    let folder = Folder::new()
        .with("windows.rhai", "\u{feff}print(1);\r\nprint(2);\r\n")
        .with("unix.rhai", "#!/usr/bin/env nnscript\nprint(3);\n");
    folder.run(&["windows.rhai"]).prints("1\n2");
    folder.run(&["unix.rhai"]).prints("3");
}

#[test]
fn script_dir_finds_files_beside_the_script_from_anywhere() {
    let script = "print(read_csv(`${script_dir()}/t.csv`).len())";
    let folder = Folder::new()
        .with("a/main.rhai", script)
        .with("a/t.csv", "n\n1\n2\n");
    folder.run(&["a/main.rhai"]).prints("2");
    folder
        .with("main.rhai", script)
        .with("t.csv", "n\n1\n")
        .run(&["main.rhai"])
        .prints("1");
}

#[cfg(unix)]
mod signals {
    use std::io::{BufRead, BufReader};
    use std::process::{Child, Command, Stdio};

    use crate::harness::{SMALL_MODEL, nnscript};

    /// Starts the script, and closes its stdout after the first line.
    fn start(script: &str) -> Child {
        let mut child = nnscript()
            .args(["-e", script])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(child.stdout.take().unwrap())
            .read_line(&mut String::new())
            .unwrap();
        child
    }

    fn interrupt(script: &str) -> String {
        let child = start(script);
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -INT {}", child.id())])
                .status()
                .unwrap()
                .success()
        );
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(130));
        String::from_utf8(output.stderr).unwrap()
    }

    #[test]
    fn ctrl_c_stops_a_fit_in_the_middle_of_an_epoch_and_frees_it() {
        let stderr = interrupt(&format!(
            "{SMALL_MODEL}
            let started = LambdaCallback(#{{ on_epoch_begin: |epoch, logs| print(epoch) }});
            let endless = generator(|step| [x, y], #{{ steps: 1000000000 }});
            model.fit(endless, #{{ callbacks: [started] }});"
        ));
        assert!(
            stderr.contains("interrupted") && stderr.contains("left alive: 0 tensors"),
            "{stderr}"
        );
    }

    #[test]
    fn ctrl_c_stops_a_fit_that_never_calls_the_script() {
        interrupt(&format!(
            "{SMALL_MODEL} print(0); model.fit(x, y, #{{ epochs: 1000000000, verbose: 0 }});"
        ));
    }

    #[test]
    fn ctrl_c_cannot_be_caught_or_slept_through() {
        interrupt("print(0); loop { try { loop {} } catch {} }");
        interrupt("print(0); sleep(100000);");
    }

    #[test]
    fn a_closed_pipe_ends_the_script_without_a_message() {
        let output = start("loop { print(1); }").wait_with_output().unwrap();
        assert_eq!(
            (output.status.code(), output.stderr),
            (Some(141), Vec::new())
        );
    }
}
