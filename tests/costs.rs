//! Cost grows no faster than the work. These tests count the bytes that are allocated; what only
//! time shows is in `bench/growth.rhai`.

use nnscript::rhai::{INT, Map};
use nnscript::{Files, Host, Runner};
use nnscript_core::Engine;

use crate::embedding::{ALLOCATED, HELD};
use crate::harness::{Folder, root};

const LONG_TABLE: &str = "let words = []; for i in 0..n { words.push(`w${i}`); }
    let t = Table(#{ word: words, number: arange(n) });";
const WIDE_TABLE: &str = "let columns = #{}; for i in 0..n { columns[`c${i}`] = [1]; }
    let t = Table(columns); let names = t.columns; let upper = names.map(|name| name.to_upper());";

struct Quiet;

impl Host for Quiet {
    fn print(&self, _: &str) {}
}

fn runner(folder: &Folder) -> Runner {
    Runner::new(&Engine::cpu(), Quiet)
        .files(Files::Within(folder.path("")))
        .extend(|rhai| {
            rhai.register_fn("allocated", || ALLOCATED.get() as INT);
        })
}

/// The bytes that each job allocates, after a `setup` that is given the size `n`.
fn costs(folder: &Folder, setup: &str, jobs: &[&str], n: INT) -> Vec<INT> {
    let measure =
        |job| format!("{{ let start = allocated(); {job}; costs.push(allocated() - start); }}\n");
    let script = format!(
        "{setup}\nlet costs = [];\n{}costs",
        jobs.iter().map(measure).collect::<String>()
    );
    let costs = runner(folder)
        .eval("costs", &script, Map::from([("n".into(), n.into())]))
        .unwrap();
    costs.into_typed_array().unwrap()
}

#[track_caller]
fn assert_grows_at_most(factor: INT, jobs: &[&str], small: &[INT], large: &[INT]) {
    for ((job, small), large) in jobs.iter().zip(small).zip(large) {
        assert!(
            *large <= factor * small,
            "{job} took {small} bytes, and then {large}"
        );
    }
}

#[track_caller]
fn assert_constant(setup: &str, jobs: &[&str]) {
    let [small, large] = [100, 5000].map(|n| costs(&Folder::new(), setup, jobs, n));
    assert_grows_at_most(2, jobs, &small, &large);
}

/// Eight times the size may cost a little more than eight times as much, for the depth of a tree.
#[track_caller]
fn assert_linear(setup: &str, jobs: &[&str]) {
    let [small, large] = [100, 800].map(|n| costs(&Folder::new(), setup, jobs, n));
    assert_grows_at_most(13, jobs, &small, &large);
}

#[test]
fn reading_a_cell_costs_the_same_in_any_number_of_rows() {
    let setup = format!(
        "{LONG_TABLE}
        let name = \"word\";
        let held = #{{ t: t }};
        let tables = [t];
        let counts = #{{ w7: 0 }};
        fn cell(t, i) {{ t.word[i] }}"
    );
    assert_constant(
        &setup,
        &[
            "t[\"word\"][7]",
            "t[name][-1].len()",
            "t.word[7]",
            "t?.WORD?[7]",
            "t.word.get(7)",
            "t.word.len()",
            "t[name].len",
            "held.t.word[7]",
            "tables[0][name][7]",
            "cell(t, 7)",
            "[7].map(|i| t.word[i])",
            "`${t.word[7]}`",
            "counts[t.word[7]] += 1",
            "t[\"number\"][7].item()",
            "t.number[7..9]",
            "t.number[tensor([7, -1])]",
            "t.number.len()",
            "t.number.shape[0]",
            "t[7].word[0]",
            "t[7][\"number\"].item()",
            "t[-3..].encode(\"word\")",
            "t[tensor([7, 8])]",
            "t.select(name)[7]",
            "words != []",
        ],
    );
}

#[test]
fn using_one_column_costs_about_the_same_among_any_number() {
    // The first lookup indexes the names.
    assert_constant(
        &format!("{WIDE_TABLE} t.c0;"),
        &[
            "t.c7[0]",
            "t[\"C7\"]",
            "t.len()",
            "t.columns[7]",
            "t.columns.len()",
            "t.select(\"C7\")",
            "t.drop(\"c7\")",
            "t.with_column(\"c7\", [2])",
            "t.with_column(\"another\", [2])",
            "t.fill_missing(\"c7\", 0)",
        ],
    );
}

#[test]
fn naming_every_column_is_linear() {
    let setup = format!("{WIDE_TABLE} write_csv(\"t.csv\", t);");
    assert_linear(
        &setup,
        &[
            "t.select(upper)",
            "t.drop(upper)",
            "t.drop_missing(upper)",
            "read_csv(\"t.csv\", #{ text: upper })",
        ],
    );
}

#[test]
fn reading_about_one_image_costs_the_same_among_any_number() {
    let image = std::fs::read(root().join("tests/fixtures/shapes/disc/0.png")).unwrap();
    let setup = "let data = image_dataset_from_directory(\".\");";
    let jobs = [
        "data.file_paths[7]",
        "data.class_names[7]",
        "data.labels[7]",
        "data.file_paths.len()",
    ];
    let [small, large] = [10, 1000].map(|n| {
        let folder = (0..n).fold(Folder::new(), |folder, class| {
            folder.with(&format!("{class}/a.png"), &image)
        });
        costs(&folder, setup, &jobs, n)
    });
    assert_grows_at_most(2, &jobs, &small, &large);
}

#[test]
fn a_search_is_linear_in_its_trials() {
    assert_linear(
        "let values = []; for i in 0..n { values.push(`v${i}`); }",
        &[
            "search(#{ a: uniform(0, 1) }, |hp| hp.a, #{ trials: n, sampler: \"random\" })",
            "search(#{ a: int_range(1, n) }, |hp| hp.a, #{ sampler: \"grid\" })",
            "search(#{ a: int_range(1, n) }, |hp| nan, #{ sampler: \"grid\", \
             give_up_after: n + 1 })",
            "search(#{ a: choice(values) }, |hp| 1, #{ sampler: \"grid\", journal: \"j\", \
             seed: 0 })",
            "search(#{ a: choice(values) }, |hp| 1, #{ sampler: \"grid\", journal: \"j\", \
             seed: 0 })",
            "read_journal(\"j\"); plot_journal(\"j\", \"j.svg\")",
        ],
    );
}

#[test]
fn one_more_trial_costs_the_same_after_any_number_that_were_watched() {
    // From one call of the closure to the next, a trial is recorded and another is proposed.
    let script = r#"let marks = [];
        search(#{ a: uniform(0, 1) }, |hp| { marks.push(allocated()); hp.a }, #{
            trials: n + 2, journal: "j", seed: 0
        });
        marks[1] - marks[0]"#;
    let [small, large] = [800, 8000].map(|n: INT| {
        let mut journal = String::from(
            "{\"format\":\"nnscript search\",\"version\":1,\"sampler\":\"tpe\",\"seed\":0,\
             \"space\":{\"a\":{\"uniform\":[0.0,1.0]}}}",
        );
        for trial in 0..n {
            let a = trial as f64 / n as f64;
            journal += &format!(
                "\n{{\"trial\":{trial},\"seed\":0,\"params\":{{\"a\":{a:?}}},\"score\":{a:?},\
                 \"error\":null,\"pruned\":false,\"curves\":[[1.0,{a:?}]],\"seconds\":0.0}}"
            );
        }
        let folder = Folder::new().with("j", journal);
        runner(&folder)
            .eval("search", script, Map::from([("n".into(), n.into())]))
            .unwrap()
            .as_int()
            .unwrap()
    });
    assert!(large < 2 * small, "{small} bytes, and then {large}");
}

#[test]
fn a_session_keeps_nothing_of_the_inputs_that_are_over() {
    let folder = Folder::new();
    let mut session = runner(&folder).session();
    let inputs = [
        "let x = ones([2]) + 1;",
        "[1, 2].map(|a| [a].map(|b| a + b))",
        "fn twice(n) { n * 2 }",
        "let f = |n| twice(n);",
        "nothing()",
        "let (",
    ];
    let mut held_after = |rounds| {
        for input in inputs.iter().cycle().take(rounds * inputs.len()) {
            drop(session.eval("input", input));
        }
        HELD.get()
    };
    assert_eq!(held_after(4), held_after(12));
}

#[test]
fn a_session_outlasts_the_limit_on_lines_and_still_knows_where_its_functions_are() {
    let folder = Folder::new();
    let mut session = runner(&folder).session();
    for input in [
        "let same = [|| 1, || 1];",
        "let other = || 1;",
        "let nested = || || 2;",
    ] {
        assert!(session.eval("early", input).unwrap().is_unit());
    }
    assert!(
        session
            .eval("early", "let fail = [||\nnothing()];")
            .unwrap()
            .is_unit()
    );
    for _ in 0..4 {
        assert_eq!(
            session
                .eval("long", &("\n".repeat(20_000) + "(|| 1).call()"))
                .unwrap()
                .as_int(),
            Ok(1)
        );
    }
    let sum = "same[0].call() + same[1].call() + other.call() + nested.call().call()";
    assert_eq!(session.eval("late", sum).unwrap().as_int(), Ok(5));
    assert_eq!(
        session
            .eval("late", "fail[0].call()")
            .unwrap_err()
            .location(),
        Some(("early", 2))
    );

    assert!(
        session
            .eval("plain", "let layer = Dense(1);")
            .unwrap()
            .is_unit()
    );
    assert!(
        session
            .eval("late", "layer(1)")
            .unwrap_err()
            .message()
            .contains("layer is a variable")
    );
}
