//! What the callbacks write grows no faster than the epochs or the fits.

use std::cell::RefCell;
use std::fs;
use std::rc::Rc;

use nnscript::{Files, Host, Runner};
use nnscript_core::Engine;

use crate::harness::{Folder, SMALL_MODEL};

/// Runs `script` on this thread, and gives what `measure` said each time that the script printed.
fn measure_at_prints(
    folder: &Folder,
    script: &str,
    measure: impl Fn() -> u64 + 'static,
) -> Vec<u64> {
    struct Measuring<F>(F, Rc<RefCell<Vec<u64>>>);
    impl<F: Fn() -> u64> Host for Measuring<F> {
        fn print(&self, _: &str) {
            self.1.borrow_mut().push(self.0());
        }
    }
    let readings = Rc::default();
    let host = Measuring(measure, Rc::clone(&readings));
    let runner = Runner::new(&Engine::cpu(), host).files(Files::Within(folder.path("")));
    runner
        .run("cost", &format!("{SMALL_MODEL} {script}"))
        .unwrap();
    readings.take()
}

/// Prints at four epochs, with ten between the first two and between the last two.
const MANY_EPOCHS: &str = r#"
    let report = |epoch, logs| if epoch in [10, 20, 140, 150] { print("") };
    search(#{ a: uniform(0, 1) }, |hp| model.fit(x, y, #{
        epochs: 151, validation_split: 0.25, callbacks: [
        BackupAndRestore("backup"), CSVLogger("log.csv", #{ append: true }), TensorBoard("board"),
        ModelCheckpoint("{epoch}"), MedianStopping(), LambdaCallback(#{ on_epoch_begin: report }),
    ] }).loss[-1], #{ trials: 1 });"#;

#[track_caller]
fn assert_level(early: u64, late: u64) {
    assert!(
        early > 0 && late <= early + early / 10,
        "{early} bytes early on, and {late} later"
    );
}

#[test]
fn the_file_that_each_backup_replaces_does_not_grow() {
    let folder = Folder::new();
    let backups = folder.path("backup");
    let sizes = measure_at_prints(&folder, MANY_EPOCHS, move || {
        let mut folders = fs::read_dir(&backups)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        folders
            .find_map(|trial| trial.join("fit-1.safetensors").metadata().ok())
            .unwrap()
            .len()
    });
    assert_level(sizes[0], sizes[3]);
}

#[cfg(target_os = "linux")]
fn bytes_read_and_written() -> u64 {
    let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
    let counts = counts.lines().filter_map(|line| {
        line.strip_prefix("rchar: ")
            .or(line.strip_prefix("wchar: "))
    });
    counts.map(|count| count.parse::<u64>().unwrap()).sum()
}

#[test]
#[cfg(target_os = "linux")]
fn a_late_epoch_reads_and_writes_no_more_than_an_early_one() {
    let bytes = measure_at_prints(&Folder::new(), MANY_EPOCHS, bytes_read_and_written);
    assert_level(bytes[1] - bytes[0], bytes[3] - bytes[2]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_late_fit_reads_and_writes_no_more_than_an_early_one_whether_it_trains_or_is_skipped() {
    let script = r#"for fit in 0..81 {
        if fit in [20, 30, 70, 80] { print(""); }
        model.fit(x, y, #{ epochs: 2, validation_split: 0.25, callbacks: [
            BackupAndRestore("backup", #{ delete_checkpoint: false }),
            CSVLogger("log.csv", #{ append: true }),
            TensorBoard("board"), ModelCheckpoint("last"),
        ] });
    }"#;
    let folder = Folder::new();
    for _ in 0..2 {
        let bytes = measure_at_prints(&folder, script, bytes_read_and_written);
        assert_level(bytes[1] - bytes[0], bytes[3] - bytes[2]);
    }
}
