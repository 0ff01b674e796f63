//! `rategate users`, which edits the file of `--admin-users` and needs no service.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};

use super::output::{note, say, table};
use crate::admin::{Role, Token, User, Users, UsersFile};

#[derive(Subcommand)]
pub enum Command {
    /// Add a user, and print their new token, which is stored nowhere
    #[command(
        after_help = "Example:\n  rategate users add ann --role support --admin-users users.txt"
    )]
    Add {
        /// The author in the history
        name: String,
        /// viewer reads; support also resets and grants; editor also edits
        #[arg(long)]
        role: Role,
        #[command(flatten)]
        file: UsersPath,
    },
    /// List the users; exits 1 if a line is bad
    #[command(after_help = "Example:\n  rategate users list --admin-users users.txt")]
    List(UsersPath),
    /// Remove a user
    #[command(after_help = "Example:\n  rategate users remove ann --admin-users users.txt")]
    Remove {
        /// As `users list` shows it
        name: String,
        #[command(flatten)]
        file: UsersPath,
    },
}

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct UsersPath {
    /// The file that the service has as --admin-users
    #[arg(long, env = "RATEGATE_ADMIN_USERS", value_name = "FILE")]
    admin_users: PathBuf,
}

impl Command {
    /// False for an answer of "no".
    pub fn run(self) -> Result<bool> {
        match self {
            Self::Add { name, role, file } => add(&name, role, &file.admin_users)?,
            Self::List(file) => return list(&file.admin_users),
            Self::Remove { name, file } => remove(&name, &file.admin_users)?,
        }
        Ok(true)
    }
}

fn add(name: &str, role: Role, path: &Path) -> Result<()> {
    let (token, text) = Token::random()?;
    let user = User::new(name, role, token)?;
    rewrite(path, |old| {
        ensure!(
            without(name, old) == old,
            "it has {name} already; for a new token or role, remove the user first"
        );
        let is_unended = old.last().is_some_and(|&last| last != b'\n');
        let line_break: &[u8] = if is_unended { b"\n" } else { b"" };
        Ok([old, line_break, user.to_line().as_bytes()].concat())
    })?;
    note(format_args!(
        "Added {name} as {role}. This token, for RATEGATE_ADMIN_TOKEN, cannot be shown again:"
    ));
    Ok(say(text)?)
}

fn remove(name: &str, path: &Path) -> Result<()> {
    rewrite(path, |old| {
        let new = without(name, old);
        ensure!(new != old, "it has no user {name:?}");
        Ok(new)
    })?;
    Ok(say(format_args!("Removed {name}."))?)
}

fn list(path: &Path) -> Result<bool> {
    let content = UsersFile::read(path).with_context(|| format!("cannot read {}", path.display()));
    let Users { valid, bad } = Users::parse(&content?);
    let rows = valid
        .into_iter()
        .map(|user| [user.name, user.role.to_string()]);
    table(["NAME", "ROLE"], rows)?;
    for (line, error) in &bad {
        note(format_args!(
            "{}:{line} lets nobody in: {error}",
            path.display()
        ));
    }
    Ok(bad.is_empty())
}

/// The other users' lines and the comments, byte for byte.
fn without(name: &str, content: &[u8]) -> Vec<u8> {
    let lines = content.split_inclusive(|&byte| byte == b'\n');
    let kept = lines.filter(|line| User::name_on(&String::from_utf8_lossy(line)) != Some(name));
    kept.flatten().copied().collect()
}

fn rewrite(path: &Path, change: impl FnOnce(&[u8]) -> Result<Vec<u8>>) -> Result<()> {
    replace(path, change).with_context(|| format!("cannot change {}", path.display()))
}

/// Replaces the file in one step, so that a service never reads half of it.
fn replace(path: &Path, change: impl FnOnce(&[u8]) -> Result<Vec<u8>>) -> Result<()> {
    // A link stays a link, since the service may read what it points to.
    let path = match path.is_symlink() {
        true => path.canonicalize()?,
        false => std::path::absolute(path)?,
    };
    // Without the lock, an `add` could write back a user whom another command has just removed.
    let folder = File::open(path.parent().context("it is not a file")?)?;
    folder.lock()?;
    let new = change(&match UsersFile::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        read => read?,
    })?;

    let draft_path = path.with_added_extension(format!("{:016x}", getrandom::u64()?));
    let mut options = File::options();
    let mut draft = options
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&draft_path)?;
    let mut put_in_place = || {
        // The service may run as another user, who must still be able to read it.
        if let Ok(old) = path.metadata() {
            fchown(&draft, Some(old.uid()), Some(old.gid()))?;
            draft.set_permissions(old.permissions())?;
        }
        draft.write_all(&new)?;
        draft.sync_all()?;
        fs::rename(&draft_path, &path)
    };
    put_in_place().inspect_err(|_| drop(fs::remove_file(&draft_path)))?;
    Ok(folder.sync_all()?)
}
