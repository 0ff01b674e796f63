//! The token that a service makes up in a terminal, and the commands that find it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::sys::signal::kill;
use nix::unistd::Pid;
use tempfile::TempDir;

use super::assert_has;
use crate::support::{Output, PROGRAM, Rategate, Signal, eventually, free_port, rategate, run};

/// A service under `script`, which gives it a terminal. It hangs up when `script` is killed.
async fn serve(temp: &Path) -> Rategate {
    let line = format!("echo $$ >\"$TMPDIR/pid\"; exec '{PROGRAM}'");
    let settings = Rategate::builder().program("script").env("TMPDIR", temp);
    let server = settings.args(["-qc", &line, "/dev/null"]).start().await;
    server.process.wait_for_log("#token=").await;
    server
}

async fn stop(mut server: Rategate, temp: &Path, signal: Signal) {
    let pid = fs::read_to_string(temp.join("pid")).unwrap();
    kill(Pid::from_raw(pid.trim().parse().unwrap()), signal).unwrap();
    server.process.wait_for_exit().await;
}

async fn top(temp: &Path, address: &str) -> Output {
    let mut command = rategate(&["top", "--admin-addr", address]);
    command.env("TMPDIR", temp);
    run(command).await
}

fn folder(temp: &Path) -> PathBuf {
    temp.join(format!("rategate-{}", nix::unistd::geteuid()))
}

fn modes(temp: &Path) -> Vec<u32> {
    let files = fs::read_dir(folder(temp)).unwrap();
    let modes = files.map(|file| file.unwrap().metadata().unwrap().permissions().mode());
    modes.map(|mode| mode & 0o777).collect()
}

#[track_caller]
fn assert_asks_for_a_token(output: &Output) {
    assert_eq!(output.code, 2);
    assert_has(
        &output.stderr,
        &["RATEGATE_ADMIN_TOKEN", "users add", "#token="],
    );
}

#[tokio::test]
async fn commands_find_the_token_for_that_address_until_the_service_stops() {
    let temp = TempDir::new().unwrap();
    let (temp, server) = (temp.path(), serve(temp.path()).await);
    let address = server.admin_addr.clone();
    for address in [&address, &address.replace("127.0.0.1", "http://localhost")] {
        let output = top(temp, address).await;
        assert_eq!(output.code, 0, "{output:?}");
    }
    assert_eq!(modes(temp), [0o600]);
    assert_asks_for_a_token(&top(temp, &format!("127.0.0.1:{}", free_port())).await);

    stop(server, temp, Signal::SIGINT).await;
    eventually("the file is gone", async || modes(temp).is_empty()).await;
}

#[tokio::test]
async fn the_file_of_a_service_that_was_killed_is_not_used() {
    let temp = TempDir::new().unwrap();
    let (temp, server) = (temp.path(), serve(temp.path()).await);
    let address = server.admin_addr.clone();
    stop(server, temp, Signal::SIGKILL).await;
    assert_eq!(modes(temp).len(), 1);
    assert_asks_for_a_token(&top(temp, &address).await);
}

#[tokio::test]
async fn no_token_is_left_in_a_folder_that_others_can_use() {
    let temp = TempDir::new().unwrap();
    let temp = temp.path();
    fs::create_dir(folder(temp)).unwrap();
    fs::set_permissions(folder(temp), fs::Permissions::from_mode(0o777)).unwrap();
    let server = serve(temp).await;
    assert_has(&server.process.log(), &["commands will need --admin-token"]);
    assert!(modes(temp).is_empty());
    assert_asks_for_a_token(&top(temp, &server.admin_addr).await);
    stop(server, temp, Signal::SIGINT).await;
}
