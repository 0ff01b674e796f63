//! Where a service leaves the token that it made up, for the same user's commands to find.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use crate::net::Address;

/// The file is locked for as long as this lives, and is then removed.
pub struct TokenFile {
    path: PathBuf,
    file: File,
}

impl TokenFile {
    /// The caller must be listening on `address`, so that any file for it is a leftover.
    pub(super) fn create(address: &Address, token: &str) -> io::Result<Self> {
        let folder = folder();
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        let (path, mut options) = (path_for(address)?, File::options());
        let _ = fs::remove_file(&path);
        let mut file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?;
        file.write_all(token.as_bytes())?;
        file.lock()?;
        Ok(Self { path, file })
    }

    /// The token of the service that is running on `address`. One that was killed leaves its file
    /// behind, but not its lock.
    pub fn read(address: &Address) -> Option<String> {
        let file = File::open(path_for(address).ok()?).ok()?;
        let is_live = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        is_live.then(|| io::read_to_string(file).ok())?
    }
}

impl Drop for TokenFile {
    fn drop(&mut self) {
        // The next service on this address may have put its own file there already.
        if self.file.metadata().is_ok_and(|file| file.nlink() > 0) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn folder() -> PathBuf {
    std::env::temp_dir().join(format!("rategate-{}", user()))
}

/// Fails unless the folder is this user's alone, since anyone could have made it first.
fn path_for(address: &Address) -> io::Result<PathBuf> {
    let folder = folder();
    let found = folder.symlink_metadata()?;
    if !found.is_dir() || found.uid() != user() || found.mode() & 0o077 != 0 {
        let problem = format!("{} is not a folder of this user's alone", folder.display());
        return Err(io::Error::other(problem));
    }
    let address = match address {
        Address::Unix(path) => Address::Unix(std::path::absolute(path)?),
        tcp => tcp.clone(),
    };
    let name = blake3::hash(address.to_string().as_bytes()).to_hex();
    Ok(folder.join(name.as_str()))
}
