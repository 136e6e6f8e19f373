//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Command, value_parser};

use crate::device::Device;

pub struct Options {
    pub script: Script,
    pub arguments: Vec<(String, String)>,
    pub device: Device,
    pub threads: Option<usize>,
    pub seed: u64,
    pub memory_limit: Option<usize>,
    pub profile: Option<PathBuf>,
    pub quiet: bool,
}

pub enum Script {
    File(PathBuf),
    Text(String),
    /// Not a script, but a saved model to describe.
    Inspect(PathBuf),
}

/// Reads the command line, or says what is wrong with it and exits with 2.
pub fn parse() -> Options {
    let mut command = command();
    let mut matches = command.get_matches_mut();
    let mut words = matches.remove_many::<String>("words").into_iter().flatten();
    let script = match matches.remove_one("eval") {
        Some(text) => Script::Text(text),
        None => match words.next() {
            Some(word) if word == "inspect" => match (words.next(), words.next()) {
                (Some(path), None) => Script::Inspect(path.into()),
                _ => command.error(ErrorKind::WrongNumberOfValues, "inspect takes one model file").exit(),
            },
            Some(path) => Script::File(path.into()),
            None => {
                command.error(ErrorKind::MissingRequiredArgument, "give a script, or -e with code").exit()
            }
        },
    };
    let arguments = words.map(|word| match word.split_once('=') {
        Some((name, value)) if !name.is_empty() => (name.to_owned(), value.to_owned()),
        _ => {
            let why = format!("a script's arguments are written name=value, and {word:?} is not");
            command.error(ErrorKind::InvalidValue, why).exit()
        }
    });
    Options {
        script,
        arguments: arguments.collect(),
        device: matches.remove_one("device").unwrap_or_default(),
        threads: matches.remove_one::<NonZeroUsize>("threads").map(usize::from),
        seed: matches.remove_one("seed").unwrap_or(0),
        memory_limit: matches.remove_one("memory-limit"),
        profile: matches.remove_one("profile"),
        quiet: matches.get_flag("quiet"),
    }
}

fn command() -> Command {
    let option = |name, value, help| Arg::new(name).long(name).value_name(value).help(help);
    Command::new("nnscript")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .override_usage(
            "nnscript [OPTIONS] SCRIPT [name=value ..]\n       nnscript [OPTIONS] -e CODE [name=value ..]\n       nnscript inspect MODEL",
        )
        .arg_required_else_help(true)
        .args([
            Arg::new("words").num_args(1..).action(ArgAction::Append).hide(true),
            option("eval", "CODE", "Run this code instead of a file").short('e').allow_hyphen_values(true),
            option("device", "NAME", "Run on cpu, cuda, cuda:N, or auto for a GPU where one works [default: cpu]")
                .value_parser(Device::parse),
            option("threads", "N", "Use at most this many cores [default: all]")
                .value_parser(value_parser!(NonZeroUsize)),
            option("seed", "N", "Seed the random numbers [default: 0]").value_parser(value_parser!(u64)),
            option(
                "memory-limit",
                "SIZE",
                "Fail rather than hold more than this in tensors, as 517MB or 2GiB",
            )
            .value_parser(size),
            option("profile", "FILE", "Write where memory and time went, as a page (.html) or a Chrome trace (.json)").value_parser(value_parser!(PathBuf)),
Arg::new("quiet")
                .long("quiet")
                .short('q')
                .action(ArgAction::SetTrue)
                .help("Show no progress or memory summary"),
        ])
        .after_help("name=value overrides a default that the script gives to args().")
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = text.parse::<ByteSize>().ok().and_then(|size| usize::try_from(size.as_u64()).ok());
    bytes.filter(|&bytes| bytes > 0).ok_or("write a size above zero, such as 517MB (10^6 bytes each) or 2GiB")
}
