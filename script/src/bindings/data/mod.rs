//! Script functions for data: files, images, tables, text and datasets.

pub(crate) mod datasets;
pub(crate) mod files;
pub(crate) mod images;
pub(crate) mod tables;
pub(crate) mod text;
