//! What scripts can learn about memory, the limit, and `assert_no_leak`.

use crate::harness::{Folder, assert_errors, assert_prints, eval, run};

#[test]
fn the_count_is_exact_and_the_peak_can_be_reset() {
    assert_prints(
        "let kept = ones([10]); { let brief = ones([100]); } let before = memory(); reset_peak();",
        &[
            (
                "[before.tensors, before.bytes, before.peak_bytes, before.limit_bytes]",
                "[1, 40, 440, ()]",
            ),
            ("memory().peak_bytes", "40"),
            ("before.heap_bytes > 0 && before.rss_bytes > 0", "true"),
        ],
    );
}

#[test]
fn every_way_of_making_a_tensor_records_its_line() {
    let script = "let a = ones([1, 1]);\nlet b = a + 1;\nlet c = -a;\nlet d = a[0];\n\
        let e = a.exp();\nlet f = a; f[0] = 2;
        let g = a; g += 1;\nlet h = a > 0;
        let lines = live_tensors().map(|t| t.line); lines.sort(); print(lines);";
    eval(script).prints("[1, 2, 3, 4, 5, 6, 7, 8]");
}

#[test]
fn adding_to_a_large_tensor_reuses_its_memory_unless_it_is_shared() {
    assert_prints(
        "let x = ones([500, 200]);
        x += arange(200);
        x *= 2;
        let peak = memory().peak_bytes;
        let kept = x;
        x -= 1;
        let flat = x.flatten();
        x /= 2;
        x += x;
        let ids = arange(50000);
        ids += 0.5;",
        &[
            ("peak", "400800"),
            (
                "[kept[7][3], flat[3], x[7][3], ids[1]].map(|t| t.item())",
                "[8.0, 7.0, 7.0, 1.5]",
            ),
        ],
    );
}

#[test]
fn the_report_lists_lines_largest_first() {
    let report = eval("let a = ones([250]);\nlet b = ones([500]);\nprint(memory_report());")
        .succeeds()
        .stdout;
    assert!(
        report.find("-e:2").unwrap() < report.find("-e:1").unwrap(),
        "{report}"
    );
}

#[test]
fn running_out_of_memory_names_the_holders_and_can_be_caught() {
    let script = "let hoard = ones([200000]);
        try { ones([200000]); } catch (error) { print(`${error.kind} ${error.line} \
            ${memory().tensors}`); }
        ones([200000]);";
    let outcome = run(&["--memory-limit", "1MB", "-e", script]).fails(&["--> -e:3", "-e:1"]);
    assert_eq!(outcome.stdout, "out_of_memory 2 1\n");
}

#[test]
fn an_impossible_size_is_an_error_even_without_a_limit() {
    assert_errors(
        "",
        &[
            ("ones([1000000000, 1000000])", &["memory"]),
            ("ones([1 << 40, 1 << 40])", &["error: "]),
        ],
    );
}

#[test]
#[cfg(target_os = "linux")]
fn freed_memory_goes_back_to_the_system() {
    let script = "let before = memory().rss_bytes;
        for size in [20000000, 5000000, 100000] {
            let kept = [];
            for i in 0..20000000 / size { kept.push(ones([size])); }
            assert(memory().rss_bytes > before + 75000000, \"the tensors are resident\");
        }
        let after = memory();
        print(after.rss_bytes < before + 5000000 && after.peak_rss_bytes > before + 75000000);";
    eval(script).prints("true");
}

#[test]
fn one_scalar_a_round_is_a_leak() {
    eval(
        "let kept = [];\nassert_no_leak(10, |round| {\nlet t = ones([100]);\n\
         kept.push(t.sum()); });",
    )
    .fails(&[
        "memory grew by 4 B a round over 10 rounds",
        "bytes/round  tensors/round  made at",
        "-e:4 ",
    ]);
}

#[test]
fn a_tensor_that_keeps_getting_longer_is_a_leak() {
    eval(
        "let all = ones([1]);\nassert_no_leak(6, |round| { all = concatenate([all, ones([5])]); \
         });",
    )
    .fails(&["grew by 20 B a round", "-e:2 "]);
}

#[test]
fn growth_of_the_scripts_own_heap_is_a_leak() {
    eval("let kept = []; assert_no_leak(1000, |round| kept.push(round));")
        .fails(&["the script's own heap grew"]);
}

#[test]
fn a_long_clean_run_passes_in_a_few_lines_and_returns_every_round() {
    let script = "
        let rounds = assert_no_leak(5000, |round| {
            let t = ones([round + 1]);
            let f = || t;
            `name ${round}`
        });
        print(`${rounds.len()} ${rounds[-1].bytes}`);";
    let outcome = eval(script).succeeds();
    assert!(
        outcome.stdout.lines().count() < 20 && outcome.stdout.ends_with("5000 0\n"),
        "{}",
        outcome.stdout
    );
}

#[test]
fn what_stays_bounded_is_no_leak() {
    eval("let last = 0; assert_no_leak(10, |round| { last = ones([1 + round % 2]); });").succeeds();
    let ring = "let ring = [];
        assert_no_leak(10, |round| { ring.push(ones([9])); if ring.len() > 8 { ring.shift(); } }";
    eval(&format!("{ring});")).fails(&["warmup"]);
    eval(&format!("{ring}, #{{ warmup: 8 }});")).succeeds();
}

#[test]
fn a_check_that_could_not_fail_is_refused() {
    assert_errors(
        "",
        &[
            ("assert_no_leak(1, |round| 0)", &["at least 2 rounds"]),
            (
                "assert_no_leak(3, |round| 0, #{ warmup: 3 })",
                &["at least 4 rounds"],
            ),
            ("assert_no_leak(1000000000, |round| 0)", &["at most"]),
            ("assert_no_leak(3, || 0)", &["|round|"]),
            (
                "assert_no_leak(3, |round| 0, #{ plot: \"no/such/folder.svg\" })",
                &["cannot write"],
            ),
            (
                "assert_no_leak(3, |round| 0, #{ plot: \"memory.png\" })",
                &["end the name with .svg"],
            ),
        ],
    );
}

#[test]
fn a_check_that_is_cut_short_leaves_no_empty_plot() {
    let folder = Folder::new();
    folder
        .eval("assert_no_leak(3, |round| throw 1, #{ plot: \"memory.svg\" })")
        .fails(&["threw 1"]);
    assert_eq!(std::fs::read_dir(folder.path("")).unwrap().count(), 0);
}
