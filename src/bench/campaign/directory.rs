//! A campaign's directory, in which only the campaign's own files are ever replaced.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, anyhow, ensure};

use crate::os::{checksum, create_private_dir, keep_aside, write_atomically};

pub struct Directory {
    path: PathBuf,
    /// The checksum of each file as we last wrote it, by name.
    written: RefCell<HashMap<String, u64>>,
}

impl Directory {
    /// Takes a new or empty directory.
    pub fn claim(path: PathBuf) -> Result<Self> {
        let failed = |error| cannot_write(&path, &error);
        // Making comes first, since a path such as `new/..` leads nowhere until then.
        create_private_dir(&path).map_err(failed)?;
        ensure!(
            fs::read_dir(&path).map_err(failed)?.next().is_none(),
            "{} already holds files.\nGive --output-dir a new directory.",
            path.display()
        );
        Ok(Self { path, written: RefCell::default() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A campaign takes hours, in which the user may edit or add a file. Such a file is first renamed.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path.join(name);
        let failed = |error| cannot_write(&path, &error);
        if path.symlink_metadata().is_ok() && !self.is_ours(name) {
            keep_aside(&path, "is not as this benchmark wrote it").map_err(failed)?;
        }
        write_atomically(&path, |out| out.write_all(text.as_bytes())).map_err(failed)?;
        self.written.borrow_mut().insert(name.into(), checksum(text.as_bytes()));
        Ok(())
    }

    /// A file that cannot be read counts as empty.
    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path.join(name)).unwrap_or_default()).into_owned()
    }

    fn is_ours(&self, name: &str) -> bool {
        let Ok(content) = fs::read(self.path.join(name)) else { return false };
        self.written.borrow().get(name) == Some(&checksum(&content))
    }
}

pub fn cannot_write(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write {}: {error}.\nGive --output-dir a new directory on a drive with room.",
        path.display()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_with_files_is_refused_by_whatever_path() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("notes")).unwrap();
        fs::write(root.path().join("notes/summary.md"), "mine").unwrap();
        for path in ["notes", "new/../notes"] {
            let error = Directory::claim(root.path().join(path)).err().expect(path);
            assert!(error.to_string().contains("already holds files"), "{error}");
        }
    }

    #[test]
    fn our_own_file_is_replaced_and_an_added_or_edited_one_is_kept() {
        let root = tempfile::tempdir().unwrap();
        let directory = Directory::claim(root.path().into()).unwrap();
        let summary = root.path().join("summary.md");
        fs::write(&summary, "added").unwrap();
        directory.write("summary.md", "one run").unwrap();
        directory.write("summary.md", "two runs").unwrap();
        fs::write(&summary, "edited").unwrap();
        directory.write("summary.md", "three runs").unwrap();

        assert_eq!(directory.read("summary.kept-1.md"), "added");
        assert_eq!(directory.read("summary.kept-2.md"), "edited");
        assert_eq!(directory.read("summary.md"), "three runs");
        assert_eq!(fs::read_dir(root.path()).unwrap().count(), 3);
    }
}
