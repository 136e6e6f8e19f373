//! `search`: its samplers, its failures, and its journal against real kills.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use crate::harness::{Folder, assert_errors, assert_prints, eval, nnscript, root, run};

/// `fit_one` trains a model with dropout on shuffled rows, so its score depends on the seed.
const FIT_ONE: &str = "let x = random_normal([24, 3]); \
    let y = x.matmul(tensor([[1.0], [-2.0], [0.5]]));
    let fit_one = |rate, units, options| {
        let model = Sequential([Input([3]), Dense(units), Dropout(0.1), Dense(1)]); \
            model.compile(SGD(rate), \"mse\");
        model.fit(x, y, #{ epochs: 6, batch_size: 8, validation_split: 0.25 } + options).val_loss
    };";

#[test]
fn a_grid_tries_each_point_once_and_ranks_them() {
    let setup = r#"
        let space = #{ a: choice([2, 0.5, 1]), b: int_range(-1, 0), c: choice(["only"]) };
        let grid = |trials| search(space, |hp| hp.a + hp.b * 10, #{
            sampler: "grid", trials: trials
        });"#;
    assert_prints(
        setup,
        &[
            (
                "grid.call(()).map(|trial| trial.score)",
                "[-9.5, -9.0, -8.0, 0.5, 1.0, 2.0]",
            ),
            (
                "grid.call(99)[1].params",
                r#"#{"a": 1, "b": -1, "c": "only"}"#,
            ),
            ("[grid.call(99).len(), grid.call(4).len()]", "[6, 4]"),
            (
                "[grid.call(1)[0].error, trial_number(), space.b]",
                "[(), (), int_range(-1, 0)]",
            ),
        ],
    );
}

#[test]
fn random_values_fill_their_ranges_evenly() {
    let script = r#"
        let space = #{
            a: uniform(-1, 3),
            b: log_uniform(1e-4, 1),
            c: int_range(1, 4),
            d: choice([[1], [], "x", ()])
        };
        let all = search(space, |hp| tensor([hp.a]), #{
            sampler: "random", trials: 400
        }).map(|trial| trial.params);
        for is_in_a_quarter in [
            |hp| hp.a < 0,
            |hp| hp.a > 2,
            |hp| hp.b < 1e-3,
            |hp| hp.b > 0.1,
            |hp| hp.c == 1,
            |hp| hp.c == 4,
            |hp| hp.d == ()
        ] {
            assert(all.filter(is_in_a_quarter).len() in 70..130, "uneven");
        }
        assert(
            all[0].a >= -1 && all[-1].a <= 3
                && all.all(|hp| hp.b >= 1e-4 && hp.b <= 1 && hp.c in 1..=4),
            "outside"
        );"#;
    eval(script).succeeds();
}

#[test]
fn tpe_beats_random_search_on_numbers_and_on_choices() {
    let median = |sampler| {
        let printed = run(&[
            "-q",
            "bench/search.rhai",
            "function=branin",
            "seeds=5",
            "trials=60",
            sampler,
        ])
        .succeeds();
        let mut scores: Vec<f64> = printed
            .stdout
            .lines()
            .map(|score| score.parse().unwrap())
            .collect();
        scores.sort_by(f64::total_cmp);
        scores[2]
    };
    assert!(median("sampler=tpe") < median("sampler=random") / 5.0);

    let script = r#"
        let space = #{
            kind: choice(["a", "b", "c", "d", "e", "f"]),
            depth: int_range(1, 20),
            rate: log_uniform(1e-5, 1)
        };
        let score = |hp| {
            if hp.rate > 0.1 { throw "diverged"; }
            (if hp.kind == "e" { 0 } else { 2 })
                + abs(hp.depth - 13) * 0.3
                + abs(log(hp.rate / 1e-3))
        };
        let total = |sampler| [0, 1, 2, 3, 4].reduce(
            |sum, seed| sum + search(space, score, #{
                sampler: sampler, trials: 60, seed: seed
            })[0].score,
            0.0
        );
        assert(total.call("tpe") < total.call("random") / 2.0, "no better");"#;
    run(&["-q", "-e", script]).succeeds();
}

#[test]
fn failed_trials_are_ranked_last_with_their_reasons_and_leave_nothing_behind() {
    let script = format!(
        "{FIT_ONE}
        let before = memory();
        let trials = search(#{{ way: int_range(0, 6) }}, |hp| {{ let held = ones([100]); \
            switch hp.way {{
            0 => fit_one.call(0.01, 10000000, #{{}}),
            1 => fit_one.call(1e20, 4, #{{}}),
            2 => throw \"on\\x1bpurpose\",
            3 => nan,
            4 => hp.absent,
            5 => \"no number\",
            _ => fit_one.call(0.01, 4, #{{}})[-1],
        }} }}, #{{ sampler: \"grid\" }});
        assert(memory().tensors == before.tensors && memory().bytes == before.bytes, \
            \"something was kept\");
        assert(trials[0].params.way == 6 && trials.extract(1).all(|trial| trial.score == ()), \
            \"the order\");
        for way in 0..6 {{ let error = trials.find(|trial| trial.params.way == way).error; \
            print(`${{error.kind}} ${{error.line}}`); }}"
    );
    let outcome = run(&["--memory-limit", "10MB", "-e", &script])
        .prints("out_of_memory 4\ndiverged 4\nscript 10\ndiverged \nscript 12\nargument")
        .says(&[
            "Trial 7/7",
            "6 failed",
            "rank  trial",
            "1 failed at -e:10",
            "purpose",
            "the score is NaN",
        ]);
    assert!(
        !outcome.stderr.contains("Epoch") && !outcome.stderr.contains('\x1b'),
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_search_whose_first_trials_fail_alike_stops_and_starts_afresh_once_it_is_put_right() {
    let script = |space, score, more| {
        format!(
            "search(#{{ a: {space} }}, |hp| {{ print(1);\n\
             {score} }}, #{{ trials: 8, journal: \"j\", {more} }});"
        )
    };
    let folder = Folder::new();
    let broken = "ones([2]).matmul(ones([3, 1]))";
    let outcome = folder.eval(&script("uniform(0, 1)", broken, ""));
    assert_eq!(
        outcome
            .fails(&["first 5 trials all failed the same way, at -e:2", "[3, 1]"])
            .stdout
            .lines()
            .count(),
        5
    );
    folder
        .eval(&script("uniform(0, 2)", "hp.a", ""))
        .prints("1\n".repeat(8).trim_end());
    // A short try-out of the script leaves no failures in the journal either.
    let short = |score| script("uniform(0, 1)", score, "").replace("trials: 8", "trials: 2");
    let folder = Folder::new();
    folder
        .eval(&short(broken))
        .fails(&["first 2 trials all failed the same way"]);
    folder.eval(&short("hp.a")).prints("1\n1");
    Folder::new()
        .eval(&script("uniform(0, 1)", broken, "give_up_after: 9"))
        .succeeds()
        .says(&["no trial has a score"]);
}

#[test]
fn what_ends_a_script_is_not_taken_for_a_failed_trial() {
    eval("search(#{ a: uniform(0, 1) }, |hp| { print(1); exit() }); print(2);").prints("1");
    let outcome =
        eval("fn deep() { deep() } search(#{ a: uniform(0, 1) }, |hp| { print(1); deep() });");
    assert_eq!(outcome.fails(&["nested"]).stdout, "1\n");
}

#[test]
fn poor_trials_are_stopped_early_and_any_trial_reruns_alone_to_the_same_bits() {
    let script = format!(
        r#"{FIT_ONE}
        let objective = |hp, epochs| fit_one.call(hp.rate, 4, #{{
            epochs: epochs, verbose: 0, callbacks: MedianStopping(#{{ start_from_epoch: 1 }})
        }})[-1];
        let trials = search(#{{ rate: log_uniform(1e-4, 0.1) }}, |hp| objective.call(hp, 6), #{{
            trials: 20, sampler: "random"
        }});
        assert(
            trials.filter(|trial| trial.pruned).len() >= 5 && !trials[0].pruned,
            "too few were stopped, or the best"
        );
        for trial in trials {{
            assert(
                if trial.pruned {{
                    trial.number >= 5 && trial.epochs in 2..6
                }} else {{ trial.epochs == 6 }},
                `${{trial}}`
            );
            set_seed(trial.seed);
            assert(objective.call(trial.params, trial.epochs) == trial.score, "other bits");
        }}"#
    );
    eval(&script).succeeds();
}

#[test]
fn a_metric_that_should_rise_stops_the_trials_where_it_is_low() {
    let script = r#"let trials = search(#{ unused: uniform(0, 1) }, |hp| {
            let model = Sequential([
                Input([1]), Dense(1, #{ activation: "sigmoid", kernel_initializer: "ones" })
            ]);
            model.compile(#{ optimizer: SGD(0), loss: "mse", metrics: ["accuracy"] });
            let right = [2, 2, 2, 2, 2, 1, 3][trial_number()];
            model.fit(ones([4, 1]), arange(4) < right, #{
                epochs: 3, callbacks: MedianStopping("accuracy")
            });
            trial_number()
        }, #{ trials: 7 });
        print(trials.map(|trial| trial.epochs));"#;
    eval(script).prints("[3, 3, 3, 3, 3, 1, 3]");
}

/// Each trial prints more than a pipe holds, so the search is never far ahead of whoever reads
/// that.
fn searching() -> Folder {
    let script = format!(
        r#"{FIT_ONE}
        let padding = "";
        padding.pad(100000, ' ');
        let trials = search(#{{ rate: log_uniform(1e-4, 3), units: choice([2, 4]) }}, |hp| {{
            print(`${{trial_number()}}${{padding}}`);
            fit_one.call(hp.rate, hp.units, #{{ callbacks: MedianStopping() }})[-1]
        }}, #{{ trials: 30, journal: "journal" }});
        save("result.json", [
            trials.map(|trial| trial + #{{ seconds: 0 }}), random_normal([1]).item()
        ]);"#
    );
    Folder::new().with("search.rhai", script)
}

fn start(folder: &Folder) -> Child {
    let mut command = nnscript();
    command
        .current_dir(folder.path(""))
        .arg("search.rhai")
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    command.spawn().unwrap()
}

#[test]
fn a_search_that_is_killed_again_and_again_ends_as_one_that_was_not() {
    let whole = searching();
    let killed = searching();
    whole.run(&["search.rhai"]).succeeds();
    let mut journal = String::new();
    for trials in [1, 2, 7, 3, 6] {
        let mut child = start(&killed);
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let begun: Vec<usize> = lines
            .by_ref()
            .take(trials)
            .map(|line| line.unwrap().trim().parse().unwrap())
            .collect();
        killed
            .run(&["search.rhai"])
            .fails(&["cannot use the journal"]);
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(
            begun[0],
            journal.matches("}\n").count().saturating_sub(1),
            "a finished trial was repeated"
        );
        let longer = fs::read_to_string(killed.path("journal")).unwrap();
        assert!(
            longer.starts_with(&journal) && longer.lines().count() > begun[trials - 1],
            "a trial was lost"
        );
        journal = longer;
    }
    killed
        .run(&["search.rhai"])
        .succeeds()
        .says(&["Resuming from journal"]);
    let [whole, killed] =
        [whole, killed].map(|folder| fs::read_to_string(folder.path("result.json")).unwrap());
    assert_eq!(killed, whole);
}

#[test]
fn each_trial_has_backups_of_its_own_and_one_that_is_cut_short_goes_on_from_them() {
    let script = format!(
        r#"{FIT_ONE}
        let ends = args(#{{ trial: -1 }});
        let epochs = 0;
        let end = LambdaCallback(#{{ on_epoch_begin: |epoch, logs| {{
            epochs += 1;
            if trial_number() == ends.trial && epoch == 2 {{ exit(); }}
            if trial_number() == 1 && epoch == 3 {{ throw "a bad trial"; }}
        }} }});
        let callbacks = [
            end, MedianStopping(#{{ start_from_epoch: 3 }}), BackupAndRestore("backup")
        ];
        let trials = search(#{{ rate: log_uniform(1e-4, 0.1) }},
        |hp| fit_one.call(hp.rate, 4, #{{ callbacks: callbacks }})[-1],
            #{{ trials: 12, journal: "runs/journal" }});
        assert(
            trials.filter(|trial| trial.error != ()).len() == 1
                && trials.some(|trial| trial.pruned),
            `${{trials}}`
        );
        print(trials.map(|trial| trial + #{{ seconds: 0 }}));
        print(epochs);"#
    );
    let whole = Folder::new();
    let cut = Folder::new();
    let expected = whole.eval(&script).succeeds().stdout;
    for trial in 0..12 {
        cut.run(&["-e", &script, &format!("trial={trial}")])
            .prints("");
        assert_eq!(fs::read_dir(cut.path("backup")).unwrap().count(), 1);
    }
    let resumed = cut.eval(&script).succeeds().stdout;
    assert_eq!(resumed.lines().next(), expected.lines().next());
    assert!(
        resumed.lines().last().unwrap().parse::<u32>().unwrap() <= 4,
        "the last trial began again"
    );
    assert_eq!(fs::read_dir(cut.path("backup")).unwrap().count(), 0);
}

#[test]
fn a_seed_that_is_read_from_the_journals_table_is_exact() {
    let script = r#"
        let trials = search(#{ a: uniform(0, 1) }, |hp| hp.a, #{ trials: 20, journal: "j" });
        assert(
            read_journal("j").seed.map(|seed| parse_int(seed)) == trials.map(|trial| trial.seed)
        );"#;
    Folder::new().eval(script).succeeds();
}

fn fixture(name: &str) -> String {
    fs::read_to_string(root().join("tests/fixtures").join(name))
        .unwrap()
        .replace("\r\n", "\n")
}

fn with_journal(journal: impl AsRef<[u8]>) -> Folder {
    Folder::new()
        .with("search.rhai", fixture("journal_v1.rhai"))
        .with("journal_v1.jsonl", journal)
}

const RANKING: &str = "[7, 5, 4, 0, 1, 6, 3, 2]";

#[test]
fn a_journal_of_version_1_is_read_and_carried_on() {
    let journal = fixture("journal_v1.jsonl");
    with_journal(&journal).run(&["search.rhai"]).prints(RANKING);
    with_journal(format!("\u{feff}{}\r\n", journal.replace('\n', "\r\n")))
        .run(&["search.rhai"])
        .prints(RANKING);
    with_journal("")
        .run(&["search.rhai"])
        .prints(&format!("{}{RANKING}", runs(0..8)));
    assert!(
        with_journal(&journal)
            .run(&["search.rhai", "trials=10"])
            .succeeds()
            .stdout
            .starts_with(&runs(8..10))
    );
}

fn runs(trials: std::ops::Range<usize>) -> String {
    trials.map(|trial| format!("runs {trial}\n")).collect()
}

#[test]
fn a_journal_that_is_torn_anywhere_is_survived() {
    let journal = fixture("journal_v1.jsonl");
    let header = journal.find('\n').unwrap();
    let end = journal.len();
    let cuts = [
        (1, 0),
        (40, 0),
        (header, 0),
        (header + 9, 0),
        (end - 60, 7),
        (end - 2, 7),
        (end - 1, 8),
    ];
    let torn = cuts.map(|(length, whole)| (journal[..length].to_owned(), whole));
    for (text, whole) in torn.into_iter().chain([(format!("{journal}\0\0\0"), 8)]) {
        let folder = with_journal(text);
        folder
            .run(&["search.rhai"])
            .prints(&format!("{}{RANKING}", runs(whole..8)));
        folder.run(&["search.rhai"]).prints(RANKING);
    }
}

#[test]
fn a_journal_of_something_else_is_refused_and_left_as_it_is() {
    let journal = fixture("journal_v1.jsonl");
    let last = journal.lines().last().unwrap();
    for (text, phrase) in [
        (
            journal.replacen("[1,4]", "[1,5]", 1),
            "the space's depth is int_range(1, 5) there, and int_range(1, 4) here",
        ),
        (
            journal.replace("\"x\"", "\"y\""),
            "the space's y is uniform(-1.0, 1.0) there, and absent here",
        ),
        (
            journal.replacen("tpe", "random", 1),
            "the sampler is random there",
        ),
        (
            journal.replacen("\"seed\":1,", "\"seed\":2,", 1),
            "the seed is 2 there, and 1 here",
        ),
        (
            journal.replacen("\"version\":1", "\"version\":2", 1),
            "it has version 2",
        ),
        (
            journal.replacen("{\"curves\"", "{\"cur", 1),
            "line 2 is damaged",
        ),
        (
            journal
                .replacen("\"depth\":", "\"depth\":9", 2)
                .replacen("9{", "{", 1),
            "line 2 has no valid \"params\"",
        ),
        (format!("{journal}{last}\n"), "line 10 repeats trial 7"),
        (
            journal.replace('\n', "\r"),
            "line 1 does not describe a search",
        ),
        (
            journal
                .replace("\n{\"curves\"", "{\"curves\"")
                .replacen("}{", "}\n{", 1)
                .trim_end()
                .into(),
            "line 2 is damaged",
        ),
        ("my notes".into(), "line 1 does not describe a search"),
    ] {
        let folder = with_journal(&text);
        folder.run(&["search.rhai"]).fails(&[phrase]);
        assert_eq!(
            fs::read_to_string(folder.path("journal_v1.jsonl")).unwrap(),
            text
        );
    }
}

#[test]
fn a_journal_becomes_a_csv_file_and_a_plot() {
    let folder = Folder::new();
    let script = r#"let space = #{ name: choice(["=1+1", "<b>"]), seed: int_range(1, 2) };
        search(space, |hp| if hp.seed == 2 { throw "a, b" } else { hp.name.len() }, #{
            sampler: "grid", journal: "j"
        });
        write_csv("j.csv", read_journal("j").drop(["seconds", "seed"]));
        plot_journal("j", "j.svg");"#;
    folder.eval(script).succeeds();
    assert_eq!(
        fs::read_to_string(folder.path("j.csv")).unwrap(),
        "trial,score,name,params.seed,state,epochs,error\n3,3,<b>,1,complete,NA,NA\n\
         0,4,'=1+1,1,complete,NA,NA\n\
         1,NA,<b>,2,failed,NA,\"a, b\"\n2,NA,'=1+1,2,failed,NA,\"a, b\"\n"
    );
    let svg = fs::read_to_string(folder.path("j.svg")).unwrap();
    assert!(
        svg.contains("score by trial, score by name, score by seed") && svg.contains("&lt;b&gt;")
    );
    assert_eq!(
        svg.matches("stroke-width='6'").count(),
        2 * 3,
        "a dot for each score in each chart"
    );
}

#[test]
fn the_example_tunes_a_network_and_leaves_nothing() {
    let folder = Folder::new();
    let script = root().join("examples/search.rhai");
    let outcome = folder
        .run(&[script.to_str().unwrap(), "trials=4"])
        .succeeds()
        .says(&["left alive: 0 tensors"]);
    let loss: f64 = outcome
        .stdout
        .trim()
        .rsplit(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert!(
        loss < 0.5 && folder.path("digits.jsonl.svg").exists(),
        "{loss}"
    );
}

#[test]
fn mistakes_are_explained() {
    assert_errors(
        "let space = #{ a: uniform(0, 1) }; let score = |hp| 1;",
        &[
            ("search(#{}, score)", &["the space is empty"]),
            (
                "search(#{ a: [1, 2] }, score)",
                &["the space's a must be choice([..])"],
            ),
            (
                "search(space, score, #{ sampler: \"grid\" })",
                &["not a grid", "a is uniform(0.0, 1.0)"],
            ),
            (
                "search(space, score, #{ sampler: \"randm\" })",
                &["did you mean random?"],
            ),
            (
                "search(space, score, #{ trials: 0 })",
                &["from 1 to 100000 trials"],
            ),
            (
                "search(#{ a: int_range(0, 999999) }, score, #{ sampler: \"grid\" })",
                &["not 1000000"],
            ),
            (
                "search(space, score, #{ seed: -1 })",
                &["seed must be from 0"],
            ),
            (
                "search(space, score, #{ journal: \"docs\" })",
                &["not a regular file"],
            ),
            (
                "search(space, |a, b| 1)",
                &["wrong number of parameters", "|hp|"],
            ),
            (
                "search(space, |hp| [1])",
                &["a trial's score must be a number"],
            ),
            ("choice([])", &["nothing to choose from"]),
            ("choice([1, 1])", &["1 is listed twice"]),
            ("choice([Adam()])", &["plain data"]),
            ("uniform(1, 0)", &["must be below"]),
            ("uniform(0, inf)", &["finite"]),
            ("log_uniform(0, 1)", &["above 0"]),
            ("int_range(3, 2)", &["is above"]),
            ("read_journal(\"absent\")", &["absent"]),
        ],
    );
}
