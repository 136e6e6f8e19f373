//! `--profile`: where a run's memory and time went, as a web page or a Chrome trace.

mod log;
mod page;
mod trace;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nnscript_core::Engine;
use nnscript_engine::host::observe;
use nnscript_io::formats::{check_writable, write_whole};

use self::log::Log;

/// A profile that is being taken.
pub struct Profile {
    engine: Engine,
    path: PathBuf,
    is_trace: bool,
    log: Rc<RefCell<Log>>,
}

impl Profile {
    /// Starts watching `engine`. A path that could not be written is refused now, and not after the
    /// run.
    pub fn start(engine: &Engine, path: &Path) -> Result<Self, String> {
        let extension = path
            .extension()
            .map(|extension| extension.to_string_lossy().to_lowercase());
        let is_trace = match extension.as_deref() {
            Some("html" | "htm") => false,
            Some("json") => true,
            _ => {
                return Err(format!(
                    "a profile's name must end in .html, for a page, or .json, for a Chrome \
                     trace, and {path:?} does not"
                ));
            }
        };
        check_writable(path).map_err(|error| error.to_string())?;
        let log = Rc::new(RefCell::new(Log::new()));
        let shared = Rc::clone(&log);
        observe(
            engine,
            Some(Rc::new(move |observation| {
                shared.borrow_mut().note(observation)
            })),
        );
        Ok(Self {
            engine: engine.clone(),
            path: path.to_owned(),
            is_trace,
            log,
        })
    }

    /// Stops watching, and writes the file. `failure` is the error that ended the run, if one did. A run that failed
    /// before it made any tensor leaves the file as it is.
    pub fn finish(self, title: &str, failure: Option<&str>) -> Result<(), String> {
        observe(&self.engine, None);
        let mut log = self.log.borrow_mut();
        log.close();
        if failure.is_some() && log.peak_bytes == 0 {
            return Ok(());
        }
        let text = if self.is_trace {
            trace::json(&log, title, failure)
        } else {
            page::html(&log, &self.engine, title, failure)
        };
        write_whole(&self.path, |file| file.write_all(text.as_bytes()))
            .map_err(|error| error.to_string())
    }
}
