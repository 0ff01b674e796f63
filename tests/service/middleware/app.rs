//! Runs the apps from the copies that `tests/middleware/install` makes.

use std::fs;
use std::process::Command;
use std::time::Duration;

use reqwest::{Client, RequestBuilder};
use tokio::net::TcpStream;

use crate::support::{Process, Rategate, free_port, http, repo_path, tool};

#[derive(Clone, Copy, Debug)]
pub enum Language {
    Python,
    Node,
    Go,
}

impl Language {
    pub fn address(self, server: &Rategate) -> &str {
        match self {
            Self::Python | Self::Node => &server.http_addr,
            Self::Go => &server.grpc_addr,
        }
    }

    /// The command for `app` or `steered`.
    fn command(self, name: &str) -> Command {
        let copies = repo_path("target/tools/middleware");
        let middleware = match self {
            Self::Python => "python/middleware.py",
            Self::Node => "node/middleware.ts",
            Self::Go => "go/ratelimit/middleware.go",
        };
        assert!(
            fs::read(copies.join(middleware)).ok()
                == fs::read(repo_path("examples").join(middleware)).ok(),
            "the copy of {middleware} is missing or old; tests/run --all makes it"
        );
        let (mut command, script) = match self {
            Self::Python => (
                Command::new(copies.join("python/.venv/bin/python")),
                format!("python/{name}.py"),
            ),
            Self::Node => (node(), format!("node/{name}.ts")),
            Self::Go if name == "app" => return Command::new(copies.join("go/bin/example")),
            Self::Go => return Command::new(copies.join("go/bin").join(name)),
        };
        command.arg(copies.join(script));
        command
    }
}

/// `tests/run` installs one from conda where the system's is too old.
fn node() -> Command {
    match repo_path("target/tools/conda/bin/node") {
        path if path.exists() => Command::new(path),
        _ => tool("node"),
    }
}

pub struct App {
    pub process: Process,
    pub addr: String,
    client: Client,
}

impl App {
    /// The app that a reader runs.
    pub async fn example(language: Language, server: &Rategate) -> Self {
        Self::start(language.command("app"), &[language.address(server)]).await
    }

    /// `when_away` is `allow` or `deny`.
    pub async fn steered(
        language: Language,
        rategate: &str,
        timeout: Duration,
        when_away: &str,
    ) -> Self {
        let args = [rategate, &timeout.as_millis().to_string(), when_away];
        Self::start(language.command("steered"), &args).await
    }

    async fn start(mut command: Command, args: &[&str]) -> Self {
        let port = free_port().to_string();
        command.arg(&port).args(args);
        let (mut process, addr) = (Process::spawn(command), format!("127.0.0.1:{port}"));
        let listens = async |_: &_| TcpStream::connect(&addr).await.is_ok();
        process.wait_until("the app listens", listens).await;
        Self {
            process,
            addr,
            client: http().build().unwrap(),
        }
    }

    pub fn get(&self, path: &str, key: &str) -> RequestBuilder {
        let request = self.client.get(format!("http://{}{path}", self.addr));
        request.header("x-api-key", key.as_bytes())
    }

    pub fn post(&self, path: &str, call: &str, key: impl AsRef<[u8]>) -> RequestBuilder {
        let request = self.client.post(format!("http://{}{path}", self.addr));
        request
            .header("call", call)
            .header("x-api-key", key.as_ref())
    }
}
