//! Finding the images or the texts under a folder, in an order that is the same on every system.

use std::path::{Path, PathBuf};

use nnscript_core::Result;

use crate::formats::unreadable;
use crate::table::composed;

/// The files that a walk is after.
#[derive(Clone, Copy)]
pub enum Kind {
    /// Those that [`image::read`](super::image::read) decodes.
    Images,
    /// Plain text.
    Texts,
}

impl Kind {
    /// What one of them is called.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Images => "image",
            Self::Texts => "text",
        }
    }

    /// Which files those are, for a message.
    pub fn formats(self) -> &'static str {
        match self {
            Self::Images => "PNG, JPEG, BMP, GIF or WebP images",
            Self::Texts => ".txt files",
        }
    }

    /// The extensions of the files that are read, and of those that are like them but are not.
    fn extensions(self) -> [&'static [&'static str]; 2] {
        match self {
            Self::Images => [
                &["png", "jpg", "jpeg", "jpe", "jfif", "bmp", "gif", "webp"],
                &["avif", "heic", "pgm", "ppm", "tif", "tiff"],
            ],
            Self::Texts => [
                &["txt"],
                &["doc", "docx", "htm", "html", "md", "pdf", "rtf", "text"],
            ],
        }
    }
}

/// Lists folders, and keeps a note of what it skips.
pub struct Walker<'a> {
    /// What it is after.
    pub kind: Kind,
    /// Checks where a link leads.
    admit: &'a dyn Fn(&Path) -> Result<PathBuf>,
    /// What may well be data, and was passed over: files of other formats, and links to folders.
    pub left_out: Vec<PathBuf>,
}

/// What is directly in a folder, in the order of the names.
#[derive(Default)]
pub struct Listing {
    /// The files of the walk's kind.
    pub files: Vec<PathBuf>,
    /// The name and the path of each subfolder.
    pub folders: Vec<(String, PathBuf)>,
}

impl<'a> Walker<'a> {
    /// A walker that calls `admit` on each symbolic link before following it.
    pub fn new(kind: Kind, admit: &'a dyn Fn(&Path) -> Result<PathBuf>) -> Self {
        Self {
            kind,
            admit,
            left_out: Vec::new(),
        }
    }

    /// Lists what is directly in `folder`, except for hidden files.
    pub fn list(&mut self, folder: &Path) -> Result<Listing> {
        let failed = |error| unreadable(folder, error);
        let mut entries = Vec::new();
        for entry in folder.read_dir().map_err(failed)? {
            let entry = entry.map_err(failed)?;
            entries.push((
                composed(&entry.file_name().to_string_lossy()).into_owned(),
                entry.path(),
                entry.file_type().map_err(failed)?,
            ));
        }
        entries.sort_by(|a, b| (&a.0, &a.1).cmp(&(&b.0, &b.1)));
        let [read, unread] = self.kind.extensions();
        let mut listing = Listing::default();
        // macOS, Jupyter and others leave hidden files, some of which are named like images.
        for (name, path, kind) in entries
            .into_iter()
            .filter(|(name, ..)| !name.starts_with('.') && name != "__MACOSX")
        {
            let is_among = |ends: &[&str]| {
                path.extension()
                    .is_some_and(|own| ends.iter().any(|end| own.eq_ignore_ascii_case(end)))
            };
            let is_folder = kind.is_dir() || (kind.is_symlink() && path.is_dir());
            if kind.is_symlink() && (is_folder || is_among(read)) {
                (self.admit)(&path)?;
            }
            if is_folder {
                listing.folders.push((name, path));
            } else if is_among(read) && (kind.is_file() || path.is_file()) {
                listing.files.push(path);
            } else if is_among(read) || is_among(unread) {
                self.left_out.push(path);
            }
        }
        Ok(listing)
    }

    /// The files in `folder` and then in its folders. A link to a folder could go round in a
    /// circle.
    pub fn files(&mut self, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        let mut waiting = vec![folder.to_owned()];
        while let Some(folder) = waiting.pop() {
            let listing = self.list(&folder)?;
            files.extend(listing.files);
            for (_, path) in listing.folders.into_iter().rev() {
                if path.is_symlink() {
                    self.left_out.push(path)
                } else {
                    waiting.push(path)
                }
            }
        }
        Ok(files)
    }
}
