//! Tables, folds, confusion matrices and the CSV log.

use std::fs::read_to_string;

use crate::harness::{Folder, SMALL_MODEL, assert_errors, assert_prints, eval};

const PETS: &str = r#"let t = Table(#{ kind: ["dog", (), "cat", "dog"], age: [3, 5, (), 1.5] });"#;

#[test]
fn gaps_can_be_dropped_or_filled() {
    assert_prints(
        PETS,
        &[
            ("t.kind", r#"["dog", (), "cat", "dog"]"#),
            ("t.drop_missing().age.to_array()", "[3.0, 1.5]"),
            ("t.drop_missing(\"age\").len()", "3"),
            (
                "t.fill_missing(\"age\", t.drop_missing(\"age\").age.max()).age.to_array()",
                "[3.0, 5.0, 5.0, 1.5]",
            ),
            ("t.fill_missing(\"kind\", \"?\").kind[1]", "?"),
            (
                "t.with_column(\"id\", arange(4)).with_column(\"age\", ones([4, 1])).columns",
                r#"["age", "kind", "id"]"#,
            ),
            ("t.columns", r#"["age", "kind"]"#),
        ],
    );
}

#[test]
fn the_penguins_gaps_are_found_in_text_and_in_numbers() {
    eval(
        "let t = read_csv(\"examples/data/penguins.csv\");
        print([t.len(), t.drop_missing().len()])",
    )
    .prints("[344, 333]");
}

#[test]
fn encoding_is_sorted_and_can_be_repeated_on_other_rows() {
    assert_prints(
        &format!("{PETS} let e = t.drop_missing(\"kind\").encode(\"kind\");"),
        &[
            (
                "[e.classes, e.ids.to_array()]",
                r#"[["cat", "dog"], [1, 0, 1]]"#,
            ),
            (
                "t[..1].encode(\"kind\", #{ classes: e.classes }).ids.to_array()",
                "[1]",
            ),
            (
                "t.encode(\"kind\", #{ classes: [\"dog\"], unknown: 7 }).ids.to_array()",
                "[0, 7, 7, 0]",
            ),
            (
                "Table(#{ n: [10, 9, 10] }).encode(\"n\").classes",
                "[9, 10]",
            ),
            (
                "Table(#{ n: [12] }).encode(\"n\", #{ classes: [\"x\", \"12\"] }).ids.item()",
                "1",
            ),
        ],
    );
}

#[test]
fn mistakes_with_tables_give_the_row_and_the_remedy() {
    assert_errors(
        PETS,
        &[
            (
                "t.encode(\"kind\")",
                &["row 2, column \"kind\"", "drop_missing"],
            ),
            (
                "t[2..].encode(\"kind\", #{ classes: [\"dog\"] })",
                &["row 3", "\"cat\" is not among", "unknown"],
            ),
            (
                "t.encode(\"kind\", #{ classes: [\"a\", \"a\"] })",
                &["twice"],
            ),
            ("t.with_column(\"n\", [1])", &["1 values", "4 rows"]),
            ("t.with_column(\"n\", ones([4, 2]))", &["[4, 2]"]),
            ("t.fill_missing(\"age\", \"old\")", &["value must be"]),
            (
                "t.fill_missing(\"age\", t.age.mean())",
                &["drop_missing(\"age\")"],
            ),
            ("Table(#{ a: [1, \"b\"] })", &["must be a string, not 1"]),
            ("t[\"n\"] = [1, 2, 3, 4]", &["with_column"]),
            ("t.age = [1, 2, 3, 4]", &["with_column"]),
            ("Table(#{})", &["at least one column"]),
        ],
    );
}

#[test]
fn a_written_table_reads_back_the_same() {
    let folder = Folder::new().with("in.csv", "id,note\n123456789012,\"a, \"\"b\"\"\"\n2,\n");
    let script =
        "write_csv(\"out.csv\", read_csv(\"in.csv\").with_column(\"p\", tensor([0.1, 1e-3])));
        print(read_csv(\"out.csv\").note);";
    folder.eval(script).prints(r#"["a, \"b\"", ()]"#);
    assert_eq!(
        read_to_string(folder.path("out.csv")).unwrap(),
        "id,note,p\n123456789012,\"a, \"\"b\"\"\",0.1\n2,NA,0.001\n"
    );
    folder
        .eval("write_csv(\"no/out.csv\", Table(#{ a: [1] }))")
        .fails(&["cannot write no/out.csv"]);
    assert_eq!(std::fs::read_dir(folder.path("")).unwrap().count(), 2);
}

#[test]
fn every_row_is_tested_once_and_never_while_it_is_trained_on() {
    let script = "let labels = (arange(23) < 6).astype(\"int32\");
        let groups = (arange(23) / 3).floor();
        for options in [#{}, #{ stratify: labels }, #{ groups: groups }] {
            let folds = k_fold(23, 3, options);
            assert_close(concatenate(folds.map(|fold| fold.test)).sort(), arange(23));
            for fold in folds {
                assert_close(concatenate([fold.train, fold.test]).sort(), arange(23));
                assert(fold.test.len() in 6..=9 && (fold.train != fold.train.sort()).any().item());
                if \"stratify\" in options { assert_close(labels[fold.test].sum(), 2); }
                if \"groups\" in options {
                    assert(groups[fold.train].expand_dims(1) != groups[fold.test]);
                }
            }
        }
        print(
            k_fold(7, 2, #{ time_ordered: true }).map(|fold| [
                fold.train.to_array(), fold.test.to_array()
            ])
        );";
    eval(script).prints("[[[0, 1, 2], [3, 4]], [[0, 1, 2, 3, 4], [5, 6]]]");
}

#[test]
fn a_confusion_matrix_has_a_row_for_each_true_class() {
    assert_prints(
        "",
        &[
            (
                "confusion_matrix([0, 0, 1, 0], [0, 1, 1, 1]).to_array()",
                "[[1, 2], [0, 1]]",
            ),
            (
                "confusion_matrix([[0]], tensor([0.2]) > 0.5, 2).to_array()",
                "[[1, 0], [0, 0]]",
            ),
        ],
    );
}

#[test]
fn splits_and_counts_that_make_no_sense_are_refused() {
    assert_errors(
        "",
        &[
            ("k_fold(3, 4)", &["3 rows", "4 folds"]),
            ("k_fold(3, 1)", &["at least 2"]),
            (
                "k_fold(3, 2, #{ stratify: [0, 1] })",
                &["2 values", "3 rows"],
            ),
            (
                "k_fold(3, 3, #{ groups: [\"a\", \"b\", \"a\"] })",
                &["2 groups"],
            ),
            (
                "k_fold(3, 2, #{ groups: [0, 1, 2], time_ordered: true })",
                &["only one of"],
            ),
            ("confusion_matrix([0, 1], eye(2))", &["[2, 2]", "argmax"]),
            (
                "confusion_matrix([0, 1], [0.5, 1])",
                &["predicted[0] is 0.5"],
            ),
            (
                "confusion_matrix([0, 1], [0])",
                &["2 labels", "1 predictions"],
            ),
        ],
    );
}

#[test]
fn the_csv_log_has_a_row_an_epoch_and_appends_only_to_its_own_kind() {
    let script = "model.fit(x, y, #{ epochs: 9, callbacks: [CSVLogger(\"run/log.csv\")] });
        let first = model.fit(x, y, #{ epochs: 2, callbacks: [CSVLogger(\"run/log.csv\")] });
        let more = CSVLogger(\"run/log.csv\", #{ append: true });
        let second = model.fit(x, y, #{ initial_epoch: 2, epochs: 3, callbacks: [more] });
        let log = read_csv(\"run/log.csv\");
        assert_close(log.epoch, arange(3));
        assert_close(log.loss, first.loss + second.loss);
        model.fit(x, y, #{ validation_split: 0.5, callbacks: [more] });";
    Folder::new()
        .eval(&format!("{SMALL_MODEL} {script}"))
        .fails(&["its columns are [\"epoch\", \"loss\"]", "val_loss"]);
}

#[test]
fn reading_part_of_a_column_gives_what_reading_all_of_it_would() {
    let uses = [
        "[0]",
        "[-1]",
        "[4]",
        "[-5]",
        "[1.5]",
        "[1..3]",
        "[-3..]",
        "[..=-1]",
        "[..=-2]",
        "[3..1]",
        "[-9..9]",
        "[[1]]",
        "[tensor([[3], [-4]])]",
        "[tensor([4])]",
        "[arange(4) > 1]",
        "[0].len()",
        ".get(1)",
        ".get(9)",
        ".get(-9)",
        ".len()",
        ".len",
        ".size",
        ".shape",
        ".dtype",
    ];
    let shown = |expression: String| {
        format!(
            "try {{ let value = {expression}; \
             print(`${{type_of(value)}} ${{value}}`.split(\"\\n\")); }}
            catch (error) {{ print(if \"kind\" in error {{ error.message.split(\"\\n\") }} else {{ \
                error.error }}); }}\n"
        )
    };
    let printed = |columns: [&str; 2]| {
        let prints = columns
            .iter()
            .flat_map(|column| uses.map(|rest| shown(format!("{column}{rest}"))));
        let script = format!(
            "{PETS} let kind = t.kind; let age = t.age;\n{}",
            prints.collect::<String>()
        );
        eval(&script).succeeds().stdout
    };
    let whole = printed(["kind", "age"]);
    assert!(whole.starts_with("[\"string dog\"]\n"), "{whole}");
    assert_eq!(printed(["t.kind", "t.age"]), whole);
    assert_eq!(printed(["t[\"kind\"]", "t[\"age\"]"]), whole);
}

#[test]
fn a_column_is_a_copy_that_the_script_may_change() {
    assert_prints(
        &format!(
            "{PETS} let copy = t.kind; copy[0] = \"fox\"; copy.push(\"hen\");
            t.kind[0] = \"ox\"; t.kind.clear(); t.kind[0].make_upper(); t.age[0] = 9;
            fn get(i) {{ this[i] + this.pop() }}"
        ),
        &[
            (
                "[type_of(t.kind), type_of(t[\"age\"])]",
                r#"["array", "Tensor"]"#,
            ),
            ("copy", r#"["fox", (), "cat", "dog", "hen"]"#),
            ("[t.kind[0], t.age[0].item()]", r#"["dog", 3.0]"#),
            ("t.kind.get(2)", "catdog"),
            (
                "[t.kind[t[2..].len()], t[t.age[0..2].argmax()].kind]",
                r#"["cat", [()]]"#,
            ),
        ],
    );
}

#[test]
fn only_a_missing_cell_that_is_read_gets_a_warning() {
    assert!(
        !eval(&format!("{PETS} t.age[0];"))
            .succeeds()
            .stderr
            .contains("warning")
    );
    eval(&format!("{PETS} t.age[2];"))
        .succeeds()
        .says(&["row 3, column \"age\": a missing value"]);
}

#[test]
fn columns_keep_their_order_through_any_changes() {
    assert_prints(
        "let t = Table(#{ a: [1], b: [2], B: [3], c: [4] });",
        &[
            (
                "t.drop(\"c\").with_column(\"d\", [5]).with_column(\"A\", [6])\
                 .to_tensor().to_array()",
                "[[3.0, 6.0, 2.0, 5.0]]",
            ),
            ("t.drop([\"B\", \"B\"]).B.item()", "2.0"),
            (
                "t.select([\"c\", \"a\", \"c\"]).columns",
                r#"["c", "a", "c"]"#,
            ),
            (
                "t.select([\"c\", \"a\", \"c\"]).drop(\"c\").columns",
                r#"["a"]"#,
            ),
        ],
    );
}

#[test]
fn a_few_columns_of_a_wide_table_are_dropped_and_added_again_in_order() {
    assert_prints(
        "let m = #{};
        for i in 10..50 { m[`c${i}`] = [i]; }
        let wide = Table(m);
        let t = wide.select(wide.columns + [\"c10\"])
            .drop([\"C10\", \"c12\"])
            .drop(\"c49\")
            .with_column(\"c12\", [0]);",
        &[
            (
                "[t.columns[0], t.columns[1], t.columns[-2], t.columns[-1]]",
                r#"["c11", "c13", "c48", "c12"]"#,
            ),
            (
                "[t.columns.len(), t.c12.item(), wide.c12.item()]",
                "[38, 0.0, 12.0]",
            ),
        ],
    );
}
