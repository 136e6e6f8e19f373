//! `nnscript new`: a first script and its data.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

const SCRIPT: &str = "train.rhai";
const FILES: [(&str, &str); 2] = [
    (SCRIPT, include_str!("starter/train.rhai")),
    ("penguins.csv", include_str!("starter/penguins.csv")),
];

/// Writes all the files into `folder` or none, unless that would replace one. Gives what to do
/// next.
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
    let mut made = Vec::new();
    for (path, (_, text)) in paths.iter().zip(FILES) {
        let written = File::create_new(path).and_then(|mut file| {
            made.push(path);
            file.write_all(text.as_bytes())?;
            // A network disk may say only now that it is full.
            file.sync_all()
        });
        if let Err(error) = written {
            // They would be in the way of another try.
            for path in made {
                let _ = fs::remove_file(path);
            }
            return Err(format!("cannot write {}: {error}", path.display()));
        }
    }
    let script = folder.join(SCRIPT).display().to_string();
    let quote = if script.contains(' ') { "\"" } else { "" };
    Ok(format!(
        "Wrote a script and its data. Train with:\n\n    nnscript {quote}{script}{quote}"
    ))
}
