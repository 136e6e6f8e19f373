//! The command line.

use std::io::{IsTerminal, stdin};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, ValueHint, value_parser};
use clap_complete::Shell;

use crate::device::Device;

pub struct Options {
    pub task: Task,
    pub arguments: Vec<(String, String)>,
    pub device: Device,
    pub threads: Option<usize>,
    pub seed: u64,
    pub memory_limit: Option<usize>,
    pub profile: Option<PathBuf>,
    pub quiet: bool,
}

pub enum Task {
    Run(Script),
    Inspect(PathBuf),
    New(PathBuf),
    Doc(Option<String>),
    Definitions,
    Completions(Shell),
}

pub enum Script {
    File(PathBuf),
    Text(String),
    /// Piped in.
    Stdin,
    /// Typed line by line.
    Prompt,
}

/// Reads the command line, or says what is wrong with it and exits with 2.
pub fn parse() -> Options {
    let mut command = command();
    let mut matches = command.get_matches_mut();
    let is_given = |id: &&str| matches.value_source(id) == Some(ValueSource::CommandLine);
    let run_option = ["device", "threads", "seed", "memory-limit", "profile"]
        .into_iter()
        .find(is_given);
    let mut words = matches
        .remove_many::<String>("words")
        .into_iter()
        .flatten()
        .peekable();
    let task = match (matches.remove_subcommand(), matches.remove_one("eval")) {
        (Some((name, _)), code) if code.is_some() || words.peek().is_some() => command
            .error(
                ErrorKind::ArgumentConflict,
                format!("{name} cannot go with a script"),
            )
            .exit(),
        (Some((name, given)), _) => match run_option.filter(|_| name != "inspect") {
            Some(option) => command
                .error(
                    ErrorKind::ArgumentConflict,
                    format!("{name} has no use for --{option}"),
                )
                .exit(),
            None => subcommand(&name, given),
        },
        (None, Some(text)) => Task::Run(Script::Text(text)),
        (None, None) => Task::Run(match words.next() {
            Some(path) => Script::File(path.into()),
            None if stdin().is_terminal() => Script::Prompt,
            None => Script::Stdin,
        }),
    };
    let arguments = words.map(|word| match word.split_once('=') {
        Some((name, value)) if !name.is_empty() => (name.to_owned(), value.to_owned()),
        _ => {
            let why = format!("a script's arguments are written name=value, and {word:?} is not");
            command.error(ErrorKind::InvalidValue, why).exit()
        }
    });
    Options {
        task,
        arguments: arguments.collect(),
        device: matches.remove_one("device").unwrap_or_default(),
        threads: matches
            .remove_one::<NonZeroUsize>("threads")
            .map(usize::from),
        seed: matches.remove_one("seed").unwrap_or(0),
        memory_limit: matches.remove_one("memory-limit"),
        profile: matches.remove_one("profile"),
        quiet: matches.get_flag("quiet"),
    }
}

fn subcommand(name: &str, mut given: ArgMatches) -> Task {
    let task = match name {
        "inspect" => given.remove_one("MODEL").map(Task::Inspect),
        "new" => given.remove_one("DIR").map(Task::New),
        "doc" => Some(Task::Doc(given.remove_one("NAME"))),
        "completions" => given.remove_one("SHELL").map(Task::Completions),
        _ => Some(Task::Definitions),
    };
    task.expect("clap has checked what is required")
}

pub fn command() -> Command {
    let path = |name, hint| {
        Arg::new(name)
            .required(true)
            .value_parser(value_parser!(PathBuf))
            .value_hint(hint)
    };
    let option = |name, value, help| Arg::new(name).long(name).value_name(value).help(help);
    Command::new("nnscript")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .override_usage(
            "nnscript [OPTIONS] SCRIPT [name=value ..]\n       nnscript [OPTIONS] -e CODE \
             [name=value ..]\n       nnscript [OPTIONS]\n       nnscript COMMAND",
        )
        .subcommands([
            Command::new("new")
                .about("Write a first script and its data into a folder")
                .arg(path("DIR", ValueHint::DirPath)),
            Command::new("doc")
                .about("Explain a function or a class, or list them all")
                .arg(Arg::new("NAME")),
            Command::new("inspect")
                .about("Describe a saved model")
                .arg(path("MODEL", ValueHint::FilePath)),
            Command::new("definitions").about("Print a Rhai definition file for editors"),
            Command::new("completions")
                .about("Print completions for a shell")
                .arg(
                    Arg::new("SHELL")
                        .required(true)
                        .value_parser(value_parser!(Shell)),
                ),
        ])
        .args([
            Arg::new("words")
                .num_args(1..)
                .action(ArgAction::Append)
                .value_name("SCRIPT")
                .value_hint(ValueHint::FilePath)
                .help(
                    "A script to run, and then any name=value that overrides a default which it \
                     gives to args()",
                ),
            option("eval", "CODE", "Run this code instead of a file")
                .short('e')
                .allow_hyphen_values(true),
            option(
                "device",
                "NAME",
                "Run on cpu, cuda, cuda:N, or auto for a GPU where one works [default: cpu]",
            )
            .value_parser(Device::parse),
            option("threads", "N", "Use at most this many cores [default: all]")
                .value_parser(value_parser!(NonZeroUsize)),
            option("seed", "N", "Seed the random numbers [default: 0]")
                .value_parser(value_parser!(u64)),
            option(
                "memory-limit",
                "SIZE",
                "Fail rather than hold more than this in tensors, as 517MB or 2GiB",
            )
            .value_parser(size),
            option(
                "profile",
                "FILE",
                "Write where memory and time went, as a page (.html) or a Chrome trace (.json)",
            )
            .value_parser(value_parser!(PathBuf)),
            Arg::new("quiet")
                .long("quiet")
                .short('q')
                .action(ArgAction::SetTrue)
                .help("Show no progress or memory summary"),
        ])
        .after_help("With no script, nnscript gives a prompt, or runs what is piped in.")
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = text
        .parse::<ByteSize>()
        .ok()
        .and_then(|size| usize::try_from(size.as_u64()).ok());
    bytes
        .filter(|&bytes| bytes > 0)
        .ok_or("write a size above zero, such as 517MB (10^6 bytes each) or 2GiB")
}
