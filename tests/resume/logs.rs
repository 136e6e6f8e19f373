//! What becomes of a CSV log when a finished script is run again, or another run appends to it.

use std::fs;

use super::{FITS, MOMENTS_A_FIT, assert_same_files, interrupt_at, kill_at, run};
use crate::harness::{Folder, SMALL_MODEL};

fn log(folder: &Folder) -> String {
    fs::read_to_string(folder.path("out/log.csv")).unwrap()
}

fn epochs_logged(folder: &Folder) -> String {
    log(folder)
        .lines()
        .skip(1)
        .map(|row| row.split(',').next().unwrap())
        .collect()
}

#[test]
fn a_finished_script_whose_backups_are_deleted_logs_as_any_second_run_does() {
    for appends in [false, true] {
        let arguments = format!("append={appends}");
        let folder = Folder::new();
        run(&folder, FITS, &arguments).succeeds();
        let first = log(&folder);
        kill_at(&folder, FITS, &arguments, MOMENTS_A_FIT + 8);
        run(&folder, FITS, &arguments).succeeds();
        let (_, rows) = first.split_once('\n').unwrap();
        assert_eq!(
            log(&folder),
            if appends {
                format!("{first}{rows}")
            } else {
                first
            }
        );
    }
}

#[test]
fn rows_that_another_run_appended_are_never_lost() {
    let arguments = "append=true keep=true";
    let whole = Folder::new();
    run(&whole, FITS, arguments).succeeds();
    let others = "0,9,9,9\n0,9,9,9\n1,8,8,8\n";
    let expected = log(&whole) + others;

    let folder = Folder::new();
    kill_at(&folder, FITS, arguments, MOMENTS_A_FIT + 8);
    fs::write(folder.path("out/log.csv"), log(&folder) + others).unwrap();
    kill_at(&folder, FITS, arguments, 2);
    run(&folder, FITS, arguments).succeeds();
    assert_eq!(log(&folder), expected);

    // Nor does a finished script lose them, or its own, even if it does not get to its second fit.
    run(&folder, FITS, arguments).succeeds();
    assert_eq!(log(&folder), expected);
    interrupt_at(&folder, arguments, 2);
    assert_eq!(log(&folder), expected);
}

#[test]
fn a_log_that_was_cut_anywhere_or_deleted_is_made_whole() {
    let arguments = "append=true keep=true";
    let folder = Folder::new();
    run(&folder, FITS, arguments).succeeds();
    let expected = log(&folder);
    for length in (0..expected.len()).step_by(23) {
        fs::write(folder.path("out/log.csv"), &expected[..length]).unwrap();
        run(&folder, FITS, arguments).succeeds();
        assert_eq!(log(&folder), expected, "when cut at {length}");
    }
    fs::remove_file(folder.path("out/log.csv")).unwrap();
    run(&folder, FITS, arguments).succeeds();
    assert_eq!(log(&folder), expected);
}

#[test]
fn each_of_several_kept_fits_can_be_extended() {
    let arguments = "append=true keep=true new_models=true";
    let folder = Folder::new();
    run(&folder, FITS, arguments).succeeds();
    let longer = format!("{arguments} epochs=5");
    kill_at(&folder, FITS, &longer, 11);
    run(&folder, FITS, &longer)
        .succeeds()
        .says(&["an earlier fit has been extended"]);
    assert_eq!(epochs_logged(&folder), "0123401234");

    // With nothing after it, an extended fit is one that was longer from the start.
    let folder = Folder::new();
    run(
        &folder,
        FITS,
        "fits=1 append=true keep=true save_freq=never",
    )
    .succeeds();
    let longer = "fits=1 append=true keep=true save_freq=never epochs=5";
    let whole = Folder::new();
    run(&folder, FITS, longer).prints(run(&whole, FITS, longer).succeeds().stdout.trim_end());
    assert_same_files(&folder, &whole, longer);
}

#[test]
fn deleting_a_kept_backup_starts_afresh_and_leaves_its_rows() {
    let arguments = "fits=1 append=true keep=true";
    let folder = Folder::new();
    run(&folder, FITS, arguments).succeeds();
    fs::remove_file(folder.path("backup/fit-1.safetensors")).unwrap();
    run(&folder, FITS, arguments).succeeds();
    assert_eq!(epochs_logged(&folder), "012012");
}

#[test]
fn a_row_is_not_joined_to_a_last_line_that_has_no_end() {
    for backup in ["", "BackupAndRestore(\"b\")"] {
        let folder = Folder::new().with("out/log.csv", "epoch,loss\n7,1");
        let callbacks = format!("[CSVLogger(\"out/log.csv\", #{{ append: true }}), {backup}]");
        folder
            .eval(&format!(
                "{SMALL_MODEL} model.fit(x, y, #{{ callbacks: {callbacks} }});"
            ))
            .succeeds();
        assert_eq!(epochs_logged(&folder), "70");
    }
}

#[test]
fn a_name_that_a_spreadsheet_would_run_is_logged_as_text() {
    let script = format!(
        r#"{SMALL_MODEL}
        let metrics = [
            MeanAbsoluteError(#{{ name: "=1+1" }}), MeanSquaredError(#{{ name: "@a,\"b\"\nc" }})
        ];
        model.compile(#{{ optimizer: "sgd", loss: "mse", metrics: metrics }});
        let callbacks = [
            CSVLogger("out/log.csv", #{{ append: true }}),
            BackupAndRestore("b", #{{ delete_checkpoint: false }})
        ];
        let history = model.fit(x, y, #{{ callbacks: callbacks }})["=1+1"]
            + model.fit(x, y, #{{ callbacks: callbacks }})["=1+1"];
        assert_close(read_csv("out/log.csv")["=1+1"], history);"#
    );
    let folder = Folder::new();
    folder.eval(&script).succeeds();
    let first = log(&folder);
    assert!(
        first.starts_with("epoch,'=1+1,\"'@a,\"\"b\"\"\nc\",loss\n0,"),
        "{first}"
    );
    folder.eval(&script).succeeds();
    assert_eq!(log(&folder), first);
}
