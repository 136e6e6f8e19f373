//! Checkpoints, backups and interrupted fits.
