//! NumPy's files, writing tensors, and data that is converted or read only a batch at a time.

use std::fs;
use std::io::{Cursor, Write};

use crate::files::gzip;
use crate::harness::{Folder, assert_errors, assert_prints, eval, root};

fn npy(descr: &str, is_fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    let header = format!("{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}\n");
    [
        b"\x93NUMPY\x02\0",
        &(header.len() as u32).to_le_bytes()[..],
        header.as_bytes(),
        data,
    ]
    .concat()
}

fn npz(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        let stored = zip::write::SimpleFileOptions::default()
            .compression_method(zip::CompressionMethod::Stored);
        archive.start_file(*name, stored).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn what_numpy_wrote_is_read() {
    let halves = "[[0.0, 0.5, 1.0], [1.5, 2.0, 2.5]]";
    let around_zero = "int32 [[-3, -2, -1], [0, 1, 2]]";
    assert_prints(
        "let d = load(\"tests/fixtures/numpy_compressed.npz\");
        fn show(t) { `${t.dtype} ${t.to_array()}` }",
        &[
            ("show(d.float64)", &format!("float32 {halves}")),
            ("show(d.big)", &format!("float32 {halves}")),
            ("show(d.half)", &format!("float16 {halves}")),
            (
                "show(load(\"tests/fixtures/array_v1.npy\"))",
                &format!("float32 {halves}"),
            ),
            ("show(d.int64)", around_zero),
            ("show(d.big_short)", around_zero),
            (
                "show(d.fortran)",
                "int32 [[[0, 1], [2, 3], [4, 5]], [[6, 7], [8, 9], [10, 11]]]",
            ),
            (
                "show(d.flags)",
                "bool [[false, false, false], [true, true, true]]",
            ),
            ("show(d.bytes)", "uint8 [[0, 50, 100], [150, 200, 250]]"),
            ("show(d.scalar)", "float32 1.5"),
            ("d.empty.shape", "[0, 3]"),
            (
                "load(\"tests/fixtures/numpy_compressed.npz\", #{ only: [\"big\"] }).keys()",
                "[\"big\"]",
            ),
        ],
    );
}

#[test]
fn what_is_written_has_the_bytes_of_the_first_version() {
    let folder = Folder::new();
    let script = "let x = arange(6).reshape([2, 3]) / 2;
        save(\"array_v1.npy\", x);
        for end in [\"npz\", \"safetensors\"] {
            save(`arrays_v1.${end}`, #{ x: x, y: arange(2) });
        }";
    folder.eval(script).succeeds();
    for name in ["array_v1.npy", "arrays_v1.npz", "arrays_v1.safetensors"] {
        assert_eq!(
            fs::read(folder.path(name)).unwrap(),
            fs::read(root().join("tests/fixtures").join(name)).unwrap(),
            "{name}"
        );
    }
}

#[test]
fn every_type_and_shape_comes_back_as_it_was_saved() {
    let script = r#"for dtype in ["float32", "float16", "bfloat16", "int32", "uint8", "bool"] {
        for shape in [[], [0, 2], [3], [300, 1, 70]] {
            let x = random_int(shape, 0, 200).astype(dtype);
            save("a.safetensors", #{ skipped: ones([9]), x: x });
            let back = [load("a.safetensors", #{ only: "x" }).x];
            if dtype != "bfloat16" {
                save("a.npy", x); save("a.npy.gz", x); save("a.NPZ", #{ x: x });
                back += [load("a.npy"), load("a.npy.gz"), load("a.NPZ").x];
            }
            for t in back { assert(t.dtype == dtype); assert_close(t, x, #{ rtol: 0, atol: 0 }); }
        }
    }"#;
    Folder::new().eval(script).succeeds();
}

#[test]
fn mistakes_with_save_and_load_say_what_to_do() {
    for (script, phrase) in [
        (
            r#"save("a.npy", ones([1]).astype("bfloat16"))"#,
            "NumPy has no bfloat16",
        ),
        (r#"save("a.npy", #{ x: 1 })"#, "must be a tensor"),
        (r#"save("a.npz", ones([1]))"#, "#{ x: x, y: y }"),
        (
            r#"save("a.safetensors", #{ "__metadata__": 1 })"#,
            "keeps the name",
        ),
        (r#"save("a.csv", ones([1]))"#, "write_csv"),
        (r#"save("a.npy")"#, "nothing to write"),
        (r#"load("a.csv")"#, "use read_csv"),
        (r#"load("a.npy", #{ only: "x" })"#, "only is for"),
        (
            r#"save("b.npz", #{ train: 1 }); load("b.npz", #{ only: "trian" })"#,
            "did you mean train?",
        ),
    ] {
        Folder::new().eval(script).fails(&[phrase]);
    }
}

#[test]
fn bad_npy_files_are_refused_before_anything_is_allocated() {
    let good = npy("'<f4'", false, "(2,)", &[0; 8]);
    for (contents, phrase) in [
        (Vec::new(), "not a .npy file"),
        (npz(&[]), "not a .npy file"),
        (
            b"version https://git-lfs.github.com/spec/v1".to_vec(),
            "git lfs pull",
        ),
        (good[..20].to_vec(), "ends too soon"),
        (good[..good.len() - 1].to_vec(), "cut short"),
        ([&good[..], &good].concat(), "more follows"),
        (gzip(&[&good[..], &good].concat()), "more follows"),
        (b"\x93NUMPY\x04\0\0\0\0\0".to_vec(), "version is 4"),
        (
            b"\x93NUMPY\x02\0\xff\xff\xff\xff".to_vec(),
            "claims 4294967295 bytes",
        ),
        (
            npy("'<f4'", false, "(1000000000, 1000)", &[0; 8]),
            "claims [1000000000, 1000]",
        ),
        (
            gzip(&npy("'<f4'", false, "(1000000, 1000)", &[0; 8])),
            "cannot unpack to that much",
        ),
        (
            npy("'<f4'", false, "(4294967296, 4294967296, 0)", &[]),
            "too many elements",
        ),
        (npy("'<f4'", false, "(-1,)", &[]), "not NumPy's"),
        (npy("'<f4'", false, &"(".repeat(9000), &[]), "not NumPy's"),
        (
            npy("'|u1'", false, "(1, 1, 1, 1, 1, 1, 1)", &[0]),
            "at most 6 axes",
        ),
        (
            npy(
                "'<i8'",
                false,
                "(2,)",
                &[0i64, 1 << 31].map(i64::to_le_bytes).concat(),
            ),
            "element 1 is 2147483648, which int32 cannot hold",
        ),
        (
            npy("'>f8'", false, "()", &1e39f64.to_be_bytes()),
            "1e39, which float32 cannot hold",
        ),
        (npy("'|O'", false, "(1,)", b"pickle"), "pickled"),
        (npy("'<V2'", false, "(1,)", &[0; 2]), "bfloat16"),
        (
            npy("[('a', '<f4')]", false, "(1,)", &[0; 4]),
            "named fields",
        ),
    ] {
        let outcome = Folder::new().with("a.npy", contents).run(&[
            "--memory-limit",
            "1MB",
            "-e",
            "load(\"a.npy\")",
        ]);
        outcome.fails(&["cannot read a.npy", phrase]);
    }
}

#[test]
fn bad_npz_files_are_refused() {
    let array = npy("'<f4'", false, "(2,)", b"elements");
    let good = npz(&[("x.npy", &array)]);
    let changed = |mark: &[u8], offset: usize, new: &[u8]| {
        let mut bytes = good.clone();
        let at = good
            .windows(mark.len())
            .position(|window| window == mark)
            .unwrap()
            + offset;
        bytes[at..at + new.len()].copy_from_slice(new);
        bytes
    };
    let claiming = |bytes: u32| changed(b"PK\x01\x02", 24, &bytes.to_le_bytes());
    for (contents, phrase) in [
        (good[..good.len() - 9].to_vec(), "not a whole zip archive"),
        (array.clone(), "it is a .npy file"),
        (changed(b"elements", 0, b"E"), "checksum"),
        (claiming(4_000_000_000), "decompression bomb"),
        (claiming(200_000_000), "unpack to 200000000"),
        (
            npz(&[
                ("x.npy", &array),
                ("names.npy", &npy("'|O'", false, "(0,)", &[])),
            ]),
            "array \"names\": it holds pickled",
        ),
    ] {
        Folder::new()
            .with("a.npz", contents)
            .eval("load(\"a.npz\")")
            .fails(&["cannot read a.npz", phrase]);
    }
}

const IDENTITY: &str = "let same = Sequential([Input([3]), Lambda(|x| x * 1)]);";

#[test]
fn a_dataset_over_files_trains_as_the_same_tensors_do() {
    let rows: Vec<u8> = (0..150)
        .flat_map(|at| (f64::from(at) / 100.0).to_be_bytes())
        .collect();
    let script = r#"let x = load("x.npy");
        let y = (x[[.., 0]] > 0.7).astype("uint8");
        let w = linspace(1, 2, 50);
        save("y.npy", y);
        fn trained(data) {
            set_seed(1);
            let model = Sequential([Input([3]), Dense(2)]);
            model.compile("sgd", SparseCategoricalCrossentropy(#{ from_logits: true }));
            [
                model.fit(data, #{ epochs: 2, validation_data: data, verbose: 0 }),
                model.predict(data).to_array()
            ]
        }
        assert(
            trained(dataset("x.npy", "y.npy", w, #{ batch_size: 8 }))
                == trained(dataset(x, y, w, #{ batch_size: 8 }))
        );
        assert_close(same.predict(dataset(["x.npy"], #{ shuffle: true })), x);"#;
    Folder::new()
        .with("x.npy", npy("'>f8'", false, "(50, 3)", &rows))
        .eval(&format!("{IDENTITY} {script}"))
        .succeeds();
}

#[test]
fn each_epoch_takes_every_row_of_the_files_once_in_an_order_that_the_seed_decides() {
    // With no learning, each batch of one has its row's number for a loss.
    let script = r#"save("x.npy", ones([20, 1]));
        save("y.npy", arange(20));
        fn rows(seed) {
            set_seed(seed);
            let model = Sequential([Input([1]), Dense(1, #{ kernel_initializer: "zeros" })]);
            model.compile(SGD(0), "mae");
            let data = dataset("x.npy", "y.npy", #{ batch_size: 1, shuffle: true });
            tensor(
                model.fit(data, #{ epochs: 40, steps_per_epoch: 1, verbose: 0 }).loss
            ).reshape([2, 20])
        }
        let seen = rows(1);
        for pass in 0..2 {
            assert_close(seen[pass].sort(), arange(20));
            assert((seen[pass] != arange(20)).sum() > 14);
        }
        assert((seen[0] != seen[1]).any());
        assert((seen != rows(2)).any());
        assert_close(seen, rows(1));"#;
    Folder::new().eval(script).succeeds();
}

#[test]
fn files_far_larger_than_the_memory_limit_can_be_trained_on() {
    let folder = Folder::new()
        .with("x.npy", npy("'|u1'", false, "(40000, 1000)", &[]))
        .with("y.npy", npy("'<f2'", false, "(40000,)", &[0; 80_000]));
    let x = fs::File::options()
        .append(true)
        .open(folder.path("x.npy"))
        .unwrap();
    x.set_len(x.metadata().unwrap().len() + 40_000_000).unwrap();
    let script = r#"let model = Sequential([Input([1000]), Dense(1)]);
        model.compile("sgd", "mse");
        let data = dataset("x.npy", "y.npy", #{ batch_size: 100, shuffle: true });
        let before = memory().heap_bytes;
        let check = LambdaCallback(#{
            on_epoch_end: |epoch, logs| assert(memory().heap_bytes - before < 2e6)
        });
        print(model.fit(data, #{ callbacks: [check], verbose: 0 }).loss);
        load("x.npy");"#;
    let outcome = folder
        .run(&["--memory-limit", "1MB", "-e", script])
        .fails(&["cannot read x.npy: out of memory"]);
    assert_eq!(outcome.stdout, "[0.0]\n");
}

#[test]
fn mistakes_with_a_dataset_over_files_name_the_file_and_the_row() {
    let setup = r#"let x = ones([40, 3]);
        save("x.npy", x);
        save("short.npy", arange(39));
        save("ids.npy", arange(40));
        x[37] = nan;
        save("nan.npy", x.astype("float16"));
        save("x.npy.gz", x);
        let model = Sequential([Input([3]), Dense(39, #{ activation: "softmax" })]);
        model.compile("sgd", "sparse_categorical_crossentropy");"#;
    let folder = Folder::new().with("fortran.npy", npy("'|u1'", true, "(2, 3)", &[0; 6]));
    for (script, phrase) in [
        (
            r#"dataset("x.npy", "short.npy")"#,
            "x.npy has 40 samples but short.npy has 39",
        ),
        (r#"dataset("x.npz")"#, "only .npy files"),
        (r#"dataset("x.npy.gz")"#, "it is gzipped"),
        (r#"dataset("fortran.npy")"#, "np.ascontiguousarray"),
        (
            r#"model.fit(dataset("nan.npy", zeros([40]), #{ shuffle: true }))"#,
            "nan.npy: row 37 has a NaN",
        ),
        (
            r#"model.fit(dataset("x.npy", "ids.npy"))"#,
            "the dataset's batch 1: 39 is not a class id",
        ),
    ] {
        folder.eval(&format!("{setup} {script}")).fails(&[phrase]);
    }
}

#[test]
fn a_generators_labels_are_checked_before_they_are_learnt() {
    let setup = "let model = Sequential([Input([1]), Dense(1, #{ activation: \"sigmoid\" })]);
        model.compile(\"sgd\", \"binary_crossentropy\");
        let data = generator(|step| [ones([2, 1]), full([2], step)], #{ steps: 3 });";
    let phrases = &["the generator's batch 2", "needs targets from 0 to 1"][..];
    assert_errors(
        setup,
        &[
            ("model.fit(data)", phrases),
            ("model.evaluate(data)", phrases),
        ],
    );
}

#[test]
fn narrow_data_is_converted_a_batch_at_a_time() {
    let script = "for dtype in [\"uint8\", \"float16\", \"bfloat16\"] {
        let x = ones([20000, 50], #{ dtype: dtype }); let y = zeros([20000, 50], #{ dtype: dtype });
        let model = Sequential([Input([50]), Rescaling(0.5), Dense(50, \
            #{ activation: \"softmax\" })]);
        model.compile(\"sgd\", \"categorical_crossentropy\", #{ metrics: [\"accuracy\"] });
        let head = Sequential([Input([50]), Dense(1)]);
        for work in [|| model.fit(x, y, #{ validation_split: 0.5, verbose: 0 }), \
            || model.evaluate(x, y), || head.predict(x)] {
            reset_peak(); let before = memory().bytes; work.call();
            // As float32, either of the two would take 4 MB.
            assert(memory().peak_bytes - before < 200000, `${dtype}: ${memory()}`);
        }
    }";
    eval(script).succeeds();
}
