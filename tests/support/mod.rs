//! Real servers for the tests and the benchmark. Each runs on free loopback ports in a folder of
//! its own, is stopped when dropped, and prints its log if the test is failing.
//!
//! ```text
//! let redis = Redis::start().await;
//! let server = Rategate::builder()
//!     .rules("rules: [{name: orders, match: [key], rate: 1, period: 1h}]")
//!     .redis(&redis)
//!     .start()
//!     .await;
//! assert!(server.grpc.check("orders", "alice").await.allowed);
//! ```

#![allow(dead_code, unused_imports, reason = "no binary uses all of it")]
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod bootstrap;
mod browser;
mod envoy;
mod fleet;
mod grpc;
mod metrics;
mod pki;
mod ports;
mod postgres;
mod process;
mod proxy;
mod redis;
mod relay;
mod server;
mod spring;
mod xds;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use nix::sys::signal::Signal;

pub use self::bootstrap::Bootstrap;
pub use self::browser::Browser;
pub use self::envoy::{Envoy, start_app};
pub use self::fleet::Fleet;
pub use self::grpc::{Grpc, call, descriptor, request, request_costing};
pub use self::metrics::Metrics;
pub use self::pki::{Identity, Pki};
pub use self::ports::free_port;
pub use self::postgres::Postgres;
pub use self::process::{Process, must_succeed, tool};
pub use self::proxy::{Proxy, RunningProxy};
pub use self::redis::Redis;
pub use self::relay::Relay;
pub use self::server::{Builder, Output, PROGRAM, Rategate, rategate, run, without_settings};
pub use self::spring::{Gateway, Limiters};
pub use self::xds::XdsServer;

/// Long enough for a busy machine. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls until `holds` does: `eventually("the rule loads", async || ...).await`.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// An HTTP client that ignores the environment's proxy.
pub fn http() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([])
        .timeout(PATIENCE)
}

/// The status and body of a GET.
pub async fn get(url: &str) -> reqwest::Result<(u16, String)> {
    let response = http().build()?.get(url).send().await?;
    Ok((response.status().as_u16(), response.text().await?))
}

/// A path in the repository.
pub fn repo_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Replaces a file in one step, so that no reader sees half of it.
pub fn replace_file(path: &Path, contents: impl AsRef<[u8]>) {
    let draft = tempfile::NamedTempFile::new_in(path.parent().unwrap()).unwrap();
    fs::write(&draft, contents).unwrap();
    draft.persist(path).unwrap();
}
