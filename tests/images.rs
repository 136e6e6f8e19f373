//! Single images, and datasets of them in folders.

use std::fs;

use crate::harness::{Folder, root};

fn png(size: [u32; 2], color: png::ColorType, depth: png::BitDepth, data: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, size[1], size[0]);
    encoder.set_color(color);
    encoder.set_depth(depth);
    if color == png::ColorType::Indexed {
        encoder.set_palette(&[10, 20, 30, 255, 0, 0][..]);
        encoder.set_trns(&[7][..]);
    }
    encoder
        .write_header()
        .unwrap()
        .write_image_data(data)
        .unwrap();
    bytes
}

fn grey(size: [u32; 2], data: &[u8]) -> Vec<u8> {
    png(size, png::ColorType::Grayscale, png::BitDepth::Eight, data)
}

#[test]
fn every_kind_of_png_gives_the_channels_that_are_asked_for() {
    use png::BitDepth::{Eight, One, Sixteen};
    use png::ColorType::{Grayscale, GrayscaleAlpha, Indexed, Rgb};
    for (contents, mode, expected) in [
        (
            png([1, 2], Rgb, Eight, &[10, 20, 30, 255, 0, 0]),
            "grayscale",
            "[[18], [76]]",
        ),
        (
            png([1, 2], Indexed, One, &[0x40]),
            "rgb",
            "[[10, 20, 30], [255, 0, 0]]",
        ),
        (
            png([1, 2], Indexed, One, &[0x40]),
            "rgba",
            "[[10, 20, 30, 7], [255, 0, 0, 255]]",
        ),
        (
            png([1, 2], Grayscale, Sixteen, &[0x12, 0x34, 0xff, 0xff]),
            "rgb",
            "[[18, 18, 18], [255, 255, 255]]",
        ),
        (
            png([1, 2], GrayscaleAlpha, Eight, &[1, 2, 3, 4]),
            "grayscale",
            "[[1], [3]]",
        ),
    ] {
        // What a file holds counts, not what it is called.
        let script = format!(
            "let x = load_img(\"a.jpg\", {mode:?});
            assert(x.dtype == \"uint8\");
            print(x[0].to_array())"
        );
        Folder::new()
            .with("a.jpg", contents)
            .eval(&script)
            .prints(expected);
    }
}

#[test]
fn an_image_is_resized_with_the_centres_of_its_pixels_lined_up() {
    let folder = Folder::new().with("a/a.png", grey([1, 6], &[0, 40, 80, 120, 160, 240]));
    for (options, expected) in [
        ("target_size: [1, 2]", "[40, 160]"),
        ("target_size: [1, 2], keep_aspect_ratio: true", "[80, 120]"),
        (
            "target_size: [1, 2], interpolation: \"bilinear\"",
            "[50, 160]",
        ),
    ] {
        folder
            .eval(&format!(
                "print(load_img(\"a/a.png\", \"grayscale\", #{{ {options} }}).flatten().to_array())"
            ))
            .prints(expected);
    }
    let script = "let data = image_dataset_from_directory(\".\", #{
            image_size: [1, 3], color_mode: \"grayscale\"
        });
        print(Sequential([Input([1, 3, 1]), Flatten()]).predict(data).to_array())";
    folder.eval(script).prints("[[20.0, 100.0, 200.0]]");
}

#[test]
fn a_saved_image_reads_back() {
    let script = r#"let x = random_int([5, 7, 4], 0, 256);
        save_img("a.png", x, #{ scale: false });
        assert_close(load_img("a.png", "rgba"), x);
        save_img("b.PNG", tensor([[-1.0, 0.0, 3.0]]));
        print(load_img("b.PNG", "grayscale").flatten().to_array());
        let smooth = (
            arange(20).reshape([20, 1, 1]) * 2 + arange(30).reshape([30, 1]) + tensor([0, 60, 120])
        );
        save_img("c.jpg", smooth, #{ scale: false, quality: 95 });
        assert_close(load_img("c.jpg"), smooth, #{ atol: 3 });"#;
    Folder::new().eval(script).prints("[0, 63, 255]");
}

#[test]
fn mistakes_with_images_say_what_to_do() {
    for (script, phrase) in [
        (r#"save_img("a.png", ones([2, 4, 4, 3]))"#, "x[0]"),
        (
            r#"save_img("a.png", full([2, 2], 300), #{ scale: false })"#,
            "from 300 to 300",
        ),
        (r#"save_img("a.png", full([2, 2], nan))"#, "NaN"),
        (
            r#"save_img("a.png", eye(2), #{ quality: 90 })"#,
            "no quality",
        ),
        (r#"save_img("a.jpg", ones([2, 2, 4]))"#, "no alpha"),
        (r#"save_img("a.gif", eye(2))"#, ".png or .jpg"),
        (r#"load_img("none.png")"#, "script_dir()"),
        (
            r#"save_img("a.png", eye(2)); load_img("a.png", "greyscale")"#,
            "did you mean \"grayscale\"?",
        ),
        (
            r#"save_img("a.png", eye(2)); load_img("a.png", #{ target_size: [0, 2] })"#,
            "[height, width]",
        ),
    ] {
        Folder::new().eval(script).fails(&[phrase]);
    }
}

#[test]
fn bad_images_are_refused_before_their_pixels_are_allocated() {
    let folder = Folder::new();
    folder
        .eval("save_img(\"a.jpg\", random_uniform([64, 64, 3]))")
        .succeeds();
    let jpeg = fs::read(folder.path("a.jpg")).unwrap();
    let good = grey([2, 2], &[1, 2, 3, 4]);
    let png_claiming = |side: u32| {
        let mut bytes = good.clone();
        let mut crc = flate2::Crc::new();
        bytes[16..24].copy_from_slice(&[side.to_be_bytes(); 2].concat());
        crc.update(&bytes[12..29]);
        bytes[29..33].copy_from_slice(&crc.sum().to_be_bytes());
        bytes
    };
    let mut tall = jpeg.clone();
    let mut flipped = good.clone();
    tall[jpeg
        .windows(2)
        .position(|marker| marker == [0xff, 0xc0])
        .unwrap()
        + 5..][..4]
        .copy_from_slice(&[0x20, 0, 0x20, 0]);
    flipped[good.len() - 22] ^= 1;
    for (contents, phrase) in [
        (Vec::new(), "it is empty"),
        (b"GIF89a".to_vec(), "not a whole GIF image"),
        (b"RIFF\0\0\0\0WEBP".to_vec(), "not a whole WebP image"),
        (good[..good.len() - 20].to_vec(), "not a whole PNG"),
        (flipped, "not a whole PNG"),
        (png_claiming(1_000_000), "the limit is 120000000"),
        (png_claiming(10_000), "bytes cannot hold"),
        (grey([2000, 2000], &[0; 4_000_000]), "no room for 4"),
        (jpeg[..jpeg.len() * 2 / 3].to_vec(), "not a whole JPEG"),
        (tall, "bytes cannot hold"),
    ] {
        let outcome = Folder::new().with("a.png", contents).run(&[
            "--memory-limit",
            "1MB",
            "-e",
            "load_img(\"a.png\")",
        ]);
        outcome.fails(&["cannot read a.png", phrase]);
    }
}

/// Ten dark images and ten light ones, each of one shade of its own, among what else such folders
/// have.
fn pets() -> Folder {
    let folder = Folder::new()
        .with("pets/cat/._0.png", "junk")
        .with("pets/.ipynb_checkpoints/a.png", "junk")
        .with("pets/dog/Thumbs.db", "junk");
    (0..10).fold(folder, |folder, number| {
        let dog = format!(
            "pets/dog/{}{number}.PNG",
            if number < 5 { "" } else { "more/" }
        );
        folder
            .with(&format!("pets/cat/{number}.png"), grey([1, 1], &[number]))
            .with(&dog, grey([2, 3], &[200 + number; 6]))
    })
}

const SHADES: &str = "fn pets(options) { \
        image_dataset_from_directory(\"pets\", #{ image_size: [2, 2], batch_size: 3 } + options) \
    }
    fn shades(data) { \
        Sequential([Input([2, 2, 3]), GlobalMaxPooling2D()]).predict(data)[[.., 0]].round() \
    }";

#[test]
fn a_folder_of_images_for_each_class_is_a_dataset() {
    let script = r#"let data = pets(#{});
        print(data);
        print(data.class_names);
        assert(data.file_paths[19].ends_with("9.PNG"));
        assert_close(shades(data), concatenate([arange(10), arange(10) + 200]));
        assert_close(data.labels, arange(20) >= 10);
        let swapped = pets(#{ class_names: ["dog", "cat"] });
        assert_close(swapped.labels, shades(swapped) < 100);
        assert_close(shades(pets(#{ labels: () })), shades(data));
        assert_close(pets(#{ labels: arange(20) }).labels, arange(20));
        for setting in [
            ["int", 2, "softmax", "sparse_categorical"],
            ["categorical", 2, "softmax", "categorical"],
            ["binary", 1, "sigmoid", "binary"]
        ] {
            let losses = [];
            for round in 0..2 {
                set_seed(3);
                let data = pets(#{ label_mode: setting[0] });
                let model = Sequential([
                    Input([2, 2, 3]),
                    Rescaling(0.01, -1),
                    Flatten(),
                    Dense(setting[1], #{ activation: setting[2] })
                ]);
                model.compile(SGD(0.1), `${setting[3]}_crossentropy`, #{ metrics: ["accuracy"] });
                losses.push(model.fit(data, #{ epochs: 3, verbose: 0 }).loss);
                assert(model.evaluate(data).accuracy == 1);
            }
            assert(losses[0] == losses[1]);
        }"#;
    let outcome = pets()
        .eval(&format!("{SHADES} {script}"))
        .prints("dataset of 20 images\n[\"cat\", \"dog\"]");
    assert!(!outcome.stderr.contains("warning"), "{}", outcome.stderr);
}

#[test]
fn the_subsets_of_a_split_share_no_image_even_from_two_calls() {
    let script = r#"let both = pets(#{ validation_split: 0.4, subset: "both" });
        random_uniform([1]);
        let held_out = pets(#{ validation_split: 0.4, subset: "validation", shuffle: false });
        assert(
            held_out.file_paths == both[1].file_paths
                && held_out.labels.len() == 8
                && held_out.labels.std().item() > 0
        );
        assert_close(concatenate(both.map(|part| shades(part))).sort(), shades(pets(#{})));
        let other = pets(#{ validation_split: 0.4, subset: "validation", seed: 5 });
        assert((shades(other).sort() != shades(held_out)).any());
        assert_close(other.labels, shades(other) > 100);"#;
    pets().eval(&format!("{SHADES} {script}")).succeeds();
}

#[test]
fn mistakes_with_a_folder_of_images_say_what_to_do() {
    let folder = pets()
        .with("pets/rat/a.png", "<html>")
        .with("pets/rat/b.tif", "II")
        .with("pets/stray.png", "");
    for (script, phrases) in [
        (
            "shades(pets(#{}))",
            &[
                "a.png: it is not a PNG, JPEG",
                "b.tif are left out",
                "stray.png are in no class's folder",
            ][..],
        ),
        (
            "pets(#{ class_names: [\"dgo\"] })",
            &["no folder \"dgo\"", "did you mean dog?"],
        ),
        (
            "pets(#{ label_mode: \"binary\" })",
            &["there are 3: cat, dog, rat"],
        ),
        ("pets(#{ validation_split: 0.2 })", &["go together"]),
        (
            "pets(#{ validation_split: 0.01, subset: \"both\" })",
            &["no images on one side"],
        ),
        ("pets(#{ labels: [0, 1] })", &["22 images"]),
        (
            "pets(#{ batch_size: 0 })",
            &["batch_size must be at least 1"],
        ),
        (
            "image_dataset_from_directory(\"pets/cat\")",
            &["labels: ()"],
        ),
        (
            "image_dataset_from_directory(\"nowhere\")",
            &["cannot read nowhere"],
        ),
        (
            "dataset(ones([2])).class_names",
            &["only a dataset from image_dataset_from_directory"],
        ),
    ] {
        folder.eval(&format!("{SHADES} {script}")).fails(phrases);
    }
}

#[test]
fn a_dataset_resizes_as_the_resizing_layer_does() {
    let script = r#"save_img("a/a.png", random_uniform([13, 30, 3]));
        for method in ["bilinear", "nearest"] {
            let data = image_dataset_from_directory(".", #{
                image_size: [20, 7], interpolation: method
            });
            let expected = Resizing(20, 7, method)
                .apply(load_img("a/a.png").expand_dims(0))
                .reshape([1, -1]);
            assert_close(
                Sequential([Input([20, 7, 3]), Flatten()]).predict(data), expected, #{ atol: 1e-3 }
            );
        }"#;
    Folder::new().with("a/a.png", "").eval(script).succeeds();
}

#[test]
fn a_fit_on_files_that_fails_in_mid_epoch_resumes_to_the_same_bits() {
    for data in [
        "pets(#{})",
        "dataset(\"x.npy\", arange(20), #{ batch_size: 3, shuffle: true })",
    ] {
        let script = |fails_at: i32| {
            format!(
                "{SHADES} save(\"x.npy\", random_uniform([20, 2, 2, 3])); let steps = 0;
                let model = Sequential([Input([2, 2, 3]), Flatten(), Dense(1)]); \
                    model.compile(\"adam\", \"mae\");
                let trouble = LambdaCallback(#{{ on_batch_begin: |batch, logs| {{ steps += 1; \
                    if steps == {fails_at} {{ throw \"trouble\"; }} }} }});
                let history = model.fit({data}, #{{ epochs: 3, \
                    callbacks: [BackupAndRestore(\"backup\", 1), trouble] }});
                print([history, model.get_weights()[0].to_array()]); print(steps);"
            )
        };
        let folder = pets();
        let calm = folder.eval(&script(0)).succeeds().stdout;
        folder.eval(&script(11)).fails(&["trouble"]);
        folder
            .eval(&script(0))
            .prints(&calm.replace("\n21\n", "\n11"));
    }
}

#[test]
fn bmp_gif_and_webp_are_read_whatever_their_names() {
    let mut folder = Folder::new();
    for format in ["bmp", "gif", "webp"] {
        let bytes = std::fs::read(root().join(format!("tests/fixtures/ramp.{format}"))).unwrap();
        folder = folder
            .with(&format!("all/a/ramp.{format}"), &bytes)
            .with(&format!("all/b/{format}.jpg"), &bytes)
            .with(&format!("cut.{format}"), &bytes[..bytes.len() - 12]);
        let outcome = folder.eval(&format!("load_img(\"cut.{format}\")"));
        outcome.fails(&["cannot read cut", "it is not a whole"]);
    }
    let script = r#"let data = image_dataset_from_directory("all", #{ image_size: [3, 5] });
        assert_close(Sequential([Input([3, 5, 3]), Flatten()]).predict(data), (arange(45) * 5).tile([6, 1]));"#;
    folder.eval(script).succeeds();
}
