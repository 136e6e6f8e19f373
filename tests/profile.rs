//! `--profile`.

use std::fs;

use serde_json::Value;

use crate::harness::Folder;

const SCRIPT: &str = r#"let x = ones([1000, 250]); // <b>
let model = Sequential([Input([250]), Dense(8, #{ name: "<script>" }), Dense(1)]);
model.compile(#{ optimizer: "adam", loss: "mse" });
model.fit(x, x.mean(1), #{ batch_size: 100, verbose: 0 });
assert_no_leak(300, |round| Dense(1, #{ name: `layer_${round}` }).apply(x[0..1]));
"#;

fn profile(script: &str, name: &str, status: i32) -> String {
    let folder = Folder::new().with("run.rhai", script);
    folder.run(&["--profile", name, "run.rhai"]).exits(status);
    fs::read_to_string(folder.path(name)).unwrap()
}

#[test]
fn the_page_names_lines_layers_and_operations_as_plain_text() {
    let page = profile(SCRIPT, "run.html", 0);
    let largest =
        "<td>run.rhai:1<code>let x = ones([1000, 250]); // &lt;b&gt;</code><td>1.0 MB<td>1.0 MB";
    for part in [
        largest,
        "<td>&lt;script&gt;<td>",
        "<td>MatMul + elementwise",
        "<polyline",
        "class='backward'",
    ] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
    assert!(!page.contains("<script") && !page.contains("src=") && !page.contains("href="));
}

#[test]
fn the_trace_has_every_kernel_of_every_step_and_the_memory() {
    let trace: Value = serde_json::from_str(&profile(SCRIPT, "run.json", 0)).unwrap();
    let events = || trace["traceEvents"].as_array().unwrap().iter();
    let is_forward_product = |event: &&Value| {
        event["name"] == "MatMul + elementwise"
            && event["cat"] == "forward"
            && event["args"]["layer"] == "<script>"
    };
    assert_eq!(
        events()
            .filter(is_forward_product)
            .filter(|event| event["dur"].is_f64())
            .count(),
        10
    );
    let peak = events()
        .filter_map(|event| event["args"]["bytes"].as_u64())
        .max()
        .unwrap();
    assert!((1_000_000..1_500_000).contains(&peak), "{peak}");
}

#[test]
fn a_run_that_fails_leaves_a_profile_that_says_so() {
    let script = "let x = ones([250]);\nthrow \"<oops>\";";
    let page = profile(script, "run.html", 1);
    for part in ["<b>1.0 kB</b>", "did not finish", "&lt;oops&gt;"] {
        assert!(page.contains(part), "{part} is not in {page}");
    }
    assert!(profile(script, "run.json", 1).contains("the run failed"));
    assert!(!profile("ones([250]);", "run.html", 0).contains("did not finish"));
}

#[test]
fn a_run_that_never_starts_leaves_the_last_profile_alone() {
    let folder = Folder::new()
        .with("run.html", "earlier")
        .with("typo.rhai", "let x = ;")
        .with("plain.rhai", "ones([2]);");
    for script in [
        &["typo.rhai"][..],
        &["missing.rhai"],
        &["plain.rhai", "epochs=2"],
    ] {
        let outcome = folder.run(&[&["--profile", "run.html"], script].concat());
        assert_ne!(outcome.code, Some(0));
        assert_eq!(
            fs::read_to_string(folder.path("run.html")).unwrap(),
            "earlier"
        );
    }
}

#[test]
fn layers_have_the_names_that_summary_shows() {
    let script = "let reused = Dense(4);
        Sequential([Input([4]), reused]);
        let block = || Sequential([Dense(4)]);
        let last = TimeDistributed(Dense(4));
        let model = Sequential([Input([3, 4]), Dense(4), reused, block.call(), block.call(), last]);
        model.predict(ones([2, 3, 4]));";
    let trace: Value = serde_json::from_str(&profile(script, "run.json", 0)).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let matmuls = events.filter(|event| event["name"].as_str().unwrap().starts_with("MatMul"));
    assert_eq!(
        Vec::from_iter(matmuls.map(|event| event["args"]["layer"].as_str().unwrap())),
        [
            "dense",
            "dense_1",
            "sequential/dense",
            "sequential_1/dense",
            "time_distributed"
        ]
    );
}

#[test]
fn a_profile_that_could_not_be_written_is_refused_before_the_run() {
    for (path, phrase) in [("run.txt", ".html"), ("no/folder.json", "cannot write")] {
        let outcome = Folder::new()
            .run(&["--profile", path, "-e", "print(1)"])
            .exits(2)
            .says(&[phrase]);
        assert_eq!(outcome.stdout, "");
    }
}
