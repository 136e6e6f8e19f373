//! Models go to and from bytes just as they go to and from files.

use std::fs;
use std::path::{Path, PathBuf};

use nnscript_core::{Engine, ErrorKind};
use nnscript_io::{load_model, load_model_from_bytes, save_model, save_model_to_bytes};

const MODELS: [&str; 2] = ["model_v1.safetensors", "keras_3_16.keras"];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/fixtures")
        .join(name)
}

#[test]
fn saving_to_bytes_gives_the_contents_of_the_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    for name in MODELS {
        let model = load_model(&Engine::cpu(), fixture(name)).unwrap();
        save_model(&model, &path).unwrap();
        assert!(
            save_model_to_bytes(&model).unwrap() == fs::read(&path).unwrap(),
            "{name}"
        );
    }
}

#[test]
fn loading_bytes_gives_the_same_model_as_loading_the_file() {
    for name in MODELS {
        let bytes = fs::read(fixture(name)).unwrap();
        let from_bytes = load_model_from_bytes(&Engine::cpu(), &bytes).unwrap();
        let from_file = load_model(&Engine::cpu(), fixture(name)).unwrap();
        let expected = save_model_to_bytes(&from_file).unwrap();
        assert!(
            save_model_to_bytes(&from_bytes).unwrap() == expected,
            "{name}"
        );
    }
}

#[test]
fn truncated_bytes_are_refused_and_leave_nothing_behind() {
    let engine = Engine::cpu();
    for name in MODELS {
        let bytes = fs::read(fixture(name)).unwrap();
        for length in [0, 1, 8, 9, bytes.len() / 2] {
            let error = load_model_from_bytes(&engine, &bytes[..length])
                .err()
                .unwrap();
            assert_eq!(error.kind(), ErrorKind::File);
            assert!(
                error.message().starts_with("cannot read the bytes: "),
                "{error}"
            );
        }
    }
    assert_eq!(engine.memory().tensors, 0);
}
