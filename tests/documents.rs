//! The manual: its scripts run, and its reference says what the library registers.

use std::fs;

use crate::harness::{Folder, Outcome, nnscript, root};
use crate::pretrained::stand_in_cache;

const REFERENCE_MARK: &str =
    "<!-- What follows is generated: UPDATE_DOCS=1 cargo test reference -->\n";

fn tutorial_folder() -> Folder {
    ["examples/data/penguins.csv", "examples/penguins/new.csv"]
        .into_iter()
        .fold(Folder::new(), |folder, name| {
            folder.with(name, fs::read(root().join(name)).unwrap())
        })
}

#[test]
fn every_script_in_the_manual_runs() {
    let docs = fs::read_dir(root().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let pages = docs.chain([root().join("README.md")]);
    let mut count = 0;
    let cache = stand_in_cache();
    for page in
        pages.filter(|page| page.is_file() && page.extension().is_some_and(|end| end == "md"))
    {
        let text = fs::read_to_string(&page).unwrap().replace("\r\n", "\n");
        // A reader of the tutorial runs its scripts in one folder, one after another.
        let shared = page.ends_with("tutorial.md").then(tutorial_folder);
        for block in text.split("```rhai\n").skip(1) {
            let script = block.split("```").next().unwrap();
            // Only a script that reads the repository's files runs there, so that none is written
            // there.
            let reads_ours = script.contains("examples/") || script.contains("tests/");
            let folder = Folder::new();
            let mut command = nnscript();
            if let Some(shared) = &shared {
                command.current_dir(shared.path(""));
            } else if !reads_ours {
                command.current_dir(folder.path(""));
            }
            let outcome = Outcome::of(
                command
                    .env("HF_HUB_CACHE", cache.path(""))
                    .args(["-e", script]),
            );
            assert_eq!(
                outcome.code,
                Some(0),
                "in {}:\n{script}\n{}",
                page.display(),
                outcome.stderr
            );
            count += 1;
        }
    }
    assert!(count > 0);
}

#[test]
fn the_reference_page_is_up_to_date() {
    let path = root().join("docs/script-reference.md");
    let page = fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    let (manual, _) = page.split_once(REFERENCE_MARK).unwrap();
    let current = format!(
        "{manual}{REFERENCE_MARK}{}",
        nnscript::command::manual::reference()
    );
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, current).unwrap();
    } else {
        assert!(
            page == current,
            "the page is stale: run UPDATE_DOCS=1 cargo test reference"
        );
    }
}
