//! The shipped examples.

use std::fs;

use crate::harness::{Folder, Outcome, root, run};

/// How far the resident set may move from its level after the second round.
const RSS_TOLERANCE: f64 = 2e6;

#[test]
fn the_digits_example_reaches_97_percent_and_leaves_nothing() {
    let outcome = run(&["examples/train.rhai"])
        .succeeds()
        .says(&["Epoch", "left alive: 0 tensors"]);
    assert!(
        outcome.stdout.contains("Total params"),
        "{}",
        outcome.stdout
    );
    let accuracy: f64 = outcome
        .stdout
        .trim_end()
        .trim_end_matches('%')
        .rsplit(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(accuracy >= 97.0, "{accuracy}");
}

#[test]
fn the_fashion_example_learns_from_a_folder_of_idx_files() {
    // Each class is a bright band at its own height.
    let labels: Vec<u8> = (0..256).map(|image| (image % 10) as u8).collect();
    let band = |&label: &u8| {
        (0..28 * 28).map(move |pixel| if pixel / 56 == label as usize { 255 } else { 0 })
    };
    let images: Vec<u8> = labels.iter().flat_map(band).collect();
    let folder = crate::files::idx_folder(&[256, 28, 28], &images, &labels);
    let data = format!("data={}", folder.path("").display());
    let outcome = run(&["examples/fashion_mnist.rhai", &data, "epochs=8"]).succeeds();
    assert!(
        outcome.stdout.ends_with("test accuracy: 100.0%\n"),
        "{}",
        outcome.stdout
    );
}

#[test]
fn a_saved_penguin_model_scores_a_file_with_other_columns() {
    let folder = Folder::new();
    let script = |name| root().join("examples/penguins").join(name);
    folder
        .run(&[script("train.rhai").to_str().unwrap()])
        .succeeds();
    folder
        .run(&[script("score.rhai").to_str().unwrap()])
        .prints(r#"["Adelie", "Chinstrap", "Gentoo"]"#);
    assert!(
        fs::read_to_string(folder.path("scored.csv"))
            .unwrap()
            .contains(",Biscoe,Gentoo,")
    );
}

#[test]
fn a_saved_sentiment_model_scores_raw_text() {
    let folder = Folder::new();
    let script = |name| root().join("examples/sentiment").join(name);
    folder
        .run(&[script("train.rhai").to_str().unwrap()])
        .succeeds();
    folder
        .run(&[script("score.rhai").to_str().unwrap()])
        .prints(
            "liked: The music was superb!\n\
         disliked: Honestly, the film was not gripping.\n\
         liked: this story is never dull",
        );
}

#[test]
fn a_model_of_a_table_takes_a_row_with_an_unknown_category() {
    let outcome = run(&["examples/categories.rhai"]).succeeds();
    assert!(
        outcome.stdout.to_lowercase().ends_with("\nmale\n"),
        "{}",
        outcome.stdout
    );
}

#[test]
fn the_examples_that_check_their_own_learning_pass() {
    for name in [
        "transformer",
        "forecast",
        "vae",
        "cart_pole",
        "vision_transformer",
        "unet",
    ] {
        run(&[&format!("examples/{name}.rhai")])
            .succeeds()
            .says(&["left alive: 0 tensors"]);
    }
}

#[test]
fn the_examples_with_steps_of_their_own_learn_in_flat_memory() {
    for name in ["wgan", "pinn", "dqn", "grad_cam"] {
        let script = root().join(format!("examples/{name}.rhai"));
        Folder::new()
            .run(&[script.to_str().unwrap()])
            .succeeds()
            .says(&["left alive: 0 tensors"]);
    }
}

/// Runs a scenario, which must pass. Then runs it with its leak, which must be blamed on the line
/// with `culprit`.
fn check_scenario(name: &str, arguments: &[&str], culprit: &str) -> Outcome {
    let path = format!("examples/leaks/{name}.rhai");
    let script = fs::read_to_string(root().join(&path)).unwrap();
    let line = 1 + script
        .lines()
        .position(|line| line.contains(culprit))
        .unwrap();
    run(&[&[&path, "leak=true"], arguments].concat())
        .fails(&[&format!("{name}.rhai:{line} "), "left alive: 0 tensors"]);
    run(&[&[path.as_str()], arguments].concat())
        .succeeds()
        .says(&["left alive: 0 tensors"])
}

/// Checks the table that `assert_no_leak` printed: tensors exactly flat, and the resident set
/// nearly.
fn assert_flat(outcome: &Outcome) {
    let rows = outcome
        .stdout
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    let rows: Vec<_> = rows
        .filter(|row| row.len() > 2 && row[0].parse::<u32>().is_ok())
        .collect();
    assert!(rows.len() >= 3, "{}", outcome.stdout);
    let rss = |row: &[&str]| match row {
        [.., megabytes, "MB"] => megabytes.parse::<f64>().unwrap() * 1e6,
        _ => panic!("no resident set in {row:?}"),
    };
    for row in &rows[1..] {
        assert_eq!(row[1..4], rows[0][1..4], "{}", outcome.stdout);
        // Only on Linux does the command choose when memory goes back to the system.
        if cfg!(target_os = "linux") {
            assert!(
                (rss(row) - rss(&rows[1])).abs() <= RSS_TOLERANCE,
                "{}",
                outcome.stdout
            );
        }
    }
}

#[test]
fn networks_built_in_a_loop_are_freed() {
    for source in ["from_generator=false", "from_generator=true"] {
        assert_flat(&check_scenario(
            "cnn_in_a_loop",
            &["rounds=4", "epochs=1", "samples=256", source],
            "Conv2D(16",
        ));
    }
}

#[test]
fn fitting_one_model_repeatedly_holds_no_more() {
    assert_flat(&check_scenario(
        "fit_repeatedly",
        &["rounds=6", "samples=640"],
        "kept.push",
    ));
}

#[test]
fn a_long_fit_holds_the_same_at_every_epoch() {
    let outcome = check_scenario(
        "lstm_many_epochs",
        &["epochs=4", "samples=100"],
        "kept.push",
    );
    assert!(outcome.stdout.contains("bytes after the first epoch"));
}

#[test]
fn a_large_model_can_be_rebuilt_under_a_limit_that_two_would_break() {
    let arguments = ["--memory-limit", "517MB", "rounds=4"];
    assert_flat(&check_scenario(
        "recompile_on_small_device",
        &arguments,
        "Sequential([",
    ));
}

#[test]
fn throwaway_layers_are_freed_and_plotted() {
    let folder = Folder::new();
    let plot = format!("plot={}", folder.path("memory.svg").display());
    assert_flat(&check_scenario(
        "throwaway_layers",
        &["rounds=20", &plot],
        "layer.apply",
    ));
    let svg = fs::read_to_string(folder.path("memory.svg")).unwrap();
    assert!(
        svg.starts_with("<svg") && svg.matches("<polyline").count() == 3,
        "{svg}"
    );
}
