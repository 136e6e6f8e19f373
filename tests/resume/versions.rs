//! Backup folders as each version left them, and backups that cannot be used.

use std::fs;

use super::{FITS, files_in, kill_at, run};
use crate::harness::{Folder, root};

fn script() -> String {
    fs::read_to_string(root().join("tests/fixtures/two_fits.rhai")).unwrap()
}

fn left_by_version(version: u32) -> Folder {
    let files = files_in(&root().join(format!("tests/fixtures/two_fits_v{version}")));
    files
        .into_iter()
        .fold(Folder::new(), |folder, (name, bytes)| {
            folder.with(&name, bytes)
        })
}

#[test]
fn the_second_of_two_fits_resumes_from_a_backup_of_any_version() {
    let whole = Folder::new().eval(&script()).succeeds().stdout;
    let (_, expected) = whole.split_once('\n').unwrap();
    // Version 1 deleted the first fit's backup, so its 12 steps are run again.
    for (version, steps_left) in [(1, "20"), (2, "8")] {
        let folder = left_by_version(version);
        let description = folder
            .run(&["inspect", "backup/fit-2.safetensors"])
            .succeeds()
            .stdout;
        assert!(description.starts_with(&format!("nnscript backup, format version {version}")));

        let resumed = folder.eval(&script()).succeeds().stdout;
        let (steps, numbers) = resumed.split_once('\n').unwrap();
        assert_eq!(steps, steps_left);
        folder
            .eval(&format!(
                "assert_close(tensor({numbers}), tensor({expected}))"
            ))
            .succeeds();
        assert!(!folder.path("backup").exists());
    }
}

#[test]
fn a_fit_that_went_on_from_version_1_can_be_resumed_again() {
    let expected = left_by_version(1).eval(&script()).succeeds().stdout;
    // In the first fit, before the second's next backup, and after it.
    for crash_at in [5, 15, 18] {
        let folder = left_by_version(1);
        run(
            &folder,
            &script().replace("19", &crash_at.to_string()),
            "crash=true",
        )
        .fails(&["crash"]);
        let resumed = folder.eval(&script()).succeeds().stdout;
        assert_eq!(
            resumed.lines().last(),
            expected.lines().last(),
            "after a crash at step {crash_at}"
        );
    }
}

#[test]
fn a_backup_whose_record_is_damaged_or_missing_is_refused() {
    let folder = Folder::new();
    kill_at(&folder, FITS, "", 10);
    let path = folder.path("backup/fit-1.jsonl");
    let record = fs::read_to_string(&path).unwrap();
    fs::write(&path, record.replace("val_loss", "val_lost")).unwrap();
    run(&folder, FITS, "").fails(&[
        "fit-1.jsonl",
        "it is damaged",
        "fit-1.safetensors to start afresh",
    ]);
    fs::remove_file(&path).unwrap();
    run(&folder, FITS, "").fails(&["fit-1.jsonl", "fit-1.safetensors to start afresh"]);
    fs::write(&path, record).unwrap();
    run(&folder, FITS, "").prints(run(&Folder::new(), FITS, "").succeeds().stdout.trim_end());
}
