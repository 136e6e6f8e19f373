//! Places where Rhai, left to itself, would leak, crash, lose track of a file or be silently wrong.

use crate::harness::{Folder, SMALL_MODEL, assert_errors, assert_prints, eval};

const WATCHED_FIT: &str = "
    let seen = [];
    let watch = LambdaCallback(#{ on_epoch_end: |epoch, logs| \
        seen.push(model.evaluate(x, y).loss) });
    model.fit(x, y, #{ epochs: 3, callbacks: [watch] });
    print(seen.len() == 3 && seen[2] < seen[0]);";

#[test]
fn a_callback_may_use_the_model_that_is_being_fitted() {
    eval(&format!("{SMALL_MODEL} {WATCHED_FIT}")).prints("true");
}

#[test]
fn a_callback_may_use_the_model_in_an_imported_file_too() {
    let folder = Folder::new().with(
        "lib.rhai",
        format!("fn train() {{ {SMALL_MODEL} {WATCHED_FIT} }}"),
    );
    folder
        .eval("import \"lib\" as lib;\nlib::train();")
        .prints("true");
}

#[test]
fn a_callback_may_use_a_model_that_is_kept_in_a_map_or_an_array() {
    let script = WATCHED_FIT.replace("model.", "runs[0].model.");
    eval(&format!(
        "{SMALL_MODEL} let runs = [#{{ model: model }}]; {script}"
    ))
    .prints("true");
}

#[test]
fn columns_are_those_of_the_script_as_it_was_written() {
    let setup = format!("{SMALL_MODEL} let f = || model;");
    eval(&format!("{setup}\nmodel.fit(x, y, #{{ epoch: 1 }});")).fails(&["-e:2:7\n"]);
    eval(&format!(
        "{setup}\nmodel.fit(x, y); model.fit(x, y); nothing();"
    ))
    .fails(&["-e:2:35\n"]);
}

#[test]
fn assignments_to_captured_variables_are_kept() {
    eval(
        "let n = 0;
        let add = || n += 1;
        add.call();
        n += 10;
        add.call();
        let read = || n;
        print(`${n} ${read.call()}`)",
    )
    .prints("12 12");
}

#[test]
fn a_closure_cycle_is_freed_and_reported_when_the_run_ends() {
    eval("for i in 0..40 {\nlet m = #{ big: ones([250]) };\nm.f = || m; }")
        .succeeds()
        .says(&["closure", "40.0 kB", "-e:2", "left alive: 0 tensors"]);
    assert!(
        !eval("let t = ones([3]); let f = || t;")
            .succeeds()
            .stderr
            .contains("warning")
    );
}

#[test]
fn a_closure_from_an_imported_file_can_be_called_anywhere() {
    let library = "const STEP = 2;
        private fn twice(n) { n * global::STEP }
        fn adder(n) { |m| twice(n) + m }
        fn counter() { #{ n: 0, bump: || this.n += 1 } }
        fn watch(seen) {
            LambdaCallback(#{ on_epoch_end: |epoch, logs| print(twice(epoch) + seen) })
        }";
    let script = format!(
        "import \"lib\" as lib; print(lib::adder(3).call(1)); print([1, 2].map(lib::adder(1)));
        let counter = lib::counter(); counter.bump(); print(counter.n);
        {SMALL_MODEL} model.fit(x, y, #{{ epochs: 2, callbacks: [lib::watch(5)] }});"
    );
    Folder::new()
        .with("lib.rhai", library)
        .eval(&script)
        .prints("7\n[3, 4]\n1\n5\n7");
}

#[test]
fn a_closure_is_blamed_in_the_file_that_wrote_it() {
    let folder = Folder::new().with("lib.rhai", "\n\nfn run(f) { [zeros([1]), f.call()] }");
    let script = "import \"lib\" as lib;\nlet made = lib::run(|| ones([2]));
        print(live_tensors().map(|t| `${t.file}:${t.line}`));\nlib::run(|| ones(\"a\"));";
    let outcome = folder
        .eval(script)
        .fails(&["--> -e:4:13", "called from lib.rhai:3"]);
    assert!(
        outcome.stdout.contains("\"-e:2\"") && outcome.stdout.contains("\"lib.rhai:3\""),
        "{outcome:?}"
    );
}

#[test]
fn an_import_is_relative_to_the_importing_file() {
    let folder = Folder::new()
        .with(
            "a/main.rhai",
            "import \"b/one\" as one; print(one::later());",
        )
        .with(
            "a/b/one.rhai",
            "fn later() { import \"two\" as two; two::N }",
        )
        .with("a/b/two.rhai", "export const N = 2;");
    folder.run(&["a/main.rhai"]).prints("2");
}

#[test]
fn an_imports_tensors_go_with_the_block_that_imported_it() {
    let folder = Folder::new().with("lib.rhai", "export let big = ones([100]); fn f() { || 1 }");
    folder
        .eval("{ import \"lib\" as lib; print(memory().bytes); } print(memory().bytes);")
        .prints("400\n0");
}

#[test]
fn bad_imports_are_errors_with_a_place() {
    let folder = Folder::new()
        .with("a.rhai", "import \"b\" as b;")
        .with("b.rhai", "import \"a\" as a;")
        .with("broken.rhai", "\nlet = 1;");
    folder
        .eval("import \"a\" as a;")
        .fails(&["a.rhai ends up importing itself", "--> b.rhai:1"]);
    folder
        .eval("import \"none\" as a;")
        .fails(&["cannot import none.rhai", "--> -e:1"]);
    folder
        .eval("import \"broken\" as a;")
        .fails(&["--> broken.rhai:2:5"]);
}

#[test]
fn values_are_dropped_as_soon_as_nothing_can_reach_them() {
    let cases = [
        "{ let t = ones([9]); }",
        "let t = ones([9]); t = 0;",
        "let t = ones([9]); let t = 0;",
        "let n = (ones([9]) * 2).len();",
        "try { let t = ones([9]); throw 1; } catch {}",
        // Rhai holds a statement's value through the next one, and no longer.
        "ones([9]); let next = 0;",
    ];
    for case in cases {
        eval(&format!("{case} print(memory().tensors);")).prints("0");
    }
}

#[test]
fn dropping_deeply_nested_arrays_does_not_overflow_the_stack() {
    let open = "[".repeat(80);
    let close = "]".repeat(80);
    eval(&format!(
        "let a = []; for i in 0..1250 {{ a = {open}take(a){close}; }} a = 0; print(a);"
    ))
    .prints("0");
}

#[test]
fn runaway_recursion_and_nesting_are_errors() {
    eval("fn f(n) { f(n + 1) + 1 } f(0)").fails(&["calls are nested more than 512 deep"]);
    eval("fn f(n) { if n == 0 { 0 } else { f(n - 1) + 1 } } print(f(400))").prints("400");
    eval(&format!("{}1{}", "(".repeat(5000), ")".repeat(5000))).fails(&["nested"]);
    eval("let a = [1]; for i in 0..100 { a = [a]; } tensor(a)").fails(&["axes"]);
}

#[test]
fn no_comparison_with_a_tensor_is_silently_false() {
    assert_prints(
        "let t = tensor([1, 2]); let w = Variable(tensor([1.0, 3.0]));",
        &[
            ("(t == 2).to_array()", "[false, true]"),
            ("(1.5 < t).to_array()", "[false, true]"),
            ("(t != [1, 3]).to_array()", "[false, true]"),
            ("(w > t).to_array()", "[false, true]"),
            ("(2 >= w).to_array()", "[true, false]"),
            ("[t == (), () != t]", "[false, true]"),
            (
                "[[1, [2]] == [1, [2.0]], #{ a: 1 } != #{ a: 1 }, [1] == [1, 2], 2 in [1, 2]]",
                "[true, false, false, true]",
            ),
        ],
    );
    assert_errors(
        "let t = tensor([1, 2]);",
        &[
            ("t == \"a\"", &["must be a tensor"]),
            ("#{} < t", &["must be a tensor"]),
            ("[t] == [t]", &["assert_close"]),
            ("#{ a: t } != #{ a: t }", &["assert_close"]),
            ("[t, t].filter(|t| t.sum() > 0)", &[".item()"]),
            ("[t].all(|t| t > 0)", &[".item()"]),
            ("t in [t]", &["assert_close"]),
            ("if t.sum() > 0 { print(1) }", &[".item()"]),
        ],
    );
}

#[test]
fn plain_numbers_compare_exactly() {
    assert_prints(
        "let best = inf; let tiny = 1e-20;",
        &[
            (
                "[1e30 < best, 3 < best, best > 3, -best < 0.0, best == inf, best >= best, \
                 best != 1.0]",
                "[true, true, true, true, true, true, true]",
            ),
            (
                "[tiny > 0.0, tiny > 0, 0 < tiny, 1e-20 > 0.0, tiny != 0, 1e-200 < 2e-200]",
                "[true, true, true, true, true, true]",
            ),
            (
                "[tiny == 0, tiny <= 0.0, nan == nan, nan < 1, 0.1 + 0.2 == 0.3, [tiny] == [0.0], \
                 0.0 in [tiny]]",
                "[false, false, false, false, false, false, false]",
            ),
            (
                "[nan != nan, 2 == 2.0, 1 < 2, \"a\" < \"b\", best != ()]",
                "[true, true, true, true, true]",
            ),
            ("[min(best, 2.0), max(tiny, 0.0)]", "[2.0, 1e-20]"),
        ],
    );
}

#[test]
fn arrays_answer_questions_as_in_plain_rhai() {
    let tests = ["|n| n > 1", "|n, i| i == 2", "|| this < 9", "|n| false"];
    for name in [
        "filter", "some", "all", "find", "index_of", "retain", "drain",
    ] {
        let cases = tests.map(|test| {
            format!("{{ let a = [1, 5, 2]; let r = a.{name}({test}); `${{[r, a]}}` }}")
        });
        let expected = cases
            .each_ref()
            .map(|case| rhai::Engine::new().eval::<String>(case).unwrap());
        assert_prints(
            "",
            &std::iter::zip(&cases, &expected)
                .map(|(a, b)| (&**a, &**b))
                .collect::<Vec<_>>(),
        );
    }
    eval("const A = [1]; print(A.some(|n| n == 1)); A.retain(|n| false);").fails(&["constant"]);
}

#[test]
fn a_variable_is_never_silently_swapped_for_a_tensor() {
    let help: &[&str] = &["w.assign("];
    assert_errors(
        "let w = Variable(ones([2]));",
        &[
            ("w -= 1", help),
            ("w[0] = 1", help),
            ("w.value = w + 1", help),
        ],
    );
}

#[test]
fn a_method_on_a_row_does_not_write_the_row_back() {
    let script = "const T = ones([1000, 10]);
        let t = T;
        reset_peak();
        let s = t[0].sum();
        let u = T[0].to_array().len();
        let v = t[1].shape.len();
        print(memory().peak_bytes < 41000);";
    eval(script).prints("true");
}

#[test]
fn plain_numbers_follow_rhais_rules_and_tensors_numpys() {
    assert_prints(
        "",
        &[
            ("[1 / 2, -2 ** 2, log(100.0)]", "[0, 4, 2.0]"),
            ("(tensor(1) / 2).item()", "0.5"),
            ("[sqrt(4), exp(0)]", "[2.0, 1.0]"),
        ],
    );
}

#[test]
fn syntax_from_python_gets_its_spelling_here() {
    assert_errors(
        "let t = ones([2, 2]);",
        &[
            ("t[0, 1]", &["t[[0, 1]]"]),
            ("Dense(3, activation = \"relu\")", &["#{ name: value }"]),
            ("t.var()", &["reserved", "variance"]),
            ("let layer = Dense(2); layer(t)", &["layer.apply(x)"]),
            ("Input([None])", &["()"]),
        ],
    );
}

#[test]
fn arrays_sort_as_in_plain_rhai() {
    let calls = [
        "sort()",
        "sort_desc()",
        "order()",
        "order_desc()",
        "sort(|a, b| a < b)",
        "sort_by(|a, b| if a < b { 1 } else if a > b { -1 } else { 0 })",
        "order(|a, b| `${a}`.len() - `${b}`.len())",
        "order_by(|a, b| if a < b { -1 })",
    ];
    for items in [
        "[]",
        "[30, 1, 200, 5, 10, 1, -7]",
        "[2.5, -1.0, 10.0]",
        r#"["pear", "fig", "é", "Fig"]"#,
        "['b', 'a']",
    ] {
        let cases =
            calls.map(|call| format!("{{ let a = {items}; let r = a.{call}; `${{[r, a]}}` }}"));
        let expected = cases
            .each_ref()
            .map(|case| rhai::Engine::new().eval::<String>(case).unwrap());
        assert_prints(
            "",
            &std::iter::zip(&cases, &expected)
                .map(|(a, b)| (&**a, &**b))
                .collect::<Vec<_>>(),
        );
    }
    assert_prints(
        "",
        &[
            ("[2.0, nan, 1.0, 3.0].order()", "[1.0, 2.0, 3.0, NaN]"),
            ("[2.0, nan, 1.0, 3.0].order_desc()", "[3.0, 2.0, 1.0, NaN]"),
            ("[0.3, 0.1, 0.2].order(|a, b| a - b)", "[0.1, 0.2, 0.3]"),
            ("[true, false].order()", "[false, true]"),
        ],
    );
}

#[test]
fn a_comparator_that_contradicts_itself_loses_no_item_and_does_not_panic() {
    let script = r#"fn coin(a, b) { random_int([], -1, 2).item() }
        let all = arange(200).to_array();
        let a = all;
        a.sort(coin); a.sort_by(coin); a.sort("coin");
        a = a.order(coin).order_by(coin);
        print([a != all, a.order() == all]);"#;
    assert!(
        !eval(script)
            .prints("[true, true]")
            .stderr
            .contains("panicked")
    );
}

#[test]
fn a_sort_that_cannot_be_done_is_an_error_and_changes_nothing() {
    assert_errors(
        "let a = [3, 1, 2];",
        &[
            ("a.sort(|p, q| throw \"no order\")", &["no order"]),
            (
                "a.sort(|p, q| tensor(p) < q)",
                &["the comparator gave a tensor", ".item()"],
            ),
            ("a.sort(|p| p)", &["|a, b|"]),
            (
                "[1, \"a\"].sort()",
                &["elements of different types cannot be sorted"],
            ),
            ("[[1], [2]].sort()", &["elements of array cannot be sorted"]),
            ("const A = [2, 1]; A.sort();", &["constant"]),
        ],
    );
    eval(
        "let a = [3, 1, 2];
        try { a.sort(|p, q| if p == 3 || q == 3 { throw 0 } else { q - p }); } catch {}
        print(a)",
    )
    .prints("[3, 1, 2]");
}

#[test]
fn a_closure_cycle_is_not_written_as_json() {
    assert_errors(
        "let m = #{}; m.f = || m;",
        &[
            ("m.to_json()", &["captures what holds it"]),
            ("#{ f: [m.f] }.to_json()", &["captures what holds it"]),
        ],
    );
    eval("let n = 7; print(#{ f: || n }.to_json().ends_with(\",7]}\"))").prints("true");
}

#[test]
fn comparisons_keep_their_precedence_their_kinds_of_operand_and_their_names() {
    crate::harness::assert_prints(
        "",
        &[
            ("1 < 2 == 2 <= 1", "false"),
            ("1 + 1 > 1 && 1 in [1] != false", "true"),
            ("'a' < 'b' && \"a\" == 'a' && () != 0 && [1] == [1]", "true"),
            ("1e-20 > 0 && 1e30 < inf && 0.1 + 0.2 != 0.3", "true"),
        ],
    );
    crate::harness::assert_errors("", &[("let x = <= 3;", &["'<='"])]);
}
