//! The `rategate` binary, as a server and as a command.

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use tempfile::TempDir;

use super::{Grpc, Metrics, Postgres, Process, Redis, eventually, free_port, get, replace_file};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_rategate");
const RULES_FILE: &str = "rules.yaml";

/// A server's settings. Each `start` is another replica, with ports of its own.
///
/// The builder's own settings travel as variables, so that any flag in `args` overrides them.
#[derive(Clone)]
pub struct Builder {
    program: PathBuf,
    args: Vec<OsString>,
    env: Vec<(String, OsString)>,
    dir: Arc<TempDir>,
}

impl Builder {
    /// Another binary, or the same one under another name.
    pub fn program(mut self, program: impl Into<PathBuf>) -> Self {
        self.program = program.into();
        self
    }

    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    /// Rules from a file with this text. [`Rategate::write_rules`] changes it.
    pub fn rules(self, yaml: &str) -> Self {
        let path = self.dir.path().join(RULES_FILE);
        replace_file(&path, yaml);
        self.env("RATEGATE_RULES", path)
    }

    /// Buckets in `redis`, with a timeout so long that a busy machine degrades no answer.
    pub fn redis(self, redis: &Redis) -> Self {
        self.env("RATEGATE_REDIS_URL", redis.url())
            .env("RATEGATE_REDIS_TIMEOUT", "10s")
    }

    pub fn postgres(self, postgres: &Postgres) -> Self {
        self.env("RATEGATE_DATABASE_URL", postgres.url())
    }

    /// Starts a replica and waits for `/readyz`.
    pub async fn start(&self) -> Rategate {
        let mut server = self.spawn();
        server.wait_until_ready().await;
        server
    }

    /// Starts a replica that must refuse to, and returns what it said.
    pub async fn fails_to_start(&self) -> String {
        let mut server = self.spawn();
        let status = server.process.wait_for_exit().await;
        let log = server.process.log();
        assert!(matches!(status.code(), Some(1 | 2)), "{status}");
        log
    }

    /// Starts a replica without waiting for it.
    pub fn spawn(&self) -> Rategate {
        let [grpc_addr, metrics_addr, http_addr, admin_addr] =
            [(); 4].map(|()| format!("127.0.0.1:{}", free_port()));
        let mut command = without_settings(&self.program);
        command
            .env("RATEGATE_GRPC_ADDR", &grpc_addr)
            .env("RATEGATE_METRICS_ADDR", &metrics_addr)
            .env("RATEGATE_HTTP_ADDR", &http_addr)
            .env("RATEGATE_ADMIN_ADDR", &admin_addr)
            .envs(self.env.iter().cloned())
            .args(&self.args);
        Rategate {
            process: Process::spawn(command),
            grpc: Grpc::new(&grpc_addr),
            grpc_addr,
            metrics_addr,
            http_addr,
            admin_addr,
            dir: self.dir.clone(),
        }
    }
}

/// One replica. Its addresses are `127.0.0.1:PORT`.
pub struct Rategate {
    pub process: Process,
    pub grpc: Grpc,
    pub grpc_addr: String,
    pub metrics_addr: String,
    pub http_addr: String,
    pub admin_addr: String,
    dir: Arc<TempDir>,
}

impl Rategate {
    pub fn builder() -> Builder {
        Builder {
            program: PROGRAM.into(),
            args: Vec::new(),
            env: Vec::new(),
            dir: Arc::new(TempDir::new().unwrap()),
        }
    }

    pub fn grpc_port(&self) -> &str {
        self.grpc_addr.rsplit(':').next().unwrap()
    }

    pub fn http_port(&self) -> &str {
        self.http_addr.rsplit(':').next().unwrap()
    }

    /// The status of `/healthz` or `/readyz`; `None` while nothing listens.
    pub async fn probe(&self, path: &str) -> Option<u16> {
        probe(&self.metrics_addr, path).await
    }

    pub async fn wait_until_ready(&mut self) {
        let ready = async |_: &_| probe(&self.metrics_addr, "/readyz").await == Some(200);
        self.process.wait_until("rategate is ready", ready).await;
    }

    /// Ends it with SIGTERM. The test's clients run meanwhile, so that they can close their connections.
    pub async fn shut_down(&mut self) {
        self.process.signal(super::Signal::SIGTERM);
        assert!(self.process.wait_for_exit().await.success());
    }

    /// Starts it again on the same ports. Kills it first if it still runs.
    pub async fn restart(&mut self) {
        self.process.respawn();
        self.grpc = Grpc::new(&self.grpc_addr);
        self.wait_until_ready().await;
    }

    pub async fn metrics(&self) -> Metrics {
        Metrics::scrape(&format!("http://{}/metrics", self.metrics_addr)).await
    }

    /// Polls until the series of `name` add up to `value`.
    pub async fn wait_for_metric(&self, name: &str, value: u64) {
        let reached = async || self.metrics().await.sum(name, &[]) == value as f64;
        eventually(&format!("{name} is {value}"), reached).await;
    }

    /// Replaces the file of [`Builder::rules`], which the builder's replicas share.
    pub fn write_rules(&self, yaml: &str) {
        replace_file(&self.dir.path().join(RULES_FILE), yaml);
    }
}

async fn probe(addr: &str, path: &str) -> Option<u16> {
    let (status, _) = get(&format!("http://{addr}{path}")).await.ok()?;
    Some(status)
}

/// The binary as a command to build on and pass to [`run`].
pub fn rategate(args: &[&str]) -> Command {
    let mut command = without_settings(Path::new(PROGRAM));
    command.args(args);
    command
}

/// Keeps the developer's own settings away from the tests.
pub fn without_settings(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear();
    command.envs(env::var_os("PATH").map(|path| ("PATH", path)));
    command
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a command to its end: `run(rategate(&["check", "orders", "ann"])).await`.
pub async fn run(mut command: Command) -> Output {
    let output = tokio::task::spawn_blocking(move || command.output());
    let output = output.await.unwrap().unwrap();
    Output {
        code: output.status.code().expect("a signal ended it"),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}
