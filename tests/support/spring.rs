//! A real Spring Cloud Gateway: the one in `clients/spring/src/test`.

use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use super::{Process, free_port, must_succeed, repo_path, tool};

/// Builds and lints the module, once. The result is the jars that the gateway depends on.
static DEPENDENCIES: LazyLock<String> = LazyLock::new(|| {
    must_succeed(
        tool("mvn")
            // The build is too short to gain from the optimising compiler.
            .env("JDK_JAVA_OPTIONS", "-XX:TieredStopAtLevel=1")
            .args(["--batch-mode", "--no-transfer-progress"])
            .args(["test", "dependency:build-classpath"])
            .current_dir(repo_path("clients/spring")),
    );
    fs::read_to_string(repo_path("clients/spring/target/classpath")).unwrap()
});

/// Which of our module and the reactive Redis starter a gateway depends on.
#[derive(Clone, Copy, PartialEq)]
pub enum Limiters {
    Rategate,
    Redis,
    Both,
}

pub struct Gateway {
    pub process: Process,
    pub port: u16,
}

impl Gateway {
    /// The command that runs it in front of the port `app`. A setting is a further argument,
    /// `-Dname=value`.
    pub fn command(limiters: Limiters, app: u16) -> Command {
        let is_redis = |jar: &&str| {
            let name = jar.rsplit('/').next().unwrap();
            name.contains("redis") || name.contains("lettuce")
        };
        let mut class_path = vec!["test-classes"];
        class_path.extend((limiters != Limiters::Redis).then_some("classes"));
        let jars = DEPENDENCIES.split(':');
        class_path.extend(jars.filter(|jar| limiters != Limiters::Rategate || !is_redis(jar)));
        let mut command = tool("java");
        command
            .current_dir(repo_path("clients/spring/target"))
            .env("CLASSPATH", env::join_paths(class_path).unwrap())
            .arg("--enable-native-access=ALL-UNNAMED")
            .arg(format!("-Dapp=http://127.0.0.1:{app}"));
        command
    }

    /// Runs a [`Self::command`] without waiting for it.
    pub fn spawn(mut command: Command) -> Self {
        let port = free_port();
        command.args([&format!("-Dserver.port={port}"), "example.Gateway"]);
        let process = Process::spawn(command);
        Self { process, port }
    }

    /// Runs a [`Self::command`], and returns once it serves.
    pub async fn start(command: Command) -> Self {
        let mut gateway = Self::spawn(command);
        let serves = async |java: &Process| java.log().contains("Started Gateway");
        gateway
            .process
            .wait_until("the gateway serves", serves)
            .await;
        gateway
    }
}
