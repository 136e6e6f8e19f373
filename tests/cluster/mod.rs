//! Fits on several ranks. Here the ranks are threads, so these run everywhere; `mpi` has real jobs.

#[cfg(feature = "mpi")]
mod mpi;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::mpsc::{Receiver, Sender, channel};

use nnscript::{Files, Host, Runner};
use nnscript_core::{Engine, Error, ErrorKind, Ranks};

use crate::harness::{Folder, Outcome, SMALL_MODEL, nnscript};

const FITS: &str = include_str!("fits.rhai");

/// Has a channel to and from every rank.
struct Thread {
    rank: usize,
    to: Vec<Sender<Vec<f32>>>,
    from: Vec<Receiver<Vec<f32>>>,
}

impl Ranks for Thread {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.to.len()
    }

    fn sum(&self, values: &mut [f32]) -> Result<(), Error> {
        for rank in self.to.iter() {
            drop(rank.send(values.to_vec()));
        }
        values.fill(0.0);
        for rank in &self.from {
            let terms = rank
                .recv()
                .map_err(|_| Error::new(ErrorKind::Device, "a rank has gone"))?;
            assert_eq!(terms.len(), values.len(), "the ranks are out of step");
            for (sum, term) in values.iter_mut().zip(terms) {
                *sum += term;
            }
        }
        Ok(())
    }
}

#[derive(Clone, Default)]
struct Transcript(Rc<RefCell<String>>);

impl Host for Transcript {
    fn print(&self, text: &str) {
        *self.0.borrow_mut() += &format!("{text}\n");
    }

    fn warn(&self, text: &str) {
        self.0
            .borrow_mut()
            .push_str(if text.contains("recomputes") {
                "recomputes\n"
            } else {
                ""
            });
    }
}

/// What each rank printed, and then its error if it had one. The script can use `rank` and
/// `limit(bytes)`.
fn on_ranks(count: usize, script: &str) -> Vec<String> {
    on_ranks_with_files(count, script, &Files::Refused)
}

fn on_ranks_with_files(count: usize, script: &str, files: &Files) -> Vec<String> {
    let mut ranks: Vec<_> = (0..count)
        .map(|rank| Thread {
            rank,
            to: vec![],
            from: vec![],
        })
        .collect();
    for (sender, receiver) in
        (0..count).flat_map(|sender| (0..count).map(move |receiver| (sender, receiver)))
    {
        let (to, from) = channel();
        ranks[sender].to.push(to);
        ranks[receiver].from.push(from);
    }
    let run = |ranks: Thread| {
        let engine = Engine::cpu();
        let transcript = Transcript::default();
        let script = format!("let rank = {}; {script}", ranks.rank);
        engine.set_ranks(Some(Rc::new(ranks)));
        let limited = engine.clone();
        let runner = Runner::new(&engine, transcript.clone())
            .files(files.clone())
            .extend(move |rhai| {
                let engine = limited.clone();
                rhai.register_fn("limit", move |bytes: i64| {
                    engine.set_memory_limit(Some(bytes as usize))
                });
            });
        let error = runner.run("test", &script).err();
        assert_eq!(engine.memory().bytes, 0);
        transcript.0.take()
            + error
                .map(|error| error.to_string())
                .unwrap_or_default()
                .as_str()
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks
            .into_iter()
            .map(|ranks| scope.spawn(|| run(ranks)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[test]
fn pipelines_text_and_losses_over_the_batch_agree_with_one_rank() {
    let script = r#"
        fn report(name, model) {
            let line = name;
            for value in model.get_weights()[-2].flatten().to_array() { line += ` ${value}`; }
            print(line);
        }
        let x = random_normal([23, 3]);
        let y = (x > 0).astype("float32");
        let mixed = dataset(x, y, #{ batch_size: 8, shuffle: true })
            .map(|x, y| [x + x.roll(1, 0) * random_normal(x.shape), y]);
        for loss in [Dice(), Hinge()] {
            let model = Sequential([Input([3]), Dense(3, "sigmoid", #{ activity_regularizer: L2(0.1) })]);
            model.compile(Lamb(0.1), loss, #{ metrics: [BinaryIoU(), F1Score("macro")] });
            model.fit(mixed, #{ epochs: 2, verbose: 0 });
            report("mapped", model);
        }
        let texts = arange(23).to_array().map(|i| `w${i % 3} w${i % 5}`);
        let words = TextVectorization();
        words.adapt(texts);
        let model = Sequential([words, Embedding(9, 2), GlobalMaxPooling1D(), Dense(3)]);
        model.compile(SGD(0.1), SparseCategoricalCrossentropy(true, 0));
        model.fit(texts, arange(23) % 3, #{ epochs: 2, batch_size: 8, verbose: 0 });
        report("text", model);"#;
    let alone = on_ranks(1, script).remove(0);
    for printed in on_ranks(3, script) {
        assert_agree(&printed, &alone, 3);
    }
}

/// Checks that both have the same `lines` of a name and numbers, to rounding.
#[track_caller]
fn assert_agree(actual: &str, expected: &str, lines: usize) {
    assert!(
        !expected.contains("error") && !actual.contains("error"),
        "{expected}\n{actual}"
    );
    assert_eq!(
        [actual, expected].map(|text| text.lines().count()),
        [lines; 2]
    );
    for (actual, expected) in actual.lines().zip(expected.lines()) {
        let numbers = |line: &str| {
            line.split(' ')
                .skip(1)
                .map(|it| it.parse().unwrap())
                .collect::<Vec<f64>>()
        };
        let name = expected.split(' ').next().unwrap();
        let actual = numbers(actual);
        let expected = numbers(expected);
        assert_eq!(actual.len(), expected.len(), "in {name}");
        for (a, e) in actual.into_iter().zip(expected) {
            assert!(
                (a - e).abs() <= 2e-5 * e.abs().max(1.0),
                "in {name}, {a} is not {e}"
            );
        }
    }
}

#[test]
fn ranks_end_with_the_same_bits_as_each_other_and_as_one_process_to_rounding() {
    let alone = &on_ranks(1, FITS)[0];
    for count in [2, 3, 8] {
        let ranks = on_ranks(count, FITS);
        assert_agree(&ranks[0], alone, 9);
        assert!(
            ranks.iter().all(|rank| *rank == ranks[0]),
            "with {count} ranks"
        );
    }
}

#[test]
fn a_step_of_the_users_own_is_split_among_ranks_with_the_results_of_one_process() {
    let script = format!("let callbacks = []; {}", crate::own_code::GAN);
    let alone = &on_ranks(1, &script)[0];
    for count in [2, 3, 8] {
        let ranks = on_ranks(count, &script);
        assert_agree(&ranks[0], alone, 1);
        assert!(
            ranks.iter().all(|rank| *rank == ranks[0]),
            "with {count} ranks"
        );
    }
}

#[test]
fn a_rank_of_such_a_step_holds_less_than_the_whole_batch_needs() {
    let script = format!(
        r#"let precision = "float32";
        {DEEP}
        let optimizer = SGD(0.1).build(model.trainable_weights);
        let step = jit(|x, y| {{
            let loss = || (model.apply(x, #{{ training: true }}) - y).square().mean();
            let result = value_and_grad(model.trainable_weights, loss);
            optimizer.apply(result.grads);
            result.value
        }});
        planned = step.plan(x, x, options).total;
        step.fit(x, x, options);
        assert(memory().peak_bytes == data + planned, "the peak");
        print(planned);"#
    );
    assert_each_rank_plans_under_half(4, &script);
}

#[test]
fn ranks_resume_the_second_of_two_fits_even_if_one_of_them_stopped_the_first() {
    let script = |fails: bool| {
        format!(
            r#"{SMALL_MODEL}
            for phase in 0..2 {{
                let steer = |epoch, logs| {{
                    if phase == 0 && epoch == 1 && rank == 1 {{ model.stop_training = true; }}
                    if phase == 1 && epoch == 2 && {fails} {{ throw "a bad node"; }}
                }};
                print(model.fit(x, y, #{{ epochs: 4, batch_size: 8, callbacks: [
                    BackupAndRestore("backup"), CSVLogger("log.csv", #{{ append: true }}),
                    ModelCheckpoint("last"),
                    LambdaCallback(#{{ on_epoch_end: steer }}),
                ] }}).loss);
                print(load_model("last").evaluate(x, y).loss);
            }}"#
        )
    };
    let whole = Folder::new();
    let expected = on_ranks_with_files(2, &script(false), &Files::Within(whole.path("")));
    let cut = Folder::new();
    let files = Files::Within(cut.path(""));
    assert!(
        on_ranks_with_files(2, &script(true), &files)
            .iter()
            .all(|rank| rank.contains("a bad node"))
    );
    assert_eq!(on_ranks_with_files(2, &script(false), &files), expected);
    for name in ["log.csv", "last"] {
        assert!(
            std::fs::read(cut.path(name)).unwrap() == std::fs::read(whole.path(name)).unwrap(),
            "{name}"
        );
    }
    assert!(!cut.path("backup").exists());
}

/// `script` prints the bytes that it planned, which are compared with those of a single process.
fn assert_each_rank_plans_under_half(ranks: usize, script: &str) {
    let planned = |count| {
        on_ranks(count, script)
            .into_iter()
            .map(|text| text.trim().parse::<usize>().expect(&text))
    };
    let alone = planned(1).next().unwrap();
    assert!(planned(ranks).all(|bytes| bytes < alone / 2));
}

const DEEP: &str = r#"let x = random_normal([512, 32]); let model = Sequential([Input([32])]);
    for block in 0..8 { model.add(Dense(32, "tanh")); model.add(BatchNormalization()); }
    model.compile(#{ optimizer: SGD(0.1), loss: "mse", precision: precision });
    let options = #{ batch_size: 512, epochs: 2, verbose: 0 };
    let data = memory().bytes; let planned = model.plan(x, x, options).total;"#;

#[test]
fn a_rank_holds_what_was_planned_which_is_less_than_the_whole_batch_needs() {
    let script = format!(
        r#"let precision = "float32";
        {DEEP}
        model.fit(x, x, options);
        assert(memory().peak_bytes == data + planned, "the peak");
        print(planned);"#
    );
    assert_each_rank_plans_under_half(3, &script);
}

#[test]
fn one_rank_may_recompute_while_the_others_do_not() {
    for precision in ["float32", "mixed_bfloat16"] {
        let script = |limit: &str| {
            format!(
                r#"let precision = "{precision}"; {DEEP} {limit}
                print(model.fit(x, x, options).loss); print(model.get_weights()[0].to_array());"#
            )
        };
        let roomy = on_ranks(2, &script(""));
        let tight = on_ranks(
            2,
            &script("if rank == 1 { limit(data + planned * 8 / 10); }"),
        );
        assert_eq!(
            tight,
            [roomy[0].clone(), format!("recomputes\n{}", roomy[0])]
        );
    }
}

#[test]
fn a_callback_on_one_rank_stops_them_all() {
    let script = format!(
        "{SMALL_MODEL}
        let stop = LambdaCallback(#{{
            on_batch_end: |batch, logs| model.stop_training = rank == 1
        }});
        print(model.fit(x, y, #{{ epochs: 9, batch_size: 4, callbacks: stop }}).loss.len());"
    );
    assert_eq!(on_ranks(2, &script), ["1\n"; 2]);
}

#[test]
fn ranks_that_part_ways_are_told_so() {
    for divergence in [
        "model.fit(x[rank..], y[rank..]);",
        "set_seed(rank); model.fit(x, y);",
        "if rank == 0 { model.evaluate(x, y); } model.fit(x, y);",
    ] {
        let ranks = on_ranks(2, &format!("{SMALL_MODEL} {divergence}"));
        assert!(
            ranks
                .iter()
                .all(|rank| rank.contains("the ranks have parted ways")),
            "{ranks:?}"
        );
    }
}

#[test]
fn a_model_that_mixes_its_samples_is_refused_rather_than_trained_wrongly() {
    for mixing in [
        "x - x.max(0)",
        "x + x.flip(0)",
        "x.cumsum(0)",
        "x - x[0]",
        "x.matmul(x.transpose()).matmul(x)",
        "(x.expand_dims(1) - x).sum(1)",
    ] {
        let script = format!(
            r#"let model = Sequential([Input([2]), Dense(2), Lambda(|x| {mixing})]);
            model.compile("sgd", "mse");
            model.fit(ones([4, 2]), ones([4, 2]));"#
        );
        assert_eq!(on_ranks(1, &script), [""]);
        assert!(
            on_ranks(2, &script)[0].contains("cannot be split among ranks"),
            "for {mixing}"
        );
    }
}

#[test]
fn a_lone_process_of_a_launched_job_refuses_to_train_a_copy() {
    let launched =
        |variable, size| Outcome::of(nnscript().env(variable, size).args(["-e", "print(1)"]));
    #[cfg(not(feature = "mpi"))]
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let outcome = launched(variable, "4").exits(2).says(&[
            "one of 4 processes",
            "--features mpi",
            variable,
        ]);
        assert_eq!(outcome.stdout, "");
    }
    launched("OMPI_COMM_WORLD_SIZE", "1").prints("1");
}
