//! CSV as people save it, and what is said where it is ambiguous or wrong.

use std::io::Write;

use crate::files::gzip;
use crate::harness::{Folder, Outcome};

const SHOW_TABLE: &str = "print(`${t.columns} ${t.to_tensor().to_array()}`)";

fn read_csv(contents: impl AsRef<[u8]>, options: &str, then: &str) -> Outcome {
    Folder::new().with("t.csv", contents).eval(&format!(
        "let t = read_csv(\"t.csv\", #{{ {options} }});\n{then}"
    ))
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn csv_as_people_save_it_gives_the_same_table() {
    let clean = "a,b\n1,2.5\n-3,4000\n";
    let texts = [
        ("a,b\n1,2.5\n-3,4e3", ""),
        ("\u{feff}a,b\r\n1,2.5\r\n-3,4000\r\n", ""),
        ("a,b\r1,2.5\r-3,4000\r", ""),
        ("\"a\",\"b\"\n\"1\",\"2.5\"\n-3, \"4,000\"\n", ""),
        ("\na,b\n\n1,2.5\n,\n  \n-3,4000\n\n", ""),
        (" a , b \n 1 , 2.5\n\u{2212}3,\t4000\n", ""),
        ("a,b,\n1,2.5,\n-3,4000,\n", ""),
        ("a,b\n1,2.5,\n-3,4000,\n", ""),
        ("a,b,\n1,2.5\n-3,4000\n", ""),
        ("# a,b\n1,2.5\n-3,4000\n", ""),
        ("a;b\n1;2.5\n-3;4'000\n", ""),
        ("a\tb\n1\t2.5\n-3\t4000\n", ""),
        ("a;b\n1;2,5\n-3;4.000\n", ""),
        ("a;b\n1;2,5\n-3;4\u{a0}000\n", ""),
        ("a,b\n1,\"2,5\"\n-3,4000\n", ""),
        ("a;b\n1;2,500\n-3;4.000\n", "decimal: \",\""),
        ("sep=:\na:b\n1:2.5\n-3:4000\n", ""),
        ("a b\n1 2.5\n-3 4000\n", "delimiter: \" \""),
        ("a b\n1 2.5\n-3 4000\n", ""),
        ("# a b\r\n   1 \t 2.5 \r\n  -3  4000\r\n", ""),
        ("  a     b\n  1   2.5\n -3  4000\n", "delimiter: \" \""),
        ("a,b\n$1,$2.50 \n-$3,\"$4,000\"\n", ""),
        ("a;b\n1 €;2,50\u{a0}€\n-3 €;4 000 €\n", ""),
        ("a,b\n£1,2.5\n(£3),4 000\n", ""),
        ("Results\na,b\n1,2.5\n-3,4000\n", ""),
        (
            "Results, by day, in 2024\nMade by me\n\na;b\n1;2.5\n-3;4000\n",
            "",
        ),
        ("Results,\n,\na,b\n1,2.5\n-3,4000\n", ""),
        ("\"Results\nx,y\na,b\n1,2.5\n-3,4000\n", "skip_rows: 2"),
        (
            "a,b\nkg,m\n1,2.5\n-3,4000\nTotal,4002.5\n",
            "skip_rows: [2, 5]",
        ),
    ];
    let marked = format!("\u{feff}{clean}");
    let encoded = [
        gzip(clean.as_bytes()),
        utf16(&marked, u16::to_le_bytes),
        gzip(&utf16(&marked, u16::to_be_bytes)),
        utf16(clean, u16::to_le_bytes),
    ];
    for (contents, options) in texts
        .map(|(text, options)| (Vec::from(text), options))
        .into_iter()
        .chain(encoded.map(|bytes| (bytes, "")))
    {
        let outcome = read_csv(&contents, options, SHOW_TABLE);
        let expected = r#"["a", "b"] [[1.0, 2.5], [-3.0, 4000.0]]"#;
        assert_eq!(
            (
                outcome.stdout.trim_end(),
                outcome.stderr.contains("warning")
            ),
            (expected, false),
            "for {}",
            contents.escape_ascii()
        );
    }
}

#[test]
fn a_file_is_judged_by_the_rows_below_those_that_are_skipped() {
    let contents = "some note, and more\n".repeat(10_000) + "a;b\n1;2,5\n";
    read_csv(contents, "skip_rows: 10000", SHOW_TABLE).prints(r#"["a", "b"] [[1.0, 2.5]]"#);
}

#[test]
fn what_had_to_be_assumed_is_said() {
    read_csv("5.1,3.5\n4.9,3\n", "", "print(t.columns + [t.len()])")
        .prints(r#"["0", "1", 2]"#)
        .says(&["row 1 looks like data", "header: false"]);
    read_csv(
        "Pets\nname,kind\nRex,dog\nTom,cat\n",
        "",
        "print(t.columns)",
    )
    .prints(r#"["name", "kind"]"#)
    .says(&["above row 2", "skip_rows: 1"]);
    read_csv("name,n\nx,1\ny,2\nTotal,3\n", "", "")
        .succeeds()
        .says(&["row 4 looks like a row of totals", "skip_rows: [4]"]);
    read_csv(
        b"city,n\nZ\xfcrich \x80,1\xa0000\n",
        "",
        "print([t.city[0], t.n.item()])",
    )
    .prints(r#"["Zürich €", 1000.0]"#)
    .says(&["Windows-1252"]);
    read_csv("1,2\n3,4\n", "header: false", SHOW_TABLE)
        .prints(r#"["0", "1"] [[1.0, 2.0], [3.0, 4.0]]"#);
    read_csv(
        "land,2019,2020\nx,7,5\n",
        "header: true",
        "print(t.columns)",
    )
    .prints(r#"["land", "2019", "2020"]"#);
    read_csv(",a\n0,5\n1,6\n", "", "print(t.columns)").prints(r#"["index", "a"]"#);
}

#[test]
fn text_that_is_not_utf_8_is_read_with_a_warning_that_names_the_encoding() {
    use encoding_rs::{GBK, SHIFT_JIS, WINDOWS_1251, WINDOWS_1252};

    for (encoding, words) in [
        (WINDOWS_1252, &["Liège"][..]),
        (WINDOWS_1252, &["Tromsø", "µg/m³"]),
        // The second is also valid UTF-8, of other letters.
        (WINDOWS_1251, &["Москва", "Её"]),
        (SHIFT_JIS, &["東京都", "さいたま市"]),
        (GBK, &["北京市", "上海市"]),
    ] {
        let text = format!("city\n{}\n", words.join("\n"));
        read_csv(encoding.encode(&text).0, "", "print(t.city)")
            .prints(&format!("{words:?}"))
            .says(&[
                "it is not UTF-8",
                &format!("encoding: {:?}", encoding.name().to_lowercase()),
            ]);
    }
}

#[test]
fn western_text_is_read_far_into_a_file_and_among_rows_of_utf_8() {
    for plain_rows in [0, 30_000] {
        let start = format!("city\n{}Genève\n", "Paris\n".repeat(plain_rows));
        read_csv(
            [start.as_bytes(), b"Li\xe8ge\n"].concat(),
            "",
            "print([t.city[-2], t.city[-1]])",
        )
        .prints(r#"["Genève", "Liège"]"#)
        .says(&["Windows-1252"]);
    }
}

#[test]
fn an_encoding_that_is_named_is_not_guessed() {
    let moscow = b"city\n\xcc\xee\xf1\xea\xe2\xe0\n";
    read_csv(moscow, "encoding: \"cp1251\"", "print(t.city[0])").prints("Москва");
    read_csv(moscow, "encoding: \"utf_8\"", "").fails(&["row 2 is not UTF-8 text"]);
    read_csv(moscow, "encoding: \"ebcdic\"", "").fails(&["no encoding \"ebcdic\""]);
}

#[test]
fn a_csv_file_is_never_silently_misread() {
    for (contents, phrases) in [
        ("", &["no rows"][..]),
        ("a,b\n", &["no rows"]),
        (
            "a,b\r\n1,2\r\n\r\n3\r\n",
            &["row 4 has 1 cells", "row 1 has 2", "skip_rows: [4]"],
        ),
        ("a,b\n1,2\n3,4,5\n", &["row 3 has 3 cells"]),
        ("a,b\n\"x\ny\",2\nz,4O\n", &["row 2, column \"a\""]),
        (
            "a,b\n1,2\n3,4O\n",
            &["row 3, column \"b\": \"4O\" is not a number"],
        ),
        (
            "a,b\n1,2\n3,#DIV/0!\n",
            &["row 3, column \"b\"", "missing: [\"#DIV/0!\"]"],
        ),
        ("a,b\n1,1e99\n", &["row 2, column \"b\""]),
        ("a,b\n1,$5\n2,€5\n", &["row 3, column \"b\""]),
        ("a;b\n1;2.5\n1;2,5\n", &["row 3, column \"b\"", "decimal"]),
        (
            "a;b\n1;1.234\n",
            &[
                "row 2, column \"b\"",
                "could be 1.234 or 1234",
                "decimal: \",\" } for 1234",
            ],
        ),
        (
            "a,b\n1,7\n1,\"1,234\"\n",
            &["row 3, column \"b\"", "could be 1234 or 1.234"],
        ),
        ("a,b\n0.5,\"1,2\"\n", &["row 2, column \"b\""]),
        ("a\tb\n0.5\t1,2\n", &["row 2, column \"b\""]),
        ("a,b\n1.234,\"1,2\"\n", &["could be 1.234 or 1234"]),
        (
            "a,b\n1,(2.5)\n",
            &["row 2, column \"b\"", "write it plainly"],
        ),
        ("a,b\n1,2024-01-31\n", &["parse_dates(\"b\")"]),
        ("a,b\n1,\"2\n3,4\n", &["row 2 opens a quote"]),
        ("a,b\n1,\"x\n3,\"y\n", &["row 2 opens a quote"]),
        ("a,a\n1,2\n", &["two columns are named \"a\""]),
        ("a,,c\n1,2,3\n", &["column 2 has values but no name"]),
        ("0,1,2\n7,3,4\n", &["header: false", "header: true"]),
        (
            "a,b\nkg,m\n1,2\n3,4\n",
            &["row 2, column \"a\"", "skip_rows: [2]"],
        ),
        (
            "PK\x03\x04\x14\0",
            &["zip archive", "save a spreadsheet as CSV"],
        ),
        ("\x01\0\0\0\x02\0\0\0\x03\0\0\0", &["binary data"]),
    ] {
        read_csv(contents, "", SHOW_TABLE)
            .fails(&["t.csv"])
            .says(phrases);
    }
    read_csv("a\n1\nx\n", "", "t[\"a\"]").fails(&["row 3, column \"a\"", "text: [\"a\"]"]);
    read_csv("a,b\n\"x\r\ny\",2\r\n\r\nz,?!\r\n", "", "t.b").fails(&["row 5, column \"b\""]);
    Folder::new()
        .eval("read_csv(\"none.csv\")")
        .fails(&["cannot read none.csv", "script_dir()"]);
}

#[test]
fn spaces_separate_columns_of_numbers_but_not_words() {
    let cars = "11.0   4   ?      \t\"small car\"\n22.5   8   150.0  \t\"big  car\"\n9.0    6   95.00  \t\"old\"\n";
    for options in ["", "delimiter: \" \", header: false"] {
        read_csv(cars, options, "print(t[\"3\"] + t.to_array(\"2\"))")
            .prints(r#"["small car", "big  car", "old", (), 150, 95]"#);
    }
    read_csv(
        "a b c\n1  3\n4 5 6\n",
        "delimiter: \" \"",
        "print(t.to_array(\"b\"))",
    )
    .prints("[(), 5]");
    for text in [
        "day\n31 Jan 2024\n1 Feb 2024\n",
        "room\nRoom 1\nRoom 2\n",
        "my text\na b\nc d\n",
    ] {
        let outcome = read_csv(text, "", "print([t.columns.len(), t.len()])").prints("[1, 2]");
        assert!(!outcome.stderr.contains("warning"), "{}", outcome.stderr);
    }
    read_csv("name age\nbob 3\nann 4\n", "", "")
        .succeeds()
        .says(&["one column", "delimiter: \" \""]);
}

#[test]
fn digits_may_be_grouped_as_in_any_country() {
    let contents = "a,b,c\n\"1,23,456\",\"12,3456.5\",\"1,000\"\n\
        \"₹12,34,567.5\",\"1,2345,6784\",\"2,000\"\n0,0,\"3,000\"\n";
    read_csv(
        contents,
        "",
        "let names = t.columns; print(names.map(|name| t.to_array(name)))",
    )
    .prints("[[123456, 1234567.5, 0], [123456.5, 123456784, 0], [1000, 2000, 3000]]");
    read_csv(
        "pay\n\"45,000\"\n\"52,500\"\n900\n\"7,250\"\n",
        "",
        "print(t.to_array(\"pay\"))",
    )
    .prints("[45000, 52500, 900, 7250]")
    .says(&["column \"pay\"", "taken to group thousands"]);
    read_csv(
        "ip,card\n10.12.13.140,1234 5678 9012 3456\n",
        "",
        "t.drop(\"card\").to_tensor()",
    )
    .fails(&["not a number"]);
}

#[test]
fn a_header_may_lack_the_index() {
    read_csv(
        "width,kind\n0,1.5,a\n1,2.5,b\n",
        "",
        "print(t.columns + t.width.to_array())",
    )
    .prints(r#"["index", "width", "kind", 1.5, 2.5]"#)
    .says(&["taken for an index"]);
    read_csv(
        "\"mpg\" \"cyl\"\n\"Mazda RX4\" 21 6\n\"Valiant\" 18.1 6\n",
        "delimiter: \" \", header: true",
        "print(t.index)",
    )
    .prints(r#"["Mazda RX4", "Valiant"]"#);
    // These are decimal commas, or a mistake.
    read_csv("a,b\n1,2,5\n1,4,5\n", "", "").fails(&["row 2 has 3 cells"]);
}

#[test]
fn a_stray_quote_among_tabs_is_text() {
    let texts = [
        "\"half",
        "ends\"",
        "\"so\" he said",
        "5\" disk",
        "\"",
        "\"last",
    ];
    let rows = texts.map(|text| format!("ham\t{text}\n")).concat();
    let contents = format!("label\ttext\nham\t\"two\nlines, \"\"quoted\"\"\"\n{rows}");
    let expected = [&["two\nlines, \"quoted\""][..], &texts].concat();
    read_csv(contents, "", "print(t.text)").prints(&format!("{expected:?}"));
    read_csv("a,b\n1,\"x\n2,y\n", "quoting: false", "print(t.b)").prints(r#"["\"x", "y"]"#);
}

#[test]
fn long_ids_keep_every_digit() {
    let late = "1,1\n".repeat(2000);
    let contents =
        format!("id,n\n{late}1234567890123456789,20000001\nNA,3\n18446744073709551615,5\n");
    let folder = Folder::new().with("t.csv", &contents);
    let script = r#"let t = read_csv("t.csv");
        write_csv("copy.csv", t[0..]);
        let last = t[2000..].fill_missing("id", 1234567890123456790);
        print(last.encode("id").classes);
        write_csv("made.csv", Table(#{ id: last[..2].to_array("id"), n: last[..2].to_array("n") }));"#;
    folder
        .eval(script)
        .prints(r#"[1234567890123456789, 1234567890123456790, "18446744073709551615"]"#);
    let written = |name| std::fs::read_to_string(folder.path(name)).unwrap();
    assert_eq!(written("copy.csv"), contents);
    assert_eq!(
        written("made.csv"),
        "id,n\n1234567890123456789,20000001\n1234567890123456790,3\n"
    );
    folder
        .eval("read_csv(\"t.csv\").n")
        .succeeds()
        .says(&["rounds these whole numbers", "to_array(\"n\")"]);
    read_csv(
        "a\n1e20\n10000000000000000000\n0.5\n",
        "",
        "print(t.a[2].item())",
    )
    .prints("0.5");
}

#[test]
fn what_is_written_reads_back() {
    let script = r#"let tables = [
            #{ a: [1.0, inf, -inf, 1e99, ()] }, #{ a: ["x;y", "z;w", "q;r"] }, #{ "a|b": ["x|y", "z\tw"] },
            #{ "a b": ["1 2", "3 4"] }, #{ "0": [5, 6], "1": [7, 8] }, #{ "2019": ["x", "y"], z: [1, 2] },
        ];
        for columns in tables {
            for path in ["t.csv", "t.tsv"] {
                let table = Table(columns);
                write_csv(path, table);
                let back = read_csv(path, #{ text: columns.keys().filter(|name| name == "a b") });
                assert(back.columns == table.columns, `${back}`);
                for name in table.columns { assert(back.to_array(name) == table.to_array(name), `${back}`); }
            }
        }"#;
    let outcome = Folder::new().eval(script).succeeds();
    assert!(!outcome.stderr.contains("warning"), "{}", outcome.stderr);
    read_csv("a\n1\n-inf\n", "", "print(t.a[1].item())")
        .prints("-inf")
        .says(&["row 3", "infinite"]);
}

#[test]
fn quotes_count_after_a_space_too() {
    let contents = "n, a, b\n1, \"x, y\", \"two\nlines\"\n?!, z, z";
    read_csv(contents, "", "print(t.a + t.b)").prints(r#"["x, y", "z", "two\nlines", "z"]"#);
    read_csv(contents, "", "t.n").fails(&["row 4, column \"n\""]);
}

#[test]
fn a_late_row_can_change_what_a_column_is() {
    let contents = format!("code;size\n{}x;2,5\n", "007;1.000\n".repeat(20_000));
    let script = "print([t.size[0].item(), t.size[-1].item()]); t.code";
    let outcome = read_csv(&contents, "", script)
        .fails(&["row 20002, column \"code\": \"x\" is not a number"]);
    assert_eq!(outcome.stdout, "[1000.0, 2.5]\n");
}

#[test]
fn flags_are_numbers_and_more_markers_can_mean_missing() {
    read_csv(
        "a,b\nTRUE,-999.0\nfalse,lost\n,3\n",
        "missing: [-999, \"lost\"]",
        SHOW_TABLE,
    )
    .prints(r#"["a", "b"] [[1.0, NaN], [0.0, NaN], [NaN, 3.0]]"#);
}

#[test]
fn names_match_whatever_their_case_and_text_however_its_accents_are_stored() {
    let contents = "Cafe\u{301},SIZE,id,ID\nZu\u{308}rich,1,007,2\nZürich,2,3,4\n";
    let script = "print(t.encode(\"CAFÉ\").classes);
        print(t.with_column(\"size\", [5, 6]).drop([\"café\"]).columns);
        print(t.encode(\"café\", #{ classes: [\"Zu\u{308}rich\"] }).ids.to_array());
        print(t.ID.to_array());
        print(t.size);";
    read_csv(contents, "text: \"size\"", script)
        .prints("[\"Zürich\"]\n[\"SIZE\", \"id\", \"ID\"]\n[0, 0]\n[2.0, 4.0]\n[\"1\", \"2\"]");
    read_csv("Bill Length\n1\n", "", "print(t.bill_length.item())").prints("1.0");
    read_csv("sex\nmale\nMALE.\n", "", "t.encode(\"sex\")")
        .succeeds()
        .says(&[
            "row 3",
            "\"MALE.\" is a class of its own, apart from \"male\"",
        ]);
    read_csv(contents, "", "t.Id").fails(&["could be column \"id\" or column \"ID\""]);
}

#[test]
fn missing_values_become_nan_with_a_warning() {
    read_csv("a,b\n1,\n2,NA\n3,4\n", "", "print(t[\"b\"].to_array())")
        .prints("[NaN, NaN, 4.0]")
        .says(&["warning: t.csv, row 2, column \"b\"", "2 in all"]);
}

#[test]
fn a_table_gives_columns_rows_and_subsets() {
    let script = "print(t.len());
        print(t[\"name\"]);
        print(t[\"zip\"]);
        print(t[1..][\"n\"].to_array());
        print(t[t[\"n\"] > 1][\"name\"]);
        print(t[tensor([2, 0])][\"name\"]);
        print(t[-1].n.item());
        print(t.select([\"n\", \"name\"]).columns);
        print(t.drop([\"name\", \"zip\"]).to_tensor().shape);";
    let expected = "3\n[\"x, y\", \"z\", \"w\"]\n[\"007\", \"12\", \"9\"]\n[2.0, 3.0]\n\
        [\"z\", \"w\"]\n[\"w\", \"x, y\"]\n3.0\n\
        [\"n\", \"name\"]\n[3, 1]";
    let contents = "name,n,zip\n\"x, y\",1,007\nz,2,12\nw,3,9\n";
    read_csv(contents, "text: [\"zip\"]", script).prints(expected);
    read_csv(contents, "", "t[\"nmae\"]").fails(&["no column \"nmae\"", "did you mean name?"]);
    read_csv(contents, "", "t.drop([\"population\"])").fails(&["name, n, zip"]);
    read_csv(contents, "", "t[3]").fails(&["3"]);
    read_csv(contents, "", "t.to_tensor()").fails(&["row 2, column \"name\"", "drop([\"name\"])"]);
}

#[test]
fn a_files_text_cannot_drive_the_terminal() {
    let outcome =
        read_csv("a\x1b[2J,b\n1,\x1b[31m\n", "", "print(t); t[\"c\"]").fails(&["no column"]);
    assert!(!outcome.stderr.contains('\x1b') && !outcome.stdout.contains('\x1b'));
}

#[test]
fn written_text_is_not_a_formula_and_reads_back_the_same() {
    let folder = Folder::new();
    let script = r#"let t = Table(#{ "=a": ["=1+1", "'@x", "-", "+49 30 1"], n: [-1, 2, 3, 4] });
        write_csv("t.csv", t);
        write_csv("t.tsv.gz", t);
        for path in ["t.csv", "t.tsv.gz"] { assert(read_csv(path)["=a"] == t["=a"]); }"#;
    folder.eval(script).succeeds();
    assert_eq!(
        std::fs::read_to_string(folder.path("t.csv")).unwrap(),
        "'=a,n\n'=1+1,-1\n''@x,2\n-,3\n'+49 30 1,4\n"
    );
}

#[test]
fn dates_in_the_usual_spellings_become_days() {
    let days = |cells: &str, options: &str| {
        read_csv(
            format!("n;day\n1;{}\n", cells.replace('|', "\n1;")),
            "",
            &format!("print(t.parse_dates(\"day\", #{{ {options} }}).day.to_array())"),
        )
    };
    for (cells, options) in [
        ("2024-01-31|2024/2/1", ""),
        ("31/01/2024|01/02/2024", ""),
        ("1/31/24|2/1/24", ""),
        ("31.01.2024|1.2.2024", ""),
        ("31 Jan 2024|February 1, 2024", ""),
        ("31-Jan-24|Thu, 01 Feb 2024 00:00:00 GMT", ""),
        ("20240131|20240201", ""),
        ("2024-01-31T01:00:00+01:00|2024-02", ""),
        ("31/01/24|01/02/24", "day_first: true"),
        ("1706659200|1706745600", "format: \"%s\""),
        ("24_031|24_032", "format: \"%y_%j\""),
    ] {
        days(cells, options).prints("[19753.0, 19754.0]");
    }
    days(
        "2024-01-31 18:00|1/31/2024 6:00 AM|NA",
        "origin: \"2024-01-30\"",
    )
    .prints("[1.75, 1.25, NaN]");
    days("01/01/2024|01/02/2024", "").fails(&[
        "row 3, column \"day\"",
        "2024-02-01 or 2024-01-02",
        "day_first",
    ]);
    days("31/01/2024|01/31/2024", "").fails(&["row 3", "another order"]);
    days("2023-02-29", "").fails(&["row 2", "\"2023-02-29\" is not a date"]);
    days("45322", "").fails(&["25569"]);
    days("2024-01-31", "format: \"%Q\"").fails(&["not a date format"]);
}

/// 2.5 million cells, which is past where a table keeps every digit.
fn large_table() -> Folder {
    let names: Vec<String> = (0..49).map(|column| format!("c{column}")).collect();
    let mut contents = format!("id,{}\n", names.join(",")).into_bytes();
    for row in 0..50_000u64 {
        writeln!(
            contents,
            "{},{row}.5{}",
            100_000_000_000 + row,
            ",7".repeat(48)
        )
        .unwrap();
    }
    Folder::new().with("t.csv", contents)
}

#[test]
fn a_large_table_moves_into_its_tensor_and_stays_usable() {
    let script = "let before = memory().heap_bytes;
        let t = read_csv(\"t.csv\");
        let x = t.drop([\"id\"]).to_tensor();
        assert(memory().heap_bytes - before < 1.15 * memory().bytes, `${memory()}`);
        let bytes = memory().bytes;
        let again = t.drop([\"id\"]).to_tensor();
        assert(memory().bytes == bytes);
        assert_close(x[[.., 0]], arange(50000) + 0.5);
        assert_close(t.c0, x[[.., 0]]);
        assert_close(x[-1][1..], full([48], 7));
        write_csv(\"out.csv\", t.select([\"id\", \"c0\", \"c48\"])[49999..]);";
    let folder = large_table();
    folder
        .eval(script)
        .succeeds()
        .says(&["\"c0\" have seven digits"]);
    assert_eq!(
        std::fs::read_to_string(folder.path("out.csv")).unwrap(),
        "id,c0,c48\n100000049999,49999.5,7\n"
    );
    folder
        .run(&["--memory-limit", "1MB", "-e", "read_csv(\"t.csv\")"])
        .fails(&["t.csv", "out of memory: by row 5001", ".npy"]);
}

#[test]
fn bombs_and_endless_rows_are_refused() {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    packer
        .write_all(&[&[b' '; 999_999][..], b"\n"].concat())
        .unwrap();
    let whole = gzip(b"a,b\n1,2\n3,4\n");
    for (contents, phrase) in [
        (packer.finish().unwrap().repeat(5000), "decompression bomb"),
        (whole[..whole.len() - 6].to_vec(), "cut short"),
        (vec![b','; 300_000], "more columns than the limit of 100000"),
        (
            [&b"a\n\""[..], &b"x\n".repeat(2_100_000)].concat(),
            "row 2 is longer than the limit",
        ),
    ] {
        read_csv(contents, "", "").fails(&["cannot read t.csv", phrase]);
    }
}
