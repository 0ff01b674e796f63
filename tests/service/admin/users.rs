//! The file of `--admin-users`, and the commands that edit it.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use futures_util::future::join_all;
use tempfile::TempDir;

use super::{DIGEST_OF_ABC, assert_has, unaligned};
use crate::support::{Builder, Output, Rategate, http, rategate, replace_file, run};

pub struct UsersFile {
    folder: TempDir,
    path: PathBuf,
}

impl UsersFile {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("users");
        Self { folder, path }
    }

    pub fn give_to(&self, settings: Builder) -> Builder {
        settings.env("RATEGATE_ADMIN_USERS", &self.path)
    }

    async fn cli(&self, args: &[&str]) -> Output {
        let mut command = rategate(&["users"]);
        command.args(args).env("RATEGATE_ADMIN_USERS", &self.path);
        run(command).await
    }

    /// Gives the token.
    pub async fn add(&self, name: &str, role: &str) -> String {
        let added = self.cli(&["add", name, "--role", role]).await;
        assert_eq!(added.code, 0, "{added:?}");
        added.stdout.trim_end().to_owned()
    }

    fn text(&self) -> String {
        fs::read_to_string(&self.path).unwrap()
    }
}

async fn gets_in(server: &Rategate, token: &str) -> bool {
    let url = format!("http://{}/api/v1/whoami", server.admin_addr);
    let request = http().build().unwrap().get(url).bearer_auth(token);
    let status = request.send().await.unwrap().status().as_u16();
    assert!(matches!(status, 200 | 401), "{status}");
    status == 200
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

#[tokio::test]
async fn a_user_is_in_once_added_and_out_once_removed() {
    let users = UsersFile::new();
    let ann = users.add("ann", "editor").await;
    let server = users.give_to(Rategate::builder()).start().await;
    let bob = users.add("bob", "viewer").await;
    assert!(gets_in(&server, &ann).await && gets_in(&server, &bob).await);
    let listed = users.cli(&["list"]).await.stdout;
    assert_eq!(unaligned(&listed), "NAME ROLE\nann editor\nbob viewer\n");

    let digest = users.text().split_whitespace().nth(2).unwrap().to_owned();
    assert!(!gets_in(&server, &digest).await);
    assert!(!users.text().contains(&ann) && !server.process.log().contains(&ann));

    assert_eq!(users.cli(&["remove", "ann"]).await.code, 0);
    assert!(!gets_in(&server, &ann).await && gets_in(&server, &bob).await);
}

#[tokio::test]
async fn no_mistake_in_the_file_keeps_a_removed_user_in() {
    let (users, ann) = (UsersFile::new(), format!("ann editor {DIGEST_OF_ABC}\n"));
    let (path, bob) = (&users.path, users.add("bob", "viewer").await);
    let server = users.give_to(Rategate::builder()).start().await;
    let bad_line = users.text() + "eve editor a-pasted-token\n";
    let too_large = ann.clone() + &"\n".repeat(1 << 20);
    let mistakes: [&dyn Fn(); 5] = [
        &|| fs::write(path, "").unwrap(),
        &|| fs::remove_file(path).unwrap(),
        &|| fs::write(path, b"\xff\xfe\0\0").unwrap(),
        &|| fs::write(path, &too_large).unwrap(),
        &|| replace_file(path, &bad_line),
    ];
    for (number, mistake) in mistakes.iter().enumerate() {
        fs::write(path, &ann).unwrap();
        assert!(gets_in(&server, "abc").await, "{number}");
        mistake();
        assert!(!gets_in(&server, "abc").await, "{number}");
    }
    assert!(gets_in(&server, &bob).await);
    let (log, listed) = (server.process.log(), users.cli(&["list"]).await);
    assert_has(
        &log,
        &["users:2 lets nobody in", "so no user gets in", "1 MiB"],
    );
    assert!(!log.contains("a-pasted-token"));
    assert_eq!(listed.code, 1);
    assert_has(&listed.stderr, &["users:2 lets nobody in"]);
}

#[tokio::test]
async fn a_secret_that_kubernetes_swaps_is_followed() {
    let users = UsersFile::new();
    let at = |name: &str| users.folder.path().join(name);
    let publish = |version: &str, text: &str| {
        fs::create_dir(at(version)).unwrap();
        fs::write(at(version).join("users"), text).unwrap();
        symlink(version, at("..data_tmp")).unwrap();
        fs::rename(at("..data_tmp"), at("..data")).unwrap();
    };
    publish("..1", &format!("ann editor {DIGEST_OF_ABC}"));
    symlink("..data/users", &users.path).unwrap();
    let server = users.give_to(Rategate::builder()).start().await;
    assert!(gets_in(&server, "abc").await);
    publish("..2", "# nobody");
    assert!(!gets_in(&server, "abc").await);
}

/// A path through an open descriptor stays with the old file, as a mount of one file does.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_file_that_is_replaced_out_of_sight_lets_nobody_in() {
    let users = UsersFile::new();
    let ann = users.add("ann", "editor").await;
    let held = fs::File::open(&users.path).unwrap();
    let mounted = format!("/proc/{}/fd/{}", std::process::id(), held.as_raw_fd());
    let server = Rategate::builder().args(["--admin-users", &mounted]);
    let server = server.start().await;
    assert!(gets_in(&server, &ann).await);
    users.cli(&["remove", "ann"]).await;
    assert!(!gets_in(&server, &ann).await);
    assert_has(&server.process.log(), &["mount its folder"]);
}

#[tokio::test]
async fn a_missing_file_stops_the_start() {
    let settings = UsersFile::new().give_to(Rategate::builder());
    assert_has(
        &settings.fails_to_start().await,
        &["cannot read", "--admin-users"],
    );
}

#[tokio::test]
async fn the_commands_keep_the_rest_of_the_file_its_mode_and_its_link() {
    let (users, start) = (
        UsersFile::new(),
        format!("# On call\r\nann editor {DIGEST_OF_ABC}"),
    );
    let target = users.folder.path().join("target");
    fs::write(&target, &start).unwrap();
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&target, &users.path).unwrap();

    users.add("bob", "support").await;
    assert_eq!(users.cli(&["remove", "bob"]).await.code, 0);
    for (args, error) in [
        (&["add", "ann", "--role", "viewer"][..], "has ann already"),
        (&["add", "a\nb", "--role", "viewer"], "a name must be"),
        (
            &["add", "eve", "--role", "root"],
            "viewer, support or editor",
        ),
        (&["remove", "bob"], "has no user"),
    ] {
        let refused = users.cli(args).await;
        assert_eq!((refused.code, &*refused.stdout), (2, ""));
        assert_has(&refused.stderr, &[error]);
    }
    assert_eq!(users.text(), start + "\n");
    assert_eq!((users.path.is_symlink(), mode(&target)), (true, 0o640));
    assert_eq!(fs::read_dir(&users.folder).unwrap().count(), 2);
}

#[tokio::test]
async fn commands_that_run_at_once_lose_no_user() {
    let (users, names) = (UsersFile::new(), ["a", "b", "c", "d", "e", "f", "g", "h"]);
    join_all(names.map(|name| users.add(name, "viewer"))).await;
    assert_eq!(
        (users.text().lines().count(), mode(&users.path)),
        (8, 0o600)
    );
}
