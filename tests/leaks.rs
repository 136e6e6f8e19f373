//! The catalogue of leaks that other frameworks have, and the soak.

use std::fs;

use crate::harness::{Folder, root, run};

#[test]
fn everything_in_the_catalogue_stays_flat_and_leaves_nothing() {
    let entries: Vec<_> = fs::read_dir(root().join("examples/leaks/catalogue"))
        .unwrap()
        .collect();
    assert_eq!(entries.len(), 15);
    for path in entries.into_iter().map(|entry| entry.unwrap().path()) {
        let shorter = path.ends_with("long_chain.rhai").then_some("steps=50000");
        let arguments: Vec<_> = [path.to_str().unwrap()]
            .into_iter()
            .chain(shorter)
            .collect();
        let outcome = Folder::new()
            .run(&arguments)
            .succeeds()
            .says(&["left alive: 0 tensors"]);
        assert!(
            outcome.stdout.contains("  tensors ▁"),
            "{path:?} did not check for leaks"
        );
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_short_soak_keeps_the_resident_set_still() {
    let outcome = run(&["examples/leaks/soak.rhai", "models=435", "rounds=5"]).succeeds();
    assert!(
        outcome
            .stdout
            .contains("435 models: the resident set stayed within"),
        "{}",
        outcome.stdout
    );
}

#[test]
fn the_terminal_chart_climbs_with_a_leak_and_lies_flat_without() {
    let script = "let kept = []; assert_no_leak(8, |round| kept.push(ones([250])));";
    let climbing = run(&["-e", script]).exits(1).stdout;
    let stairs: String = "▁▂▃▄▅▆▇█".chars().flat_map(|block| [block; 6]).collect();
    assert!(
        climbing.contains(&format!("tensors {stairs} 1.0 kB + 7.0 kB")),
        "{climbing}"
    );
    let flat = run(&["-e", "assert_no_leak(8, |round| ones([250]));"])
        .succeeds()
        .stdout;
    assert!(
        flat.contains(&format!("tensors {} 0 B\n", "▁".repeat(48))),
        "{flat}"
    );
}
