//! Changing a file that a running broker may be reading.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

/// The right to read a file and replace it, with no other command doing so in between.
pub(super) struct LockedFile {
    pub path: PathBuf,
    /// The lock is on the folder, since the file is about to be replaced.
    folder: File,
}

impl LockedFile {
    pub fn lock(path: &Path) -> io::Result<Self> {
        // Symlinks are resolved, so that a link survives the replacement.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let folder = File::open(path.parent().unwrap_or(&path))?;
        folder.lock()?;
        Ok(Self { path, folder })
    }

    /// Replaces the content, keeping the file's owner and mode. A new file gets `new_mode`.
    pub fn replace(self, content: &[u8], new_mode: u32) -> io::Result<()> {
        use ErrorKind::{PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
        match self.rename_over(content, new_mode) {
            Ok(()) => self.folder.sync_all(),
            // A file that is bind-mounted alone, as into a container, can only be written to.
            Err(error)
                if matches!(
                    error.kind(),
                    ResourceBusy | PermissionDenied | ReadOnlyFilesystem
                ) && self.path.exists() =>
            {
                self.write_in_place(content)
            }
            Err(error) => Err(error),
        }
    }

    fn rename_over(&self, content: &[u8], new_mode: u32) -> io::Result<()> {
        let draft = (self.path).with_added_extension(format!("{}.new", std::process::id()));
        let mut options = OpenOptions::new();
        let options = options.write(true).create_new(true).mode(new_mode);
        let mut file = options.open(&draft)?;
        let mut finish = || {
            if let Ok(old) = fs::metadata(&self.path) {
                fchown(&file, Some(old.uid()), Some(old.gid()))?;
                file.set_permissions(old.permissions())?;
            }
            file.write_all(content)?;
            file.sync_all()?;
            fs::rename(&draft, &self.path)
        };
        finish().inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// Cuts the file only afterwards, so that it is never seen empty.
    fn write_in_place(&self, content: &[u8]) -> io::Result<()> {
        let mut file = OpenOptions::new().write(true).open(&self.path)?;
        file.write_all(content)?;
        file.set_len(content.len() as u64)?;
        file.sync_all()
    }
}
