//! What a script that goes wrong is told.

use crate::harness::{Folder, SMALL_MODEL, assert_errors, assert_prints, eval};

#[test]
fn an_error_shows_the_file_the_line_with_a_caret_and_what_to_do() {
    let folder = Folder::new().with(
        "main.rhai",
        "fn make() {\n\tones([2], #{ dtpye: \"bool\" })\n}\nmake();",
    );
    let expected = "\
error: ones has no option dtpye
 --> main.rhai:2:2
  |
2 |  ones([2], #{ dtpye: \"bool\" })
  |  ^^^^
  = help: did you mean dtype?
  = called from main.rhai:4:1
";
    assert_eq!(folder.run(&["main.rhai"]).exits(1).stderr, expected);
}

#[test]
fn a_syntax_error_stops_the_script_before_it_starts() {
    assert_eq!(
        eval("print(1);\nlet x = (1 + ;")
            .fails(&["--> -e:2:14"])
            .stdout,
        ""
    );
}

#[test]
fn errors_can_be_caught_by_kind() {
    let caught = |code: &str| {
        format!(
            "{{ let got; try {{ {code} }} catch (e) {{ got = `${{e.kind}} ${{e.line}} \
             ${{e.message != \"\"}}` }} got }}"
        )
    };
    let cases = [
        (caught("ones([2]) + ones([3])"), "shape 2 true"),
        (caught("ones(\"a\")"), "argument 3 true"),
        (caught("read_csv(\"none.csv\")"), "file 4 true"),
        (caught("assert(false, \"no\")"), "assertion 5 true"),
        (caught("ones([1 << 50])"), "out_of_memory 6 true"),
    ];
    assert_prints(
        "",
        &cases
            .each_ref()
            .map(|(code, expected)| (code.as_str(), *expected)),
    );
}

#[test]
fn a_wrong_argument_gets_the_functions_usage() {
    assert_errors(
        SMALL_MODEL,
        &[
            (
                "zeros(\"big\")",
                &[
                    "not the string \"big\"",
                    "the usage is zeros(shape, #{ dtype: \"float32\" })",
                ],
            ),
            ("zeros()", &["zeros needs shape", "zeros(shape"]),
            ("zeros(2, 3)", &["too many arguments", "zeros(shape"]),
            ("zeros([2], #{ shape: [3] })", &["given shape twice"]),
            ("x.reshape(1, 2, 3, 4, 5, 6, 7, 8)", &["t.reshape(shape)"]),
            (
                "x.fit(y)",
                &[
                    "fit cannot be called on a tensor of float32 [16, 3]",
                    "model.fit(",
                ],
            ),
            ("x.shape()", &["the usage is t.shape"]),
            ("x.item", &["the usage is t.item()"]),
            ("datasets::mnist(1)", &["datasets::mnist(dir)"]),
            ("Dense(\"wide\")", &["units"]),
        ],
    );
}

#[test]
fn an_unknown_name_gets_the_nearest_one() {
    assert_errors(
        SMALL_MODEL,
        &[
            ("dense(3)", &["did you mean Dense?"]),
            ("x.reshpe([1])", &["did you mean Reshape or reshape?"]),
            ("[1].pussh(2)", &["did you mean push?"]),
            ("fn build() {} biuld()", &["did you mean build?"]),
            ("x.shpe", &["did you mean shape?"]),
            ("model.layer", &["did you mean layers?"]),
            ("Dense(3, #{ activaton: \"relu\" })", &["activation"]),
            ("datasets::mnits(\".\")", &["did you mean datasets::mnist?"]),
            (
                "model.fit(x, y, #{ verbose: 0 }).accuracy",
                &["no key \"accuracy\""],
            ),
        ],
    );
}

#[test]
fn what_is_not_built_says_so() {
    assert_errors(
        SMALL_MODEL,
        &[
            ("ConvLSTM2D()", &["ConvLSTM2D is not implemented"]),
            (
                "model.compile(#{ optimizer: \"sgd\", loss: \"mse\", jit_compile: true })",
                &["jit_compile is not implemented"],
            ),
        ],
    );
}

#[test]
fn what_is_not_needed_says_why() {
    assert_errors(
        "let t = ones([1]);",
        &[
            ("t.dispose()", &["not needed", "freed as soon as"]),
            ("tidy(|| t)", &["not needed", "freed as soon as"]),
            ("clear_session()", &["not needed", "nothing global"]),
            ("SGD().zero_grad()", &["not needed", "value_and_grad"]),
            ("no_grad(|| t)", &["not needed", "value_and_grad"]),
        ],
    );
}

#[test]
fn a_failed_script_leaves_nothing_alive() {
    eval(&format!("{SMALL_MODEL} model.fit(x, y); throw x;"))
        .fails(&["threw a tensor", "left alive: 0 tensors"]);
}

#[test]
fn a_scripts_text_cannot_drive_the_terminal_or_flood_it() {
    let script = format!("let a = [{}]; throw \"\x1b[2J\";", "0, ".repeat(2000));
    let outcome = eval(&script).fails(&["^^^^^"]);
    assert!(
        !outcome.stderr.contains('\x1b') && outcome.stderr.len() < 500,
        "{}",
        outcome.stderr
    );
}
