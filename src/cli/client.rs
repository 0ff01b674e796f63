//! The way to the operations: a service's admin API, or the same API in this process on Postgres.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use axum::body::Bytes;
use hyper::{Method, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tonic::codegen::Service;

use super::output::raw;
use crate::admin::{self, Operations};
use crate::net::{Address, read_file};
use crate::server::{DatabaseSettings, Secret, TokenFile};

const NO_TOKEN: &str = "give the admin token, with --admin-token or RATEGATE_ADMIN_TOKEN.\n\
    It is the service's own --admin-token, or yours from `rategate users add`.\n\
    A service that has neither makes one up if it is started in a terminal, and prints it after #token=.";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than the service waits for Postgres.
const TIMEOUT: Duration = Duration::from_secs(180);
const BULK_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ToService {
    /// Print the admin API's JSON
    #[arg(long)]
    pub json: bool,
    /// The service's admin port: HOST:PORT, https://HOST:PORT or unix:PATH
    #[arg(
        long,
        env = "RATEGATE_ADMIN_ADDR",
        value_name = "ADDR",
        help_heading = "Connection"
    )]
    #[arg(default_value = "127.0.0.1:6070")]
    admin_addr: String,
    /// Its token [default: the one that your service on this machine made up]
    #[arg(
        long,
        env = "RATEGATE_ADMIN_TOKEN",
        value_name = "SECRET",
        help_heading = "Connection"
    )]
    #[arg(hide_env_values = true)]
    admin_token: Option<Secret>,
    /// A file that holds the token
    #[arg(
        long,
        env = "RATEGATE_ADMIN_TOKEN_FILE",
        value_name = "PATH",
        help_heading = "Connection"
    )]
    admin_token_file: Option<PathBuf>,
    /// Use TLS, and trust this CA
    #[arg(
        long,
        env = "RATEGATE_ADMIN_TLS_CA",
        value_name = "PEM",
        help_heading = "Connection"
    )]
    admin_tls_ca: Option<PathBuf>,
}

/// With a database URL, no service is needed.
#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub struct ToRules {
    #[command(flatten)]
    service: ToService,
    #[command(flatten, next_help_heading = "Connection")]
    database: DatabaseSettings,
}

pub struct Client {
    transport: Transport,
    json: bool,
}

enum Transport {
    Http {
        client: reqwest::Client,
        url: String,
        token: String,
    },
    InProcess(axum::Router),
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Refused {
    pub status: StatusCode,
    message: String,
}

/// One request. Query parameters without a value are left out.
pub struct Request {
    method: Method,
    path: String,
    body: Vec<u8>,
    timeout: Duration,
}

impl Request {
    pub fn new(method: Method, path: &str, query: &[(&str, Option<String>)]) -> Self {
        let given = query
            .iter()
            .filter_map(|(name, value)| Some((name, value.as_ref()?)));
        let query = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(given)
            .finish();
        Self {
            method,
            path: format!("/api/v1/{path}?{query}"),
            body: Vec::new(),
            timeout: TIMEOUT,
        }
    }

    /// For work that grows with the data. The service times each of its steps.
    pub fn unhurried(self) -> Self {
        Self {
            timeout: BULK_TIMEOUT,
            ..self
        }
    }

    pub fn bytes(self, body: Vec<u8>) -> Self {
        Self { body, ..self }
    }

    pub fn body(self, body: &impl Serialize) -> Result<Self> {
        Ok(self.bytes(serde_json::to_vec(body)?))
    }
}

impl ToService {
    pub fn connect(&self) -> Result<Client> {
        let token = Secret::read(self.admin_token.as_ref(), self.admin_token_file.as_deref())?;
        let mut client = reqwest::Client::builder()
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT);
        let token = match (token, local_address(&self.admin_addr)) {
            (Some(token), _) => token,
            (None, Some(address)) => {
                // `localhost` may also be ::1, where someone else could be listening.
                if let Address::Tcp(address) = address {
                    client = client.resolve("localhost", address);
                }
                TokenFile::read(&address).context(NO_TOKEN)?
            }
            (None, None) => bail!(NO_TOKEN),
        };
        let url = match (self.admin_addr.trim_end_matches('/'), &self.admin_tls_ca) {
            (socket, _) if socket.starts_with("unix:") => {
                client = client.unix_socket(&socket["unix:".len()..]);
                "http://localhost".to_owned()
            }
            (url, _) if url.contains("://") => url.to_owned(),
            (address, Some(_)) => format!("https://{address}"),
            (address, None) => format!("http://{address}"),
        };
        client = match &self.admin_tls_ca {
            Some(ca) => {
                client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&read_file(ca)?)?)
            }
            // A small image has no system CAs to load.
            None if url.starts_with("http://") => client.tls_certs_only([]),
            None => client,
        };
        let transport = Transport::Http {
            client: client.build()?,
            url,
            token: token.trim().to_owned(),
        };
        Ok(Client {
            transport,
            json: self.json,
        })
    }
}

/// The address, if it is plainly on this machine. No name is looked up, since it could lead
/// elsewhere by the time of the request.
fn local_address(address: &str) -> Option<Address> {
    let address = address.trim_end_matches('/');
    if address.starts_with("unix:") {
        return address.parse().ok();
    }
    let mut schemes = ["http://", "https://"].into_iter();
    let address = schemes
        .find_map(|scheme| address.strip_prefix(scheme))
        .unwrap_or(address);
    let address: SocketAddr = match address.strip_prefix("localhost:") {
        Some(port) => (Ipv4Addr::LOCALHOST, port.parse::<u16>().ok()?).into(),
        None => address.parse().ok()?,
    };
    address.ip().is_loopback().then_some(Address::Tcp(address))
}

impl ToRules {
    pub fn connect(&self, prefer_service: bool) -> Result<Client> {
        let Some(database) = self.database.read()?.filter(|_| !prefer_service) else {
            return self
                .service
                .connect()
                .context("no --database-url, so this goes through the admin API");
        };
        let api = admin::api(Operations {
            database: Some(database),
            replica: None,
            imports: Default::default(),
        });
        Ok(Client {
            transport: Transport::InProcess(api),
            json: self.service.json,
        })
    }
}

impl Client {
    pub fn prints_json(&self) -> bool {
        self.json
    }

    pub async fn fetch<T: DeserializeOwned>(&self, request: Request) -> Result<T> {
        parse(&self.send(request).await?)
    }

    /// Prints the answer: as it came with `--json`, and otherwise with `for_people`.
    pub async fn show<T: DeserializeOwned>(
        &self,
        request: Request,
        for_people: impl FnOnce(&T) -> std::io::Result<()>,
    ) -> Result<T> {
        let body = self.send(request).await?;
        let answer = parse(&body)?;
        match self.json {
            true => raw([&body[..], b"\n"].concat())?,
            false => for_people(&answer)?,
        }
        Ok(answer)
    }

    pub async fn send(
        &self,
        Request {
            method,
            path,
            body,
            timeout,
        }: Request,
    ) -> Result<Bytes> {
        let (status, body) = match &self.transport {
            Transport::Http { client, url, token } => {
                let request = client
                    .request(method, format!("{url}{path}"))
                    .bearer_auth(token)
                    .timeout(timeout)
                    .body(body);
                let unreachable = |error: reqwest::Error| {
                    anyhow!(
                        "cannot reach the admin port at {url}: {}",
                        anyhow!(error).root_cause()
                    )
                };
                let response = request.send().await.map_err(unreachable)?;
                (response.status(), response.bytes().await?)
            }
            Transport::InProcess(api) => {
                let request = hyper::Request::builder()
                    .method(method)
                    .uri(path)
                    .body(axum::body::Body::from(body))?;
                let response = api.clone().call(request).await?;
                (
                    response.status(),
                    axum::body::to_bytes(response.into_body(), usize::MAX).await?,
                )
            }
        };
        if status.is_success() {
            return Ok(body);
        }
        let failure: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let message = failure["error"]
            .as_str()
            .map_or_else(|| format!("the admin port answers {status}"), str::to_owned);
        Err(Refused { status, message }.into())
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body).context("the answer is not that of rategate's admin API")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_loopback_address_or_a_socket_is_local() {
        let local = |address| local_address(address).map(|address| address.to_string());
        for address in ["127.0.0.1:1", "localhost:1", "https://localhost:1/"] {
            assert_eq!(local(address).as_deref(), Some("127.0.0.1:1"));
        }
        assert_eq!(local("[::1]:1").as_deref(), Some("[::1]:1"));
        assert_eq!(local("unix:/a").as_deref(), Some("unix:/a"));
        for address in [
            "192.0.2.1:1",
            "localhost.example:1",
            "http://127.0.0.1:1@example.com",
            "example.com/http://127.0.0.1:1",
        ] {
            assert_eq!(local(address), None, "{address}");
        }
    }
}
