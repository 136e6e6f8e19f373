//! Reading CSV, safetensors, IDX and CIFAR-10 files, good and bad.

use std::io::Write;

use crate::harness::Folder;

const SHOW_TABLE: &str = "print(`${t.columns} ${t.to_tensor().to_array()}`)";

fn read_csv(contents: impl AsRef<[u8]>, options: &str, then: &str) -> crate::harness::Outcome {
    Folder::new()
        .with("t.csv", contents)
        .eval(&format!("let t = read_csv(\"t.csv\", #{{ {options} }});\n{then}"))
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn csv_as_people_save_it_gives_the_same_table() {
    let expected = r#"["a", "b"] [[1.0, 2.5], [-3.0, 40.0]]"#;
    for (contents, options) in [
        ("a,b\n1,2.5\n-3,4e1", ""),
        ("\u{feff}a,b\r\n1,2.5\r\n-3,40\r\n", ""),
        ("a,b\r1,2.5\r-3,40\r", ""),
        ("\"a\",\"b\"\n\"1\",\"2.5\"\n-3, \"40\"\n", ""),
        ("\na,b\n\n1,2.5\n,\n  \n-3,40\n\n", ""),
        (" a , b \n 1 , 2.5\n-3,\t40\n", ""),
        ("a,b,\n1,2.5,\n-3,40,\n", ""),
        ("a;b\n1;2.5\n-3;40\n", ""),
        ("a\tb\n1\t2.5\n-3\t40\n", ""),
        ("a;b\n1;2,5\n-3;40\n", "decimal: \",\""),
        ("a:b\n1:2.5\n-3:40\n", "delimiter: \":\""),
        ("Results\na,b\n1,2.5\n-3,40\n", "skip_rows: 1"),
    ] {
        read_csv(contents, options, SHOW_TABLE).prints(expected);
    }
    read_csv(gzip(b"a,b\n1,2.5\n-3,40"), "", SHOW_TABLE).prints(expected);
    read_csv("1,2\n3,4\n", "header: false", SHOW_TABLE).prints(r#"["0", "1"] [[1.0, 2.0], [3.0, 4.0]]"#);
}

#[test]
fn a_csv_file_is_never_silently_misread() {
    for (contents, phrases) in [
        ("", &["no rows"][..]),
        ("a,b\n", &["no rows"]),
        ("a,b\r\n1,2\r\n\r\n3\r\n", &["row 4 has 1 cells", "first has 2"]),
        ("a,b\n1,2\n3,4,5\n", &["row 3 has 3 cells"]),
        ("a,b\n1,2\n3,4O\n", &["row 3, column \"b\": \"4O\" is not a number"]),
        ("a,b\n1,1e99\n", &["row 2, column \"b\""]),
        ("a;b\n1;2,5\n", &["row 2, column \"b\"", "decimal"]),
        ("a,b\n1,\"2\n3,4\n", &["row 2 opens a quote"]),
        ("a,a\n1,2\n", &["two columns are named \"a\""]),
        ("1,2\n3,4\n", &["header: false"]),
        ("Results\na;b\n1;2\n", &["skip_rows"]),
        ("Results,\na,b\n1,2\n", &["skip_rows"]),
        ("a\0,\0b\0\n\0", &["line 1 is not UTF-8"]),
    ] {
        read_csv(contents, "", SHOW_TABLE).fails(&["t.csv"]).says(phrases);
    }
    read_csv(b"a\n1\n\xe9\n", "", "").fails(&["line 3 is not UTF-8"]);
    read_csv("a\n1\nx\n", "", "t[\"a\"]").fails(&["row 3, column \"a\"", "text: [\"a\"]"]);
    Folder::new().eval("read_csv(\"none.csv\")").fails(&["cannot read none.csv", "script_dir()"]);
}

#[test]
fn missing_values_become_nan_with_a_warning() {
    read_csv("a,b\n1,\n2,NA\n3,4\n", "", "print(t[\"b\"].to_array())")
        .prints("[NaN, NaN, 4.0]")
        .says(&["warning: t.csv, row 2, column \"b\"", "2 in all"]);
}

#[test]
fn a_table_gives_columns_rows_and_subsets() {
    let script = "print(t.len()); print(t[\"name\"]); print(t[\"zip\"]); print(t[1..][\"n\"].to_array());
        print(t[t[\"n\"] > 1][\"name\"]); print(t[tensor([2, 0])][\"name\"]); print(t[-1].n.item());
        print(t.select([\"n\", \"name\"]).columns); print(t.drop([\"name\", \"zip\"]).to_tensor().shape);";
    let expected = "3\n[\"x, y\", \"z\", \"w\"]\n[\"007\", \"12\", \"9\"]\n[2.0, 3.0]\n[\"z\", \"w\"]\n[\"w\", \"x, y\"]\n3.0\n\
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
    let outcome = read_csv("a\x1b[2J,b\n1,\x1b[31m\n", "", "print(t); t[\"c\"]").fails(&["no column"]);
    assert!(!outcome.stderr.contains('\x1b') && !outcome.stdout.contains('\x1b'));
}

fn safetensors(dtype: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header =
        format!(r#"{{"t":{{"dtype":"{dtype}","shape":{shape},"data_offsets":[0,{}]}}}}"#, data.len());
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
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
    Folder::new().eval("load(\"x.npy\")").fails(&[".safetensors"]);
}

fn idx(shape: &[u32], data: &[u8]) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(sizes).chain(data.iter().copied()).collect()
}

/// The same images for training, gzipped, and for testing, plain.
pub fn idx_folder(shape: &[u32], images: &[u8], labels: &[u8]) -> Folder {
    let (images, labels) = (idx(shape, images), idx(&shape[..1], labels));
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
fn bad_idx_files_are_refused() {
    let zipped = gzip(&idx(&[1, 1, 2], &[1, 2]));
    for (contents, phrase) in [
        (Vec::new(), "no IDX header"),
        (b"<html>Not Found".to_vec(), "it starts with"),
        (idx(&[1, 1, 2], &[1]), "ends after 1"),
        (idx(&[1, 1, 2], &[1, 2, 3]), "more than the 2 bytes"),
        (idx(&[u32::MAX; 3], &[]), "claims"),
        (idx(&[2, 1, 1], &[1, 2]), "has 1 labels"),
        (zipped[..zipped.len() - 4].to_vec(), "cannot read"),
    ] {
        let folder = idx_folder(&[1, 1, 2], &[1, 2], &[0]).with("t10k-images-idx3-ubyte", contents);
        folder.eval("datasets::mnist(\".\")").fails(&["t10k-images-idx3-ubyte", phrase]);
    }
    Folder::new().eval("datasets::mnist(\".\")").fails(&["has no train-images", "dataset-fashion-mnist"]);
}

/// Six batches of one image, whose label is the batch's number and whose planes are 1, 2 and 3.
fn cifar_batches() -> Vec<(String, Vec<u8>)> {
    let names = (1..=5).map(|number| format!("data_batch_{number}")).chain(["test_batch".to_owned()]);
    let record = |label| [&[label][..], &[1; 1024], &[2; 1024], &[3; 1024]].concat();
    names.zip(1..).map(|(name, label)| (format!("cifar-10-batches-bin/{name}.bin"), record(label))).collect()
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
    let folder = cifar_batches().into_iter().fold(folder, |folder, (name, bytes)| folder.with(&name, bytes));
    for path in [".", "cifar-10-batches-bin", "packed", "packed/cifar-10-binary.tar.gz"] {
        let script = format!(
            "let d = datasets::cifar10({path:?}); print(d.x_train.shape); print(d.x_test[[0, 31, 31]].to_array());
            print(d.y_train.to_array() + d.y_test.to_array());"
        );
        folder.eval(&script).prints("[5, 32, 32, 3]\n[1, 2, 3]\n[[1], [2], [3], [4], [5], [6]]");
    }
}

#[test]
fn missing_or_bad_cifar10_says_where_to_get_it() {
    let whole = archive(&cifar_batches());
    let mut short = cifar_batches();
    short[2].1.pop();
    for bad in [&whole[..whole.len() / 2], &archive(&cifar_batches()[1..]), &archive(&short), &[b'x'; 2000]] {
        Folder::new()
            .with("c.tar.gz", bad)
            .eval("datasets::cifar10(\"c.tar.gz\")")
            .fails(&["c.tar.gz", "https://"]);
    }
    Folder::new().eval("datasets::cifar10(\"nowhere\")").fails(&["no CIFAR-10 at nowhere", "https://"]);
}
