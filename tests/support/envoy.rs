//! A real Envoy, and an application to put behind it.

use std::fs;

use axum::Router;
use axum::http::Uri;
use tempfile::NamedTempFile;
use tokio::net::TcpListener;

use super::{Process, repo_path, tool};

pub struct Envoy {
    pub process: Process,
    config: NamedTempFile,
}

impl Envoy {
    /// Runs a bootstrap configuration, in YAML or JSON, on one worker. Returns once it serves.
    pub async fn start(bootstrap: &str) -> Self {
        let config = NamedTempFile::with_suffix(".yaml").unwrap();
        fs::write(&config, bootstrap).unwrap();
        let mut command = tool("envoy");
        command
            .args(["--disable-hot-restart", "--concurrency", "1", "-c"])
            .arg(config.path());
        let mut process = Process::spawn(command);
        let serves = async |envoy: &Process| envoy.log().contains("starting workers");
        process.wait_until("Envoy serves", serves).await;
        Self { process, config }
    }

    /// Runs a file of the repository with `edits` made, each of which must find its text.
    pub async fn start_edited(path: &str, edits: &[(&str, &str)]) -> Self {
        let mut bootstrap = fs::read_to_string(repo_path(path)).unwrap();
        for (from, to) in edits {
            assert!(bootstrap.contains(from), "{path} does not have {from:?}");
            bootstrap = bootstrap.replace(from, to);
        }
        Self::start(&bootstrap).await
    }
}

/// Serves 200, with the path, the query and the body that it was sent, until the test ends. Returns the port.
pub async fn start_app() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let app = Router::new().fallback(async |uri: Uri, body: String| format!("{uri}{body}"));
    tokio::spawn(axum::serve(listener, app).into_future());
    port
}
