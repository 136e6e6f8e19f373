//! Whose a backup folder is, and how long its backups last.

use nnscript::{Files, Runner};
use nnscript_core::Engine;

use super::{
    FITS, Interrupting, MOMENTS_A_FIT, SEARCH, assert_same_files, files_in, kill_at, run,
    start_paused,
};
use crate::harness::{Folder, SMALL_MODEL};

#[test]
fn a_second_run_is_refused_during_a_fit_between_fits_and_in_a_search() {
    for (script, arguments, moment) in [
        (FITS, "", 6),
        (FITS, "own_backups=true", MOMENTS_A_FIT - 1),
        (FITS, "own_backups=true", MOMENTS_A_FIT + 6),
        (SEARCH, "journal=false", 5),
    ] {
        let folder = Folder::new();
        let mut first = start_paused(&folder, script, arguments, moment);
        let before = files_in(&folder.path(""));
        let second = run(&folder, script, arguments);
        let after = files_in(&folder.path(""));
        first.kill().unwrap();
        first.wait().unwrap();
        second.says(&[
            "cannot use the backup folder backup",
            "another run is using it",
        ]);
        assert!(
            after == before,
            "the second run changed files with {arguments}"
        );
        run(&folder, script, arguments).succeeds();
    }
}

#[test]
fn a_backup_from_another_seed_is_refused_and_left_alone() {
    let fixed_data = FITS.replace(
        "random_normal([20, 3])",
        "linspace(0, 1, 60).reshape([20, 3])",
    );
    for script in [FITS, &fixed_data] {
        let folder = Folder::new();
        kill_at(&folder, script, "--seed 1", MOMENTS_A_FIT + 6);
        let mut before = files_in(&folder.path(""));
        before.remove("backup/lock");
        run(&folder, script, "--seed 2")
            .fails(&["cannot resume from", "with the seed 1, and this run has 2"]);
        run(&folder, &format!("set_seed(2); {script}"), "--seed 1").fails(&["with another seed"]);
        assert!(files_in(&folder.path("")) == before);
        // What counts is the seed that the fit sees.
        let expected = run(&Folder::new(), script, "--seed 1").succeeds().stdout;
        run(&folder, &format!("set_seed(1); {script}"), "--seed 2").prints(expected.trim_end());
    }
}

#[test]
fn another_seed_starts_afresh_where_there_is_no_backup_yet() {
    let folder = Folder::new();
    kill_at(&folder, FITS, "--seed 1", 2);
    let expected = run(&Folder::new(), FITS, "--seed 2").succeeds().stdout;
    run(&folder, FITS, "--seed 2").prints(expected.trim_end());
}

#[test]
fn a_fit_that_follows_a_failed_one_with_another_seed_says_whose_backup_it_takes() {
    let script = format!(
        r#"{SMALL_MODEL} let backup = BackupAndRestore("b");
        let fail = LambdaCallback(#{{ on_epoch_begin: |epoch, logs| if epoch == 1 {{ throw "no" }} }});
        try {{ model.fit(x, y, #{{ epochs: 2, callbacks: [backup, fail] }}); }} catch {{ }}
        RESEED; model.fit(x, y, #{{ epochs: 2, callbacks: backup }});"#
    );
    for (reseed, warns) in [("", false), ("set_seed(5)", true)] {
        let outcome = Folder::new()
            .eval(&script.replace("RESEED", reseed))
            .succeeds();
        assert_eq!(
            outcome.stderr.contains("the fit that failed"),
            warns,
            "{}",
            outcome.stderr
        );
    }
}

#[test]
fn after_an_error_outside_its_fits_a_script_trains_again_and_logs_once() {
    let folder = Folder::new();
    run(
        &folder,
        &format!("{FITS} no_such_function();"),
        "append=true",
    )
    .fails(&["no_such_function"]);
    // No backup could tell that the schedule is another.
    let changed = FITS.replace("0.05", "0.02");
    let whole = Folder::new();
    let expected = run(&whole, &changed, "append=true").succeeds().stdout;
    run(&folder, &changed, "append=true").prints(expected.trim_end());
    assert_same_files(&folder, &whole, "an error");
    assert!(!folder.path("backup").exists());

    let folder = Folder::new();
    let script = format!(
        "{SMALL_MODEL} model.fit(x, y, #{{ callbacks: BackupAndRestore(\"b\") }}); throw 1;"
    );
    folder.eval(&script).exits(1);
    assert!(!folder.path("b").exists());
}

#[test]
fn at_the_prompt_an_input_whose_fit_failed_keeps_its_backups_until_a_later_one_has_finished() {
    let folder = Folder::new();
    let runner =
        Runner::new(&Engine::cpu(), Interrupting::default()).files(Files::Within(folder.path("")));
    let mut session = runner.session();
    let fit = "model.fit(x, y, #{ epochs: 3, callbacks: [BackupAndRestore(\"b\"), fail] });";
    let setup = format!(
        "{SMALL_MODEL} let epochs = 0;
        let fail = LambdaCallback(#{{ \
            on_epoch_begin: |epoch, logs| {{ epochs += 1; if epochs == 5 {{ throw 1; }} }} \
        }});"
    );
    session
        .eval("first", &format!("{setup} {fit} {fit}"))
        .unwrap_err();
    let left = Vec::from_iter(files_in(&folder.path("b")).into_keys());
    assert_eq!(
        left,
        [
            "fit-1.jsonl",
            "fit-1.safetensors",
            "fit-2.jsonl",
            "fit-2.safetensors"
        ]
    );
    assert_eq!(
        session
            .eval("second", &format!("{fit} epochs"))
            .unwrap()
            .as_int(),
        Ok(7)
    );
    assert!(!folder.path("b").exists());
}

#[test]
fn one_folder_may_be_spelled_in_several_ways_and_keeps_what_is_not_a_backup() {
    let folder = Folder::new().with("b/fit-1.txt", "notes");
    let script = format!(
        r#"{SMALL_MODEL} for name in ["b", "./b", "b/"] {{
            print(model.fit(x, y, #{{ callbacks: BackupAndRestore(name) }}).loss);
        }}"#
    );
    let losses = folder.eval(&script).succeeds().stdout;
    assert_eq!(
        std::collections::BTreeSet::from_iter(losses.lines()).len(),
        3
    );
    assert_eq!(
        Vec::from_iter(files_in(&folder.path("b")).into_keys()),
        ["fit-1.txt"]
    );
}

#[test]
fn a_fit_in_a_callback_needs_a_folder_of_its_own() {
    let script = format!(
        "{SMALL_MODEL} let probe = Sequential([Input([3]), Dense(1)]); \
         probe.compile(\"sgd\", \"mse\");
        let inner = |epoch, logs| probe.fit(x, y, #{{ callbacks: BackupAndRestore(INNER) }});
        model.fit(x, y, #{{ epochs: 2, callbacks: [BackupAndRestore(\"b\"), \
            LambdaCallback(#{{ on_epoch_end: inner }})] }});"
    );
    let folder = Folder::new();
    folder
        .eval(&script.replace("INNER", "\"b\""))
        .fails(&["cannot share its backup folder b"]);
    folder.eval(&script.replace("INNER", "\"c\"")).succeeds();
    assert!(files_in(&folder.path("")).is_empty());
}

#[test]
#[cfg(unix)]
fn a_script_may_have_more_backup_folders_than_open_files() {
    let script = format!(
        "{SMALL_MODEL}
        for fold in 0..110 {{ model.fit(x, y, #{{ callbacks: BackupAndRestore(`${{fold}}`) }}); }}"
    );
    let folder = Folder::new();
    let mut shell = std::process::Command::new("sh");
    shell
        .current_dir(folder.path(""))
        .args(["-c", "ulimit -n 100; exec \"$0\" -e \"$1\""]);
    shell
        .arg(crate::harness::bare_nnscript().get_program())
        .arg(script);
    crate::harness::Outcome::of(&mut shell).succeeds();
    assert_eq!(std::fs::read_dir(folder.path("")).unwrap().count(), 0);
}
