//! Real jobs under Open MPI's `mpirun`, all on this machine.

use std::fs;
use std::process::Command;

use super::{FITS, assert_agree};
use crate::harness::{Folder, Outcome, SMALL_MODEL};

/// Runs the folder's `job.rhai` on a rank for each of `arguments`.
fn mpirun(folder: &Folder, arguments: &[&str]) -> Outcome {
    let mut command = Command::new("mpirun");
    command.current_dir(folder.path("")).args([
        "--oversubscribe",
        "--bind-to",
        "none",
        "--timeout",
        "120",
    ]);
    command.envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ]);
    // Shared memory only, without the system call that containers forbid, and without spinning.
    for (name, value) in [
        ("pml", "ob1"),
        ("btl", "self,vader"),
        ("btl_vader_single_copy_mechanism", "none"),
        ("oob_tcp_if_include", "lo"),
        ("mpi_yield_when_idle", "1"),
    ] {
        command.args(["--mca", name, value]);
    }
    for (rank, arguments) in arguments.iter().enumerate() {
        command.args((rank > 0).then_some(":")).args([
            "-n",
            "1",
            env!("CARGO_BIN_EXE_nnscript"),
            "job.rhai",
        ]);
        command.args(arguments.split_whitespace());
    }
    Outcome::of(&mut command)
}

fn job(script: &str) -> Folder {
    Folder::new().with("job.rhai", script)
}

#[test]
fn two_and_three_ranks_train_as_one_process_does() {
    let folder = job(FITS);
    let alone = folder.run(&["job.rhai"]).succeeds().stdout;
    for count in [2, 3] {
        assert_agree(
            &mpirun(&folder, &vec![""; count]).succeeds().stdout,
            &alone,
            9,
        );
    }
}

#[test]
fn three_ranks_take_a_users_step_as_one_process_does() {
    let folder = job(&format!("let callbacks = []; {}", crate::own_code::GAN));
    let alone = folder.run(&["job.rhai"]).succeeds().stdout;
    assert_agree(&mpirun(&folder, &[""; 3]).succeeds().stdout, &alone, 1);
}

#[test]
fn only_rank_0_prints_and_writes_and_every_rank_reads_what_it_wrote() {
    let folder = job(&format!(
        r#"let name = args(#{{ name: "" }}).name;
        {SMALL_MODEL}
        let callbacks = [
            CSVLogger(`${{name}}.csv`),
            ModelCheckpoint(`${{name}}.safetensors`),
            TensorBoard(`${{name}}-board`)
        ];
        plot(model.fit(x, y, #{{ epochs: 2, callbacks: callbacks }}), `${{name}}.svg`);
        assert_close(load_model("a.safetensors").predict(x), model.predict(x));
        for round in 0..20 {{
            save(`${{name}}.json`, [round]);
            assert(load("a.json") == [round], "a stale file");
        }}
        try {{
            model.save("nowhere/m.safetensors");
            throw "it was saved";
        }} catch (error) {{ print(error.kind); }}
        model.fit(x, y, #{{ verbose: 0 }});"#
    ));
    let outcome = mpirun(&folder, &["name=a", "name=b", "name=c"]).prints("file");
    assert_eq!(
        ["Epoch 2/2", "peak memory"].map(|line| outcome.stderr.matches(line).count()),
        [1, 1]
    );
    let mut files: Vec<_> = fs::read_dir(folder.path(""))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    files.sort();
    assert_eq!(
        files,
        [
            "a-board",
            "a.csv",
            "a.json",
            "a.safetensors",
            "a.svg",
            "job.rhai"
        ]
    );
}

#[test]
fn an_error_on_one_rank_ends_the_job_and_the_backup_resumes_it() {
    let folder = job(
        "let fails = args(#{ fails: false }).fails; let x = random_normal([25, 4]);
        let model = Sequential([Input([4]), Dense(8, #{ use_bias: false }), BatchNormalization(), \
            Dropout(0.2), Dense(4)]);
        model.compile(\"adam\", \"mse\"); let steps = 0;
        let fail = LambdaCallback(#{ on_batch_end: |batch, logs| { steps += 1; \
            if fails && steps == 11 { throw \"a bad node\"; } } });
        let history = model.fit(x, x, #{ epochs: 5, batch_size: 8, callbacks: [fail, \
            BackupAndRestore(\"backup\", 3)] });
        print(history.loss); print(model.get_weights().map(|weight| weight.to_array()));",
    );
    let whole = mpirun(&folder, &[""; 3]).succeeds().stdout;
    mpirun(&folder, &["", "", "fails=true"]).fails(&["on rank 2, error: a bad node", "job.rhai:4"]);
    mpirun(&folder, &[""; 3])
        .prints(whole.trim_end())
        .says(&["after 2 epoch(s) and 1 step(s)"]);
    assert!(!folder.path("backup").exists());
}

#[test]
fn a_rank_that_leaves_early_ends_the_job() {
    let folder = job(&format!(
        "{SMALL_MODEL} if args(#{{ trains: true }}).trains {{ model.fit(x, y); }}"
    ));
    mpirun(&folder, &["", "trains=false"]).fails(&["the ranks have parted ways"]);
}

#[cfg(not(feature = "cuda"))]
#[test]
fn ranks_on_one_host_ask_for_different_gpus() {
    mpirun(&job(""), &["", "", "--device cuda"]).fails(&["on rank 2, error: cannot use cuda:2"]);
}

/// A trial's score says which rank ran it. `dies_at` makes a rank overflow its stack, which ends
/// the job.
const SEARCH: &str = r#"
    let options = args(#{ rank: 0, pause: 0.05, dies_at: -1, journal: "journal" });
    let own = 0;
    fn endless() { endless() }
    let x = random_normal([16, 3]);
    let trials = search(#{ rate: log_uniform(0.001, 0.1) }, |hp| {
        own += 1;
        if own == options.dies_at { endless(); }
        let model = Sequential([Input([3]), Dense(3)]);
        model.compile(SGD(hp.rate), "mse");
        model.fit(x, x, #{ epochs: 1 + trial_number() % 3, callbacks: MedianStopping("loss") });
        sleep(options.pause);
        if trial_number() == 7 { throw "unlucky"; }
        options.rank
    }, #{ trials: 24, journal: options.journal });
    let model = Sequential([Input([3]), Dense(3)]);
    model.compile(SGD(trials[0].params.rate), "mse");
    model.fit(x, x, #{ epochs: trials.len(), verbose: 0 });
    assert(trials[-1].error.message == "unlucky", "the failure is not last");
    for rank in 0..3 { print(trials.filter(|trial| trial.score == rank).len()); }"#;

fn journal(folder: &Folder) -> String {
    fs::read_to_string(folder.path("journal")).unwrap()
}

#[test]
fn every_rank_runs_trials_and_a_slow_one_runs_fewer() {
    let folder = job(SEARCH);
    let outcome = mpirun(&folder, &["rank=0 pause=3.0", "rank=1", "rank=2"]).succeeds();
    let counts: Vec<usize> = outcome
        .stdout
        .lines()
        .map(|count| count.parse().unwrap())
        .collect();
    assert!(
        counts[0] > 0 && counts[0] < counts[1].min(counts[2]),
        "{counts:?}"
    );
    assert_eq!(
        (counts.iter().sum(), journal(&folder).lines().count()),
        (23, 25)
    );
    assert_eq!(outcome.stderr.matches("Trial 24/24").count(), 1);
}

#[test]
fn the_journal_resumes_a_search_that_lost_a_rank_on_another_number_of_ranks() {
    let folder = job(SEARCH);
    mpirun(&folder, &["rank=0", "rank=1 dies_at=3", "rank=2"])
        .fails(&["on rank 1, error: calls are nested"]);
    let before = journal(&folder);
    assert!((3..25).contains(&before.lines().count()));
    mpirun(&folder, &["rank=0", "rank=1"]).succeeds();
    assert!(journal(&folder).starts_with(&before) && journal(&folder).lines().count() == 25);
}

#[test]
fn a_search_that_is_given_up_fails_on_every_rank() {
    let folder = job(&format!(
        r#"{SMALL_MODEL}
        try {{
            search(#{{ a: uniform(0, 1) }}, |hp| hp.b);
        }} catch (error) {{ print(error.message); }}
        model.fit(x, y);"#
    ));
    assert!(
        mpirun(&folder, &[""; 3])
            .succeeds()
            .stdout
            .contains("the first 5 trials all failed the same way")
    );
}
