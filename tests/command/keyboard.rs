//! Starting out and getting help: `new`, `doc`, definitions, completions and the prompt.

use std::fs;

use crate::harness::{Folder, Outcome, nnscript, run};

#[test]
fn new_writes_a_script_that_trains_from_any_folder_and_never_overwrites() {
    let folder = Folder::new();
    let outcome = folder.run(&["new", "my models/first"]).succeeds();
    assert!(
        outcome.stdout.contains("nnscript \"my models/first"),
        "{}",
        outcome.stdout
    );
    let outcome = folder.run(&["my models/first/train.rhai"]).succeeds();
    let accuracy: f64 = outcome
        .stdout
        .trim_end()
        .trim_end_matches('%')
        .rsplit(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(accuracy >= 95.0, "{accuracy}");
    assert!(
        folder
            .run(&["inspect", "my models/first/model.safetensors"])
            .succeeds()
            .stdout
            .contains("Gentoo")
    );

    let folder = Folder::new().with("penguins.csv", "mine");
    folder
        .run(&["new", "."])
        .fails(&["penguins.csv is already there"]);
    assert_eq!(
        fs::read_to_string(folder.path("penguins.csv")).unwrap(),
        "mine"
    );
    assert!(!folder.path("train.rhai").exists());
    folder
        .run(&["new", "penguins.csv"])
        .fails(&["cannot make the folder"]);
}

#[test]
#[cfg(target_os = "linux")]
fn new_leaves_nothing_in_the_way_of_another_try_when_the_disk_is_full() {
    // There is room for nothing, and then for only the script.
    for blocks in [0, 8] {
        let folder = Folder::new();
        let limited = format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" new .");
        let mut shell = std::process::Command::new("sh");
        shell
            .current_dir(folder.path(""))
            .args(["-c", &limited, env!("CARGO_BIN_EXE_nnscript")]);
        Outcome::of(&mut shell).fails(&["cannot write"]);
        assert_eq!(fs::read_dir(folder.path("")).unwrap().count(), 0);
        folder.run(&["new", "."]).succeeds();
    }
}

#[test]
fn doc_explains_classes_methods_and_near_misses() {
    for (name, phrases) in [
        (
            "Dense",
            &[
                "Dense(units, #{",
                "`use_bias = true`: Whether there is a bias.",
                "kernel_constraint",
            ][..],
        ),
        ("maxpooling2d", &["MaxPooling2D("]),
        ("model.fit", &["model.fit("]),
        ("mnist", &["datasets::mnist(dir)"]),
    ] {
        let outcome = run(&["doc", name]).succeeds();
        assert!(
            phrases.iter().all(|phrase| outcome.stdout.contains(phrase)),
            "{}",
            outcome.stdout
        );
    }
    assert!(
        run(&["doc"])
            .succeeds()
            .stdout
            .contains("Layer classes\n  Dense, ")
    );
    run(&["doc", "Dens"]).fails(&["did you mean Dense?"]);
    run(&["doc", "clear_session"]).fails(&["freed"]);
}

#[test]
fn the_definitions_declare_each_way_of_calling() {
    let text = run(&["definitions"]).succeeds().stdout;
    assert!(text.starts_with("module static;\n"));
    for line in [
        "fn Dense(units: ?) -> ?;",
        "fn Dense(units: ?, activation: ?) -> ?;",
        "fn read_csv(path: ?, options: Map) -> ?;",
        "fn get shape(t: ?) -> ?;",
        "module datasets {",
    ] {
        assert!(text.lines().any(|declared| declared == line), "{line}");
    }
    for list in text.lines().filter_map(|line| {
        line.strip_prefix("fn ")?
            .split_once('(')?
            .1
            .strip_suffix(") -> ?;")
    }) {
        let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        assert!(
            list.split(", ")
                .all(|parameter| is_name(parameter.split(':').next().unwrap())),
            "{list}"
        );
    }
}

#[test]
fn completions_know_the_options_and_the_commands() {
    for shell in ["bash", "zsh", "fish", "powershell"] {
        let text = run(&["completions", shell]).succeeds().stdout;
        assert!(
            text.contains("memory-limit") && text.contains("inspect"),
            "{shell}"
        );
    }
}

#[test]
fn a_script_can_be_piped_in() {
    let folder = Folder::new().with("script", "print(6 * 7);\nnothing()");
    let outcome = Outcome::of(nnscript().stdin(fs::File::open(folder.path("script")).unwrap()));
    assert_eq!(outcome.fails(&["stdin:2:1"]).stdout, "42\n");
}

#[cfg(target_os = "linux")]
#[test]
fn the_prompt_keeps_state_completes_waits_for_more_lines_and_remembers() {
    use rexpect::session::spawn_command;

    let home = Folder::new();
    let converse = |exchanges: &[(&str, &str)]| {
        let mut command = nnscript();
        command.env("HOME", home.path("")).env("TERM", "xterm");
        let mut terminal = spawn_command(command, Some(60_000)).unwrap();
        terminal.exp_string("[1] ").unwrap();
        for (keys, expected) in exchanges {
            terminal.send(keys).and_then(|_| terminal.flush()).unwrap();
            terminal.exp_regex(expected).unwrap();
        }
        terminal.send_control('d').unwrap();
        terminal.exp_eof().unwrap()
    };
    let farewell = converse(&[
        ("let numbers = arange(4);\r", r"\[2\] "),
        ("fn twice(t) {\rt * 2\r}\r", r"\[3\] "),
        ("twice(numb\t).to_ar\t()\r", r"(?s)\[0, 2, 4, 6\].*\[4\] "),
        ("numbers + ones([3])\r", r"(?s)error: .*--> \[4\]:1.*\[5\] "),
        ("?Dropout\r", r"(?s)Dropout\(rate.*\[6\] "),
        ("print(40 + 2); loop {}\r", "42"),
        ("\x03", r"(?s)interrupted.*\[7\] "),
        ("1000 + 234\r", r"(?s)1234.*\[8\] "),
    ]);
    assert!(farewell.contains("left alive: 0 tensors"), "{farewell}");
    converse(&[("\x1b[A\r", r"(?s)1234.*\[2\] ")]);
}
