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
fn a_run_that_fails_still_leaves_its_profile() {
    assert!(profile("let x = ones([250]);\nthrow 1;", "run.html", 1).contains("<b>1.0 kB</b>"));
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
