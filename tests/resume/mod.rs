//! Resuming a script that has several fits, which must leave every file as an unbroken run does.

mod cost;
mod folders;
mod logs;
mod versions;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};

use nnscript::{Cause, Files, Host, Runner};
use nnscript_core::Engine;

use crate::harness::{Folder, Outcome, nnscript};

const FITS: &str = include_str!("fits.rhai");
/// The places in each of its fits where `fits.rhai` can pause: four in each of three epochs, and
/// four around them.
const MOMENTS_A_FIT: usize = 16;

/// Runs `script` with `arguments`, which are separated by spaces.
fn run(folder: &Folder, script: &str, arguments: &str) -> Outcome {
    let mut all = vec!["--quiet", "--threads", "1", "-e", script];
    all.extend(arguments.split_whitespace());
    folder.run(&all)
}

/// Starts `script`, and gives its process once that has paused.
fn start_paused(folder: &Folder, script: &str, arguments: &str, moment: usize) -> Child {
    let mut command = nnscript();
    command
        .current_dir(folder.path(""))
        .args(["--quiet", "--threads", "1", "-e", script]);
    command
        .args(arguments.split_whitespace())
        .args([&format!("pause={moment}"), "wait=600"]);
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(child.stdout.take().unwrap())
        .lines()
        .next()
        .map(Result::unwrap);
    assert_eq!(
        line.as_deref(),
        Some("paused"),
        "with {arguments} pause={moment}"
    );
    child
}

fn kill_at(folder: &Folder, script: &str, arguments: &str, moment: usize) {
    let mut child = start_paused(folder, script, arguments, moment);
    child.kill().unwrap();
    child.wait().unwrap();
}

/// Cancels the run once it has printed anything, as Ctrl-C would on any system.
#[derive(Default)]
struct Interrupting(Cell<bool>);

impl Host for Interrupting {
    fn print(&self, _: &str) {
        self.0.set(true);
    }

    fn is_cancelled(&self) -> bool {
        self.0.get()
    }
}

fn interrupt_at(folder: &Folder, arguments: &str, moment: usize) {
    let arguments = format!("{arguments} pause={moment}");
    let pairs = arguments
        .split_whitespace()
        .map(|argument| argument.split_once('=').unwrap());
    let runner = Runner::new(&Engine::cpu(), Interrupting::default())
        .files(Files::Within(folder.path("")))
        .arguments(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let error = runner.run("fits", FITS).unwrap_err();
    assert_eq!(error.cause(), Cause::Cancelled, "with {arguments}: {error}");
}

/// The files below `folder`, by their paths. Event files are numbered in the order of their names,
/// which are times.
fn files_in(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut paths: Vec<_> = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .map(|it| it.unwrap().path())
        .collect();
    paths.sort();
    let mut files = BTreeMap::new();
    for (index, path) in paths.iter().enumerate() {
        let name = path.file_name().unwrap().to_str().unwrap();
        if path.is_dir() {
            files.extend(
                files_in(path)
                    .into_iter()
                    .map(|(inner, bytes)| (format!("{name}/{inner}"), bytes)),
            );
        } else if name.starts_with("events.out") {
            files.insert(
                format!("events-{index}"),
                without_wall_times(&fs::read(path).unwrap()),
            );
        } else {
            files.insert(name.to_owned(), fs::read(path).unwrap());
        }
    }
    files
}

/// Each record is a length of 8 bytes, a checksum of 4, an event that starts with 9 for its time,
/// and a checksum.
fn without_wall_times(mut records: &[u8]) -> Vec<u8> {
    let mut events = Vec::new();
    while let Some((length, rest)) = records.split_first_chunk() {
        let (event, rest) = rest[4..].split_at(u64::from_le_bytes(*length) as usize);
        events.extend(&event[9..]);
        records = &rest[4..];
    }
    assert!(records.is_empty());
    events
}

#[track_caller]
fn assert_same_files(folder: &Folder, expected: &Folder, case: &str) {
    let files = files_in(&folder.path("out"));
    let expected = files_in(&expected.path("out"));
    assert!(!expected.is_empty());
    assert_eq!(
        Vec::from_iter(files.keys()),
        Vec::from_iter(expected.keys()),
        "with {case}"
    );
    for (name, bytes) in &files {
        if name.ends_with(".csv") {
            assert_eq!(
                str::from_utf8(bytes),
                str::from_utf8(&expected[name]),
                "{name}, with {case}"
            );
        }
        assert!(*bytes == expected[name], "{name} differs with {case}");
    }
}

/// A linear congruential generator.
struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }
}

/// Goes through every combination of the backup's and the log's options once, or `RESUME_ROUNDS`
/// times. The shape of the script and the moments of the kills are drawn.
#[test]
fn a_script_that_is_killed_or_interrupted_anywhere_leaves_what_an_unbroken_run_does() {
    let rounds = std::env::var("RESUME_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let mut dice = Dice(1);
    for case in 0..24 * rounds {
        let keeps = case & 1 != 0;
        let appends = case & 2 != 0;
        let is_double = case & 4 != 0;
        let save_freq = ["epoch", "batches", "never"][case / 8 % 3];
        let fits = 2 + dice.below(3);
        let mut arguments = format!(
            "fits={fits} keep={keeps} append={appends} double={is_double} save_freq={save_freq}"
        );
        for shape in [
            "new_models",
            "own_backups",
            "own_files",
            "reuse_callbacks",
            "by_epoch",
        ] {
            arguments += &format!(" {shape}={}", dice.below(3) == 0);
        }
        let whole = Folder::new();
        let expected = run(&whole, FITS, &arguments).succeeds().stdout;

        let cut = Folder::new();
        let mut story = arguments.clone();
        // However far it has come, a run still passes four moments in each fit.
        let mut surely_reached = fits * MOMENTS_A_FIT;
        for _ in 0..3 {
            let moment = dice.below(surely_reached);
            if dice.below(3) == 0 && std::env::var_os("NNSCRIPT_TEST_DEVICE").is_none() {
                story += &format!(", interrupted at {moment}");
                interrupt_at(&cut, &arguments, moment);
            } else {
                story += &format!(", killed at {moment}");
                kill_at(&cut, FITS, &arguments, moment);
            }
            surely_reached = surely_reached.saturating_sub(moment + 4).max(fits * 4);
        }
        assert_eq!(
            run(&cut, FITS, &arguments).succeeds().stdout,
            expected,
            "with {story}"
        );
        assert_same_files(&cut, &whole, &story);
        assert_eq!(
            files_in(&cut.path("backup")).is_empty(),
            !keeps,
            "with {story}"
        );

        if keeps {
            assert_eq!(
                run(&cut, FITS, &arguments).succeeds().stdout,
                expected,
                "again, with {story}"
            );
            assert_same_files(&cut, &whole, &story);
        }
    }
}

#[test]
fn a_kill_at_each_moment_of_two_fits_with_the_same_files_loses_nothing() {
    let whole = Folder::new();
    let expected = run(&whole, FITS, "append=true").succeeds().stdout;
    for moment in 0..2 * MOMENTS_A_FIT {
        let cut = Folder::new();
        kill_at(&cut, FITS, "append=true", moment);
        run(&cut, FITS, "append=true").prints(expected.trim_end());
        assert_same_files(&cut, &whole, &format!("a kill at {moment}"));
        assert!(!cut.path("backup").exists());
    }
}

#[test]
fn the_backup_before_a_damaged_one_brings_its_own_files_back() {
    let arguments = "double=true append=true by_epoch=true";
    let whole = Folder::new();
    let expected = run(&whole, FITS, arguments).succeeds().stdout;
    let cut = Folder::new();
    kill_at(&cut, FITS, arguments, MOMENTS_A_FIT + 10);
    let cut = cut
        .with("backup/fit-1.safetensors", "damaged")
        .with("backup/fit-2.safetensors", "damaged");
    run(&cut, FITS, arguments)
        .prints(expected.trim_end())
        .says(&["the backup before it"]);
    assert_same_files(&cut, &whole, "damage");
}

#[test]
fn a_fit_without_a_backup_runs_again_and_the_next_puts_its_own_files_back() {
    let script = FITS
        .replace("TensorBoard(", "// TensorBoard(")
        .replace(
            "#{ list: callbacks,",
            "if fit == 0 { callbacks.remove(1); } #{ list: callbacks,",
        )
        .replace("results.push(read_csv", "// results.push(read_csv");
    for arguments in ["append=true by_epoch=true", "append=false"] {
        let whole = Folder::new();
        let expected = run(&whole, &script, arguments).succeeds().stdout;
        let cut = Folder::new();
        kill_at(&cut, &script, arguments, MOMENTS_A_FIT + 10);
        kill_at(&cut, &script, arguments, 10);
        run(&cut, &script, arguments).prints(expected.trim_end());
        assert_same_files(&cut, &whole, arguments);
    }
}

/// Three trials of two fits each, with one log for all and a checkpoint and a board for each.
const SEARCH: &str = r#"let options = args(#{ journal: true, pause: -1, wait: 0.0 });
    let moments = 0;
    let pause = LambdaCallback(#{ on_epoch_end: |epoch, logs| {
        if moments == options.pause { print("paused"); sleep(options.wait); }
        moments += 1;
    } });
    let x = random_normal([8, 3]);
    let objective = |hp| {
        let model = Sequential([Input([3]), Dense(3)]);
        model.compile(SGD(hp.rate), "mse");
        let best = `out/${trial_number()}.safetensors`;
        let score = 0.0;
        for phase in 0..2 {
            model.fit(x, x, #{ epochs: 2, callbacks: [
                BackupAndRestore("backup"), CSVLogger("out/log.csv", #{ append: true }),
                MedianStopping("loss"),
                ModelCheckpoint(best, "loss", 0, true), TensorBoard(`out/${trial_number()}`), pause,
            ] });
            score += load_model(best).evaluate(x, x).loss;
        }
        score
    };
    let journal = if options.journal { "journal" } else { () };
    let trials = search(#{ rate: uniform(0.01, 0.1) }, objective, #{ trials: 3, journal: journal });
    print(trials.map(|trial| [trial.score, trial.epochs]));"#;

#[test]
fn a_search_resumes_the_second_fit_of_a_trial_with_or_without_a_journal() {
    for arguments in ["journal=true", "journal=false"] {
        let whole = Folder::new();
        let expected = run(&whole, SEARCH, arguments).succeeds().stdout;
        let cut = Folder::new();
        for moment in [7, 3, 1] {
            kill_at(&cut, SEARCH, arguments, moment);
        }
        run(&cut, SEARCH, arguments).prints(expected.trim_end());
        assert_same_files(&cut, &whole, arguments);
        assert_eq!(fs::read_dir(cut.path("backup")).unwrap().count(), 0);
    }
}
