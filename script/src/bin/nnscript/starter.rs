//! `nnscript new`: a first script and its data.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

const SCRIPT: &str = "train.rhai";
const FILES: [(&str, &str); 2] =
    [(SCRIPT, include_str!("starter/train.rhai")), ("penguins.csv", include_str!("starter/penguins.csv"))];

/// Writes the files into `folder`, unless that would replace one. Gives what to do next.
pub fn write(folder: &Path) -> Result<String, String> {
    let paths = FILES.map(|(name, _)| folder.join(name));
    if let Some(taken) = paths.iter().find(|path| path.symlink_metadata().is_ok()) {
        return Err(format!(
            "{} is already there, so nothing was written\nhelp: name a new folder",
            taken.display()
        ));
    }
    fs::create_dir_all(folder)
        .map_err(|error| format!("cannot make the folder {}: {error}", folder.display()))?;
    for (path, (_, text)) in paths.iter().zip(FILES) {
        let written = File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
        written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    let script = folder.join(SCRIPT).display().to_string();
    let quote = if script.contains(' ') { "\"" } else { "" };
    Ok(format!("Wrote a script and its data. Train with:\n\n    nnscript {quote}{script}{quote}"))
}
