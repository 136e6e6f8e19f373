//! Runs the command, and checks what it did.

use std::env::var_os;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

/// A compiled model `model` with data `x` and `y`, for scripts that need any. It is one line long.
pub const SMALL_MODEL: &str = "let x = random_normal([16, 3]); \
    let y = x.matmul(tensor([[1.0], [-2.0], [0.5]])); \
    let model = Sequential([Input([3]), Dense(1)]); \
    model.compile(#{ optimizer: SGD(0.1), loss: \"mse\" });";

/// The repository. `NNSCRIPT_TEST_ROOT` and `NNSCRIPT_TEST_BINARY` let tests that were built
/// elsewhere run here.
pub fn root() -> &'static Path {
    static GIVEN: LazyLock<Option<OsString>> = LazyLock::new(|| var_os("NNSCRIPT_TEST_ROOT"));
    GIVEN.as_ref().map_or(
        Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap(),
        Path::new,
    )
}

/// The command, on the device that `NNSCRIPT_TEST_DEVICE` names if that is set.
pub fn nnscript() -> Command {
    let mut command = bare_nnscript();
    command.args(
        var_os("NNSCRIPT_TEST_DEVICE")
            .into_iter()
            .flat_map(|device| ["--device".into(), device]),
    );
    command
}

pub fn bare_nnscript() -> Command {
    let mut command = Command::new(
        var_os("NNSCRIPT_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_nnscript").into()),
    );
    command.current_dir(root()).env("HF_HUB_OFFLINE", "1");
    command
}

/// Runs the command in the repository's root.
pub fn run(arguments: &[&str]) -> Outcome {
    Outcome::of(nnscript().args(arguments))
}

pub fn eval(script: &str) -> Outcome {
    run(&["-e", script])
}

/// Checks what each expression prints, after `setup`.
#[track_caller]
pub fn assert_prints(setup: &str, cases: &[(&str, &str)]) {
    let prints: String = cases
        .iter()
        .map(|(expression, _)| format!("print({expression});\n"))
        .collect();
    let outcome = eval(&format!("{setup}\n{prints}")).succeeds();
    assert_eq!(
        outcome.stdout.lines().count(),
        cases.len(),
        "{}",
        outcome.stdout
    );
    for ((expression, expected), printed) in cases.iter().zip(outcome.stdout.lines()) {
        assert_eq!(printed, *expected, "for {expression}");
    }
}

/// Checks that each script, after `setup`, fails with a message that has all of its phrases.
#[track_caller]
pub fn assert_errors(setup: &str, cases: &[(&str, &[&str])]) {
    for (script, phrases) in cases {
        eval(&format!("{setup}\n{script}")).fails(phrases);
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(
            self.code,
            Some(code),
            "stdout:\n{}\nstderr:\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn prints(self, expected: &str) -> Self {
        let outcome = self.succeeds();
        assert_eq!(outcome.stdout.trim_end(), expected);
        outcome
    }

    /// Checks stderr, apart from the script's own line where an error quotes it.
    #[track_caller]
    pub fn says(self, phrases: &[&str]) -> Self {
        let is_quote = |line: &str| {
            line.split_once(" | ")
                .is_some_and(|(number, _)| number.parse::<u32>().is_ok())
        };
        let message = self
            .stderr
            .lines()
            .filter(|line| !is_quote(line))
            .collect::<Vec<_>>()
            .join("\n");
        for phrase in phrases {
            assert!(
                message.contains(phrase),
                "{phrase:?} is not in:\n{}",
                self.stderr
            );
        }
        self
    }

    #[track_caller]
    pub fn fails(self, phrases: &[&str]) -> Self {
        self.exits(1).says(phrases)
    }
}

/// A temporary folder to run the command in.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        let path = self.path(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
        self
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(nnscript().current_dir(self.0.path()).args(arguments))
    }

    pub fn eval(&self, script: &str) -> Outcome {
        self.run(&["-e", script])
    }

    /// Runs a script that has assertions of its own. It must not warn, or leave a tensor alive.
    #[track_caller]
    pub fn checks_itself(self, script: &str) {
        let outcome = self
            .with("test.rhai", script)
            .run(&["test.rhai"])
            .succeeds();
        assert!(!outcome.stderr.contains("warning"), "{}", outcome.stderr);
        outcome.says(&["left alive: 0 tensors"]);
    }
}

/// A test for each of these scripts, which lie beside the caller and check themselves.
macro_rules! scripts {
    ($($name:ident),+) => {$(
        #[test]
        fn $name() {
            let script = include_str!(concat!(stringify!($name), ".rhai"));
            $crate::harness::Folder::new().checks_itself(script);
        }
    )+};
}
pub(crate) use scripts;
