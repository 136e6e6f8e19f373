//! Reading safetensors, JSON, IDX and CIFAR-10 files, good and bad.

use std::io::Write;

use crate::harness::{Folder, eval, root};

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn safetensors(dtype: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!(
        r#"{{"t":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[0,{}]}}}}"#,
        data.len()
    );
    [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        data,
    ]
    .concat()
}

fn load(contents: &[u8]) -> crate::harness::Outcome {
    let script = "let t = load(\"w.safetensors\").t; print(`${t.dtype} ${t.to_array()}`)";
    Folder::new().with("w.safetensors", contents).eval(script)
}

#[test]
fn safetensors_keep_their_types_or_narrow_without_loss_of_range() {
    load(&safetensors("F32", "[1,1]", &1.5f32.to_le_bytes())).prints("float32 [[1.5]]");
    load(&safetensors("F16", "[1]", &[0x00, 0x3e])).prints("float16 [1.5]");
    load(&safetensors("BF16", "[1]", &[0xc0, 0x3f])).prints("bfloat16 [1.5]");
    load(&safetensors("U8", "[2]", &[1, 255])).prints("uint8 [1, 255]");
    load(&safetensors("BOOL", "[2]", &[0, 1])).prints("bool [false, true]");
    load(&safetensors("F64", "[]", &1.5f64.to_le_bytes())).prints("float32 1.5");
    load(&safetensors("I64", "[1]", &(-7i64).to_le_bytes())).prints("int32 [-7]");
}

#[test]
fn bad_safetensors_are_refused() {
    let good = safetensors("F32", "[2]", &[0; 8]);
    for bad in [
        &[][..],
        &good[..good.len() - 1],
        &good[..20],
        b"name,value\nnot,tensors\n",
        &safetensors("F32", "[1000000000000]", &[0; 8]),
        &safetensors("I64", "[1]", &(1i64 << 40).to_le_bytes()),
        &safetensors("F64", "[1]", &1e300f64.to_le_bytes()),
        &safetensors("F8_E4M3", "[1]", &[0]),
    ] {
        load(bad).fails(&["cannot read w.safetensors"]);
    }
}

fn idx(shape: &[u32], data: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, shape.len() as u8]
        .into_iter()
        .chain(sizes)
        .chain(data.iter().copied())
        .collect()
}

/// The same images for training, gzipped, and for testing, plain.
pub fn idx_folder(shape: &[u32], images: &[u8], labels: &[u8]) -> Folder {
    let images = idx(shape, images);
    let labels = idx(&shape[..1], labels);
    Folder::new()
        .with("train-images-idx3-ubyte.gz", gzip(&images))
        .with("train-labels-idx1-ubyte.gz", gzip(&labels))
        .with("t10k-images-idx3-ubyte", images)
        .with("t10k-labels-idx1-ubyte", labels)
}

#[test]
fn mnist_has_keras_shapes_whether_gzipped_or_not() {
    let script = "let d = datasets::mnist(\".\"); assert_close(d.x_train, d.x_test);
        print(`${d.x_train.dtype} ${d.x_train.to_array()} ${d.y_test.to_array()}`)";
    idx_folder(&[2, 1, 2], &[1, 2, 3, 255], &[7, 9])
        .eval(script)
        .prints("uint8 [[[1, 2]], [[3, 255]]] [7, 9]");
}

#[test]
fn load_reads_idx_of_every_type() {
    for (name, contents, expected) in [
        (
            "a-idx2-ubyte.gz",
            gzip(&idx(&[1, 2], &[1, 255])),
            "uint8 [[1, 255]]",
        ),
        (
            "a.idx",
            b"\0\0\x0b\x01\0\0\0\x01\xff\xfe".to_vec(),
            "int32 [-2]",
        ),
        (
            "a.idx1-float",
            [&b"\0\0\x0d\x01\0\0\0\x01"[..], &1.5f32.to_be_bytes()].concat(),
            "float32 [1.5]",
        ),
    ] {
        let script = format!("let t = load({name:?}); print(`${{t.dtype}} ${{t.to_array()}}`)");
        Folder::new()
            .with(name, contents)
            .eval(&script)
            .prints(expected);
    }
}

#[test]
fn json_holds_plain_data() {
    let script = r#"save("a.json", #{ rate: 0.1, names: ["é", ()], best: inf, t: tensor([1, 2]) });
        print(load("a.json"));
        save(#{ path: "b.JSON.gz", value: [true] });
        print(load("b.JSON.gz"));
        print(load("wide.json"));"#;
    let wide: Vec<u8> = "\u{feff}[\"é\"]"
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let expected = r#"#{"best": inf, "names": ["é", ()], "rate": 0.1, "t": [1, 2]}"#;
    Folder::new()
        .with("wide.json", wide)
        .eval(script)
        .prints(&format!("{expected}\n[true]\n[\"é\"]"));
    Folder::new()
        .eval("save(\"a.json\", [|x| x])")
        .fails(&["a closure cannot be stored"]);
}

#[test]
fn bad_json_is_refused() {
    for (contents, phrase) in [
        (b"{\"a\": [1,\n2".to_vec(), "line 2"),
        (b"// note\n{}".to_vec(), "no comments"),
        (b"[NaN]".to_vec(), "write null"),
        (b"<!DOCTYPE html>".to_vec(), "a web page"),
        (b"[".repeat(100_000), "nested more than 127 deep"),
        (
            gzip(&[b' '; 1_000_000]).repeat(2000),
            "more than the 32000000 bytes",
        ),
    ] {
        Folder::new()
            .with("a.json", contents)
            .eval("load(\"a.json\")")
            .fails(&["cannot read a.json", phrase]);
    }
    let crowded = Folder::new().with(
        "a.json",
        gzip(format!("[{}0]", "0,".repeat(100_000)).as_bytes()),
    );
    crowded
        .run(&["--memory-limit", "1MB", "-e", "load(\"a.json\")"])
        .fails(&["a.json: out of memory"]);
}

#[test]
fn bad_idx_files_are_refused() {
    let zipped = gzip(&idx(&[1, 1, 2], &[1, 2]));
    for (contents, phrase) in [
        (Vec::new(), "no IDX header"),
        (b"<html>Not Found".to_vec(), "it is a web page"),
        (
            idx(&[1, 1, 2], &[1]),
            "18 bytes in all, but it ends after 17",
        ),
        (idx(&[1, 1, 2], &[1, 2, 3]), "more follows"),
        (idx(&[u32::MAX; 3], &[]), "claims"),
        (idx(&[2, 1, 1], &[1, 2]), "has 1 labels"),
        (zipped[..zipped.len() - 4].to_vec(), "cannot read"),
    ] {
        let folder = idx_folder(&[1, 1, 2], &[1, 2], &[0]).with("t10k-images-idx3-ubyte", contents);
        folder
            .eval("datasets::mnist(\".\")")
            .fails(&["t10k-images-idx3-ubyte", phrase]);
    }
    Folder::new()
        .eval("datasets::mnist(\".\")")
        .fails(&["has no train-images", "dataset-fashion-mnist"]);
}

/// Six batches of one image, whose label is the batch's number and whose planes are 1, 2 and 3.
fn cifar_batches() -> Vec<(String, Vec<u8>)> {
    let names = (1..=5)
        .map(|number| format!("data_batch_{number}"))
        .chain(["test_batch".to_owned()]);
    let record = |label| [&[label][..], &[1; 1024], &[2; 1024], &[3; 1024]].concat();
    names
        .zip(1..)
        .map(|(name, label)| (format!("cifar-10-batches-bin/{name}.bin"), record(label)))
        .collect()
}

fn archive(files: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, bytes) in files.iter().rev() {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        builder.append_data(&mut header, name, &bytes[..]).unwrap();
    }
    gzip(&builder.into_inner().unwrap())
}

#[test]
fn cifar10_is_channels_last_whether_packed_or_not() {
    let folder = Folder::new().with("packed/cifar-10-binary.tar.gz", archive(&cifar_batches()));
    let folder = cifar_batches()
        .into_iter()
        .fold(folder, |folder, (name, bytes)| folder.with(&name, bytes));
    for path in [
        ".",
        "cifar-10-batches-bin",
        "packed",
        "packed/cifar-10-binary.tar.gz",
    ] {
        let script = format!(
            "let d = datasets::cifar10({path:?});
            print(d.x_train.shape);
            print(d.x_test[[0, 31, 31]].to_array());
            print(d.y_train.to_array() + d.y_test.to_array());"
        );
        folder
            .eval(&script)
            .prints("[5, 32, 32, 3]\n[1, 2, 3]\n[[1], [2], [3], [4], [5], [6]]");
    }
}

#[test]
fn missing_or_bad_cifar10_says_where_to_get_it() {
    let whole = archive(&cifar_batches());
    let mut short = cifar_batches();
    short[2].1.pop();
    for bad in [
        &whole[..whole.len() / 2],
        &archive(&cifar_batches()[1..]),
        &archive(&short),
        &[b'x'; 2000],
    ] {
        Folder::new()
            .with("c.tar.gz", bad)
            .eval("datasets::cifar10(\"c.tar.gz\")")
            .fails(&["c.tar.gz", "https://"]);
    }
    Folder::new()
        .eval("datasets::cifar10(\"nowhere\")")
        .fails(&["no CIFAR-10 at nowhere", "https://"]);
}

#[test]
fn parquet_is_a_table() {
    let folder = Folder::new();
    let out = folder.path("t.csv");
    for name in ["pyarrow", "pyarrow_v2", "polars"] {
        let script = format!(
            r#"let table = load("tests/fixtures/{name}.parquet", #{{
                only: ["id", "size", "flag", "city", "price", "day", "at"]
            }});
            write_csv({out:?}, table);
            print(table.parse_dates("at").to_array("at"));"#
        );
        eval(&script).prints("[19753.75, (), ()]");
        assert_eq!(
            std::fs::read_to_string(&out).unwrap(),
            "id,size,flag,city,price,day,at\n\
             9223372036854775809,1.5,1,Köln,-12.5,2024-01-31,2024-01-31 18:00:00\n\
             NA,NA,0,NA,NA,NA,NA\n\
             7,-2,NA,Köln,0.25,1969-12-31,NA\n"
        );
    }
    eval(r#"print(load("tests/fixtures/reported/small.parquet").to_tensor().to_array())"#)
        .prints("[[1.0, 3.0], [2.0, 4.0]]");
}

#[test]
fn what_is_wrong_with_a_parquet_file_is_said() {
    let good = std::fs::read(root().join("tests/fixtures/pyarrow.parquet")).unwrap();
    for (contents, options, phrases) in [
        (&good[..], "", &["\"tokens\" has lists", "only"][..]),
        (
            &good,
            "only: \"ciyt\"",
            &["no column \"ciyt\"", "did you mean city?"],
        ),
        (&good[..500], "", &["not a whole Parquet file"]),
        (b"version https://git-lfs.github.com", "", &["Git LFS"]),
        (b"", "", &["not a Parquet file"]),
    ] {
        let script = format!("load(\"t.parquet\", #{{ {options} }})");
        let outcome = Folder::new().with("t.parquet", contents).eval(&script);
        outcome.fails(&["cannot read t.parquet"]).says(phrases);
    }
}

#[test]
fn numpys_text_is_arrays_of_strings() {
    eval(r#"print(load("tests/fixtures/reported/text_labels.npz").y)"#)
        .prints(r#"["cat", "dog", "cat"]"#);
    let script = r#"let words = [["Köln", ""], ["a b", "c"]];
        save("a.npy", words);
        save("a.npz", #{ words: words, x: ones([2]) });
        assert(load("a.npy") == words && load("a.npz").words == words);
        dataset("a.npy")"#;
    Folder::new()
        .eval(script)
        .fails(&["holds text", "load it whole"]);
}
