//! The files that some paths stand for.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use walkdir::WalkDir;

use super::input::unreadable;

const MOST_FILES: usize = 1_000_000;
/// What Windows and macOS leave in folders without hiding it by a dot.
const LITTER: [&str; 4] = ["thumbs.db", "desktop.ini", "__macosx", "icon\r"];

/// Office names its lock files after their document, with `~$` in front.
fn is_left_out(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.starts_with('.') || name.starts_with("~$") || LITTER.contains(&&*name)
}

/// The paths keep their order, and a folder's files are sorted by their names' bytes. A link or a folder that cannot
/// be followed is listed as a file, so that it fails by its name.
pub fn list(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    let mut seen = HashSet::new();
    for path in paths {
        path.metadata().map_err(|error| unreadable(path, error))?;
        let walk = WalkDir::new(path).follow_links(true);
        let is_wanted = |found: &Path| found == path || !is_left_out(found);
        let first = files.len();
        for entry in walk.into_iter().filter_entry(|entry| is_wanted(entry.path())) {
            let file = match entry {
                Ok(entry) if entry.file_type().is_dir() => continue,
                Ok(entry) => entry.into_path(),
                Err(error) => error.path().unwrap_or(path).to_owned(),
            };
            // A link that leads nowhere, such as a lock of Emacs, passes the walk's filter unseen.
            if is_wanted(&file) && (paths.len() == 1 || seen.insert(file.clone())) {
                files.push(file);
            }
            ensure!(
                files.len() <= MOST_FILES,
                "{} has more than {MOST_FILES} files.\nName a part of it.",
                path.display()
            );
        }
        files[first..].sort();
    }
    ensure!(
        !files.is_empty(),
        "{} holds no files but hidden ones.\nCheck that it is the right folder.",
        paths[0].display()
    );
    Ok(files)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_folder_is_listed_in_order_without_hidden_files_and_with_what_cannot_be_followed() {
        let root = tempfile::Builder::new().prefix(".hidden").tempdir().unwrap();
        let at = |name: &str| root.path().join(name);
        for name in ["b.pdf", "a/z.txt", ".git/x", "~$b.docx", ".DS_Store", "Thumbs.db", "a/c.txt"]
        {
            fs::create_dir_all(at(name).parent().unwrap()).unwrap();
            fs::write(at(name), "x").unwrap();
        }
        symlink("gone", at("broken")).unwrap();
        symlink("gone", at(".#lock")).unwrap();
        symlink(root.path(), at("loop")).unwrap();
        let expected = ["b.pdf", "a/c.txt", "a/z.txt", "broken", "loop"].map(at);
        assert_eq!(list(&[at("b.pdf"), root.path().into()]).unwrap(), expected);
        assert!(list(&[at("absent")]).unwrap_err().to_string().contains("absent"));
    }
}
