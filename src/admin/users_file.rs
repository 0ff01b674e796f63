//! The users as their file has them now.
//!
//! The file is read for each request. That costs little on the admin port, and no way of replacing
//! a file can go unnoticed, as it could by a watch.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tokio::sync::Mutex;

use super::token::Token;
use super::users::{Role, Users};
use crate::source::in_background;

const MAX_BYTES: u64 = 1024 * 1024;
const MAX_LOGGED_LINES: usize = 20;

pub struct UsersFile {
    path: PathBuf,
    /// It is held while the file is read, so that an older read cannot replace a newer one.
    last: Mutex<Version>,
}

struct Version {
    content: Result<Vec<u8>, String>,
    users: Users,
}

impl UsersFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let last = Version::load(path, Ok(Self::read(path)?));
        Ok(Self {
            path: path.to_owned(),
            last: last.into(),
        })
    }

    pub fn read(path: &Path) -> io::Result<Vec<u8>> {
        let metadata = path.metadata()?;
        Err(io::Error::other(match metadata {
            _ if !metadata.is_file() => "it is not a regular file",
            _ if metadata.len() > MAX_BYTES => "it is larger than 1 MiB",
            // A container that mounts the file alone goes on seeing the old one, and its users.
            _ if metadata.nlink() == 0 => "it was replaced outside this mount; mount its folder",
            _ => return std::fs::read(path),
        }))
    }

    /// Those of all users' tokens, whatever the file's order. `None` if it has no user.
    pub(super) fn digests(&self) -> Option<String> {
        let users = Users::parse(&Self::read(&self.path).ok()?);
        let mut digests = Vec::from_iter(users.valid.iter().map(|user| user.token.digest()));
        digests.sort_unstable();
        (!digests.is_empty()).then(|| digests.concat())
    }

    pub(super) async fn find(&self, token: &Token) -> Option<(String, Role)> {
        let (mut last, path) = (self.last.lock().await, self.path.clone());
        let content = in_background(move || Self::read(&path).map_err(|e| e.to_string())).await;
        if content != last.content {
            *last = Version::load(&self.path, content);
        }
        let user = last.users.valid.iter().find(|user| user.token == *token)?;
        Some((user.name.clone(), user.role))
    }
}

impl Version {
    /// Nothing is kept from the version before, since it may have someone who has been removed.
    fn load(path: &Path, content: Result<Vec<u8>, String>) -> Self {
        let (path, users) = (
            path.display(),
            content.as_deref().map_or_default(Users::parse),
        );
        for (line, error) in users.bad.iter().take(MAX_LOGGED_LINES) {
            tracing::warn!("{path}:{line} lets nobody in: {error}");
        }
        match &content {
            Ok(_) => tracing::info!("admin users in {path}: {}", users.valid.len()),
            Err(error) => tracing::warn!("cannot read {path}, so no user gets in: {error}"),
        }
        Self { content, users }
    }
}
