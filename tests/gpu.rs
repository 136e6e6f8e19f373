//! Choosing a device, and the command on the stand-in driver. With `NNSCRIPT_TEST_DEVICE=cuda`, the
//! other modules' tests run on CUDA too.

use crate::harness::{Outcome, bare_nnscript};

const SUM: &str = "print(ones([3]).sum().item())";

fn on(device: &str) -> Outcome {
    // A real driver that may see no GPU is as good as none.
    Outcome::of(
        bare_nnscript()
            .env("CUDA_VISIBLE_DEVICES", "")
            .args(["--device", device, "-e", SUM]),
    )
}

#[test]
fn a_device_that_is_not_one_is_a_usage_error() {
    for device in ["gpu", "cuda:", "cuda:-1", "cpu:0"] {
        on(device)
            .exits(2)
            .says(&["write cpu, cuda, auto, or cuda:N"]);
    }
    assert!(!on("cpu").prints("3.0").stderr.contains("device"));
}

#[test]
#[cfg(not(feature = "cuda"))]
fn without_the_feature_cuda_says_how_to_get_it_and_auto_takes_the_cpu() {
    on("cuda:1").fails(&[
        "cannot use cuda:1",
        "built without the cuda feature",
        "--features cuda",
    ]);
    on("auto")
        .prints("3.0")
        .says(&["device: cpu (cannot use cuda:0: this nnscript was built without"]);
}

#[cfg(all(feature = "cuda", target_os = "linux", target_arch = "x86_64"))]
mod stand_in {
    use std::collections::HashMap;
    use std::process::Command;
    use std::sync::Once;

    use super::*;
    use crate::harness::{Folder, root};

    /// What a run did, and the driver's counts at its end. Each of those also has a "most .."
    /// count.
    fn run(settings: &[(&str, &str)], arguments: &[&str]) -> (Outcome, HashMap<String, usize>) {
        static BUILD: Once = Once::new();
        BUILD.call_once(|| {
            _ = Outcome::of(Command::new("make").current_dir(root().join("cuda/tests/stand_in")))
                .succeeds()
        });
        let report = Folder::new().with("counts", "");
        let mut command = bare_nnscript();
        command
            .env("LD_LIBRARY_PATH", root().join("target/stand-in"))
            .env("STAND_IN_REPORT", report.path("counts"));
        let outcome = Outcome::of(command.envs(settings.iter().copied()).args(arguments));
        let counts = std::fs::read_to_string(report.path("counts")).unwrap();
        let counts = counts.lines().filter_map(|line| line.split_once(": "));
        (
            outcome,
            counts
                .map(|(name, count)| (name.into(), count.parse().unwrap()))
                .collect(),
        )
    }

    #[test]
    fn with_no_driver_the_command_starts_and_says_why_not() {
        let without = |device| {
            Outcome::of(
                bare_nnscript()
                    .env_clear()
                    .env("CUDA_VISIBLE_DEVICES", "")
                    .args(["--device", device, "-e", SUM]),
            )
        };
        let has_driver = std::path::Path::new("/proc/driver/nvidia").exists();
        let reason = if has_driver {
            "CUDA error 100"
        } else {
            "there is no NVIDIA driver: libcuda.so.1"
        };
        without("cuda").fails(&["cannot use cuda:0", reason]);
        without("auto")
            .prints("3.0")
            .says(&["device: cpu (cannot use cuda:0", reason]);
    }

    #[test]
    fn auto_takes_a_device_that_works_and_otherwise_says_why_not() {
        let (outcome, counts) = run(&[], &["--device", "auto", "-e", SUM]);
        outcome
            .prints("3.0")
            .says(&["device: cuda:0 (test stand-in, not a GPU"]);
        assert_eq!((counts["kernel reduce_sum"], counts["objects"]), (1, 0));
        assert_eq!(
            run(&[], &["--device", "auto", "--quiet", "-e", SUM])
                .0
                .succeeds()
                .stderr,
            ""
        );
        run(&[], &["--device", "cuda:3", "-e", SUM])
            .0
            .fails(&["cannot use cuda:3: the driver sees 3 GPU(s)"]);

        for (setting, reason) in [
            (
                ("STAND_IN_DEVICES", "0"),
                "no CUDA-capable device is detected (CUDA error 100 from cuInit)",
            ),
            (
                ("STAND_IN_VERSION", "11040"),
                "the driver is for CUDA 11.4, and 12.0 is needed",
            ),
            (
                ("STAND_IN_MEMORY", "8"),
                "out of memory (CUDA error 2 from cuMemAlloc_v2)",
            ),
            // A code that is newer than cust.
            (
                ("STAND_IN_REFUSAL", "225"),
                "(CUDA error 225 from cuModuleLoadDataEx)",
            ),
            (
                ("STAND_IN_REFUSAL", "218"),
                "ptxas fatal: refused on request",
            ),
        ] {
            run(&[setting], &["--device", "cuda", "-e", SUM])
                .0
                .fails(&["cannot use cuda:0", reason]);
            let (outcome, counts) = run(&[setting], &["--device", "auto", "-e", SUM]);
            outcome.prints("3.0").says(&["device: cpu (", reason]);
            assert_eq!(counts.get("objects").unwrap_or(&0), &0);
        }
    }

    #[test]
    fn a_script_catches_a_full_device_and_a_bad_index_and_goes_on() {
        let script = r#"let x = ones([8, 500]);
            for units in [2000, 20] {
                try {
                    let model = Sequential([Input([500]), Dense(units), Dense(500)]);
                    model.compile(#{ optimizer: "adam", loss: "mse" });
                    print(model.fit(x, x, #{ verbose: 0 }).loss.len());
                } catch (error) { print(`${error.kind} ${error.line}`); }
                try { x[tensor([3, 8])]; } catch (error) { print(`${error.message} ${error.line}`); }
            }"#;
        let bad_index = "index 8 is out of range for an axis of size 8 8";
        let (outcome, _) = run(
            &[("STAND_IN_MEMORY", "5000000")],
            &["--device", "cuda", "-e", script],
        );
        outcome.prints(&format!("out_of_memory 6\n{bad_index}\n1\n{bad_index}"));
    }

    #[test]
    fn a_driver_that_would_spill_to_the_host_is_not_asked_to() {
        let script = "let kept = []; for round in 0..20 { kept.push(ones([100000])); }";
        let settings = [("STAND_IN_MEMORY", "5000000"), ("STAND_IN_SPILLS", "1")];
        let (outcome, counts) = run(&settings, &["--device", "cuda", "-e", script]);
        outcome.fails(&["out of memory"]);
        assert!(counts["most bytes"] <= 5_000_000, "{counts:?}");
    }

    #[test]
    fn a_crashed_device_is_reported_with_its_code_and_ends_a_search() {
        let scripts = [
            // The crash comes to light when memory is freed, and the next allocation reports it.
            "for round in 0..100 { ones([3000000]); }",
            "search(#{ size: int_range(1, 1000) }, |trial| { print(1); ones([trial.size]).sum().item() }, \
             #{ trials: 50 });",
        ];
        for script in scripts {
            let settings = [("STAND_IN_MEMORY", "100000000"), ("STAND_IN_CRASH", "8")];
            let (outcome, _) = run(&settings, &["--device", "cuda", "-e", script]);
            let outcome = outcome.fails(&[
                "the GPU has failed",
                "illegal memory access",
                "CUDA error 700",
            ]);
            assert!(
                !outcome.stderr.contains("out of memory") && outcome.stdout.lines().count() < 5
            );
        }
    }

    #[test]
    fn a_plan_is_the_peak_and_recomputing_keeps_the_bits_and_mixed_precision_learns_as_on_the_cpu()
    {
        let script = "let options = args(#{ precision: \"\" });
            let model = Sequential([Input([12, 12, 3])]);
            for block in 0..8 {
                model.add(Conv2D(4, 3, #{ padding: \"same\" }));
                model.add(Activation(\"tanh\"));
            }
            for layer in [BatchNormalization(), AveragePooling2D(2), Flatten(), \
                Dense(3)] { model.add(layer); }
            model.compile(#{ optimizer: SGD(0.01), loss: \"mse\", precision: options.precision });
            let x = random_normal([8, 12, 12, 3]);
            let y = random_normal([8, 3]);
            let fit = #{ epochs: 3, verbose: 0 };
            let plan = model.plan(x, y, fit);
            let peak = memory().bytes + plan.total;
            reset_peak();
            let loss = model.fit(x, y, fit).loss;
            assert(memory().peak_bytes == peak, \"the plan is the peak\");
            print(`${peak - plan.workspace / 5} ${loss[0]} ${loss[2]}`);";
        for (precision, tolerance) in [
            ("precision=float32", 1e-5),
            ("precision=mixed_bfloat16", 2e-2),
        ] {
            let train = |options: &[&str]| {
                let outcome = run(&[], &[options, &["-e", script, precision]].concat())
                    .0
                    .succeeds();
                let numbers = outcome
                    .stdout
                    .split_whitespace()
                    .map(|word| word.parse().unwrap());
                (
                    numbers.collect::<Vec<f64>>(),
                    outcome.stderr.contains("recomputes activations"),
                )
            };
            let (cpu, _) = train(&[]);
            let (usual, recomputed) = train(&["--device", "cuda"]);
            assert!(!recomputed && usual[2] < usual[1], "{usual:?}");
            assert!(
                (1..3).all(|i| (usual[i] - cpu[i]).abs() < tolerance * cpu[i]),
                "{usual:?}, not {cpu:?}"
            );
            let (lean, recomputed) =
                train(&["--device", "cuda", "--memory-limit", &usual[0].to_string()]);
            assert!(
                recomputed && lean[1..] == usual[1..],
                "{lean:?}, not {usual:?}"
            );
        }
    }

    /// Runs a scenario for a short and a longer time on a device of 517 MB. The driver must never
    /// have had more to hold in the second than in the first, and nothing at the end. Returns its
    /// most bytes.
    fn most_bytes_when_flat(name: &str, arguments: &[&str], lengths: [&str; 2]) -> usize {
        let path = format!("examples/leaks/{name}.rhai");
        let [short, long] = lengths.map(|length| {
            let (outcome, counts) = run(
                &[("STAND_IN_MEMORY", "517000000")],
                &[&["--device", "cuda", &path, length], arguments].concat(),
            );
            outcome.succeeds().says(&["left alive: 0 tensors"]);
            assert_eq!(
                (
                    counts["bytes"],
                    counts["objects"],
                    counts.get("most host bytes")
                ),
                (0, 0, None)
            );
            [counts["most bytes"], counts["most objects"]]
        });
        assert_eq!(short, long, "the driver's most bytes and objects in {name}");
        long[0]
    }

    #[test]
    fn networks_built_in_a_loop_leave_the_driver_flat() {
        for [source, samples] in [
            ["from_generator=false", "samples=20"],
            ["from_generator=true", "samples=128"],
        ] {
            most_bytes_when_flat(
                "cnn_in_a_loop",
                &["epochs=1", samples, source],
                ["rounds=2", "rounds=3"],
            );
        }
    }

    #[test]
    fn repeated_fits_leave_the_driver_flat() {
        most_bytes_when_flat("fit_repeatedly", &["samples=200"], ["rounds=2", "rounds=5"]);
    }

    #[test]
    fn a_long_fit_leaves_the_driver_flat() {
        most_bytes_when_flat(
            "lstm_many_epochs",
            &["samples=10"],
            ["epochs=2", "epochs=5"],
        );
    }

    #[test]
    fn throwaway_layers_leave_the_driver_flat_unless_they_are_kept() {
        let flat = most_bytes_when_flat("throwaway_layers", &[], ["rounds=2", "rounds=5"]);
        let (outcome, counts) = run(
            &[],
            &[
                "--device",
                "cuda",
                "examples/leaks/throwaway_layers.rhai",
                "rounds=5",
                "leak=true",
            ],
        );
        outcome.fails(&["memory grew by 4.0 MB a round"]);
        assert!(counts["most bytes"] >= flat + 4 * 4_000_000, "{counts:?}");
    }

    #[test]
    fn the_full_autoencoder_is_rebuilt_on_a_device_that_could_not_hold_two() {
        let most = most_bytes_when_flat("recompile_on_small_device", &[], ["rounds=2", "rounds=3"]);
        assert!(most > 517_000_000 / 2, "{most}");
    }
}
