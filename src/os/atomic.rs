//! Writes that appear whole or not at all, readable by their owner alone.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use super::platform::{bypass_cache, forget_cached};
use super::sync::sync_file;

const PART_SUFFIX: &str = ".millrace-part";

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Gives `path` whatever `fill` writes, by flushing a temporary file and renaming it.
pub fn write_atomically(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    write_checked(path, fill, |_| Ok(()))
}

/// As [`write_atomically`], and the new name outlasts a power cut too.
pub fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    write_atomically(path, |out| out.write_all(bytes))?;
    super::sync_directory_of(path);
    Ok(())
}

/// As [`write_atomically`], but `check` may read the flushed file back and stop the rename.
pub fn write_checked(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    check: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let directory = path.parent().unwrap_or(Path::new("."));
    let mut part = new_part(directory)?;
    fill(part.as_file_mut())?;
    sync_file(part.as_file())?;
    forget_cached(part.as_file(), 0, 0);
    check(part.path())?;
    part.persist(path)?;
    Ok(())
}

/// A temporary file that [`remove_abandoned_parts`] deletes if its writer is killed.
pub fn new_part(directory: &Path) -> io::Result<tempfile::NamedTempFile> {
    let part = tempfile::Builder::new().suffix(PART_SUFFIX).tempfile_in(directory)?;
    // The lock marks the part as alive. Some filesystems have no locks, which is no reason to stop.
    let _ = part.as_file().try_lock();
    bypass_cache(part.as_file());
    Ok(part)
}

/// Deletes the temporary files that killed writers left in `directory`.
pub fn remove_abandoned_parts(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let is_part = entry.file_name().to_string_lossy().ends_with(PART_SUFFIX);
        if is_part && File::open(entry.path()).is_ok_and(|part| part.try_lock().is_ok()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        write_atomically(&path, |out| out.write_all(b"old")).unwrap();
        let failed = write_atomically(&path, |out| {
            out.write_all(b"new")?;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert!(failed.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }

    #[test]
    fn cleaning_removes_dead_parts_and_spares_live_ones() {
        let directory = tempfile::tempdir().unwrap();
        let dead = directory.path().join(format!(".tmp{PART_SUFFIX}"));
        fs::write(&dead, "left behind").unwrap();
        write_atomically(&directory.path().join("file"), |_| {
            remove_abandoned_parts(directory.path());
            Ok(())
        })
        .unwrap();
        assert!(!dead.exists());
    }
}
