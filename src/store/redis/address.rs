//! `--redis-url`, parsed: which form of Redis, where, and how to log in.

use redis::io::tcp::TcpSettings;
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{
    Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, RedisConnectionInfo, RedisError,
    RedisResult, TlsCertificates, TlsMode,
};

/// It holds passwords, so it has no `Debug`, and `Display` shows only the place.
#[derive(Clone)]
pub struct RedisAddress {
    pub(super) form: Form,
    /// The single server, or the Sentinels, or some nodes of the Cluster.
    servers: Vec<ConnectionInfo>,
    certificates: Option<TlsCertificates>,
}

#[derive(Clone)]
pub(super) enum Form {
    Single,
    Sentinel {
        master: String,
        username: Option<String>,
        password: Option<String>,
    },
    Cluster,
}

/// No message repeats the URL, which may hold a password.
#[derive(Debug, thiserror::Error)]
pub enum AddressError {
    #[error(
        "it must start with redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://"
    )]
    Scheme,
    #[error("it must name the master: redis+sentinel://HOST:PORT,HOST:PORT/MASTER")]
    NoMaster,
    #[error("the only options for Sentinel are sentinel_username and sentinel_password")]
    SentinelOption,
    #[error("certificates are given, but the URL does not start with rediss")]
    NotTls,
    #[error("{0} (percent-encode any of `/ ? # %` in a password)")]
    Invalid(#[from] RedisError),
}

impl RedisAddress {
    /// `password` takes the place of the URL's.
    pub fn parse(
        url: &str,
        password: Option<&str>,
        certificates: Option<TlsCertificates>,
    ) -> Result<Self, AddressError> {
        let (scheme, rest) = url.trim().split_once("://").ok_or(AddressError::Scheme)?;
        let (form, urls) = match scheme.split_once('+') {
            Some((scheme @ ("redis" | "rediss"), form @ ("sentinel" | "cluster"))) => {
                split_servers(scheme, form, rest)?
            }
            _ if matches!(scheme, "redis" | "rediss" | "unix" | "redis+unix") => {
                (Form::Single, vec![url.trim().to_owned()])
            }
            _ => return Err(AddressError::Scheme),
        };
        if certificates.is_some() && !scheme.starts_with("rediss") {
            return Err(AddressError::NotTls);
        }
        let server = |url: String| {
            let mut info = url.into_connection_info()?.set_tcp_settings(tcp_settings());
            if let Some(password) = password {
                let login = info.redis_settings().clone().set_password(password);
                info = info.set_redis_settings(login);
            }
            match certificates.clone() {
                Some(tls) => Ok(Client::build_with_tls(info, tls)?
                    .get_connection_info()
                    .clone()),
                None => RedisResult::Ok(info),
            }
        };
        Ok(Self {
            form,
            servers: urls.into_iter().map(server).collect::<Result<_, _>>()?,
            certificates,
        })
    }

    pub(super) fn servers(&self) -> &[ConnectionInfo] {
        &self.servers
    }

    /// The Sentinels with their own login, and the master's name, if this address has them.
    pub(super) fn sentinels(&self) -> Option<(Vec<ConnectionInfo>, &str)> {
        let Form::Sentinel {
            master,
            username,
            password,
        } = &self.form
        else {
            return None;
        };
        let mut login = RedisConnectionInfo::default();
        if let Some(username) = username {
            login = login.set_username(username);
        }
        if let Some(password) = password {
            login = login.set_password(password);
        }
        let with_login = |server: &ConnectionInfo| server.clone().set_redis_settings(login.clone());
        Some((self.servers.iter().map(with_login).collect(), master))
    }

    /// A client for the Sentinels, if this address names them.
    pub(super) fn sentinel(&self) -> RedisResult<Option<SentinelClient>> {
        let Some((sentinels, master)) = self.sentinels() else {
            return Ok(None);
        };
        let (login, sentinel_login) = (
            self.servers[0].redis_settings(),
            sentinels[0].redis_settings(),
        );
        let addresses = sentinels.iter().map(|server| server.addr().clone());
        let mut client = SentinelClientBuilder::new(addresses, master, SentinelServerType::Master)?
            .set_client_to_redis_db(login.db())
            .set_client_to_redis_tcp_settings(tcp_settings());
        if let Some(username) = login.username() {
            client = client.set_client_to_redis_username(username);
        }
        if let Some(password) = login.password() {
            client = client.set_client_to_redis_password(password);
        }
        if let Some(username) = sentinel_login.username() {
            client = client.set_client_to_sentinel_username(username);
        }
        if let Some(password) = sentinel_login.password() {
            client = client.set_client_to_sentinel_password(password);
        }
        if let ConnectionAddr::TcpTls { insecure, .. } = self.servers[0].addr() {
            let mode = if *insecure {
                TlsMode::Insecure
            } else {
                TlsMode::Secure
            };
            client = client.set_client_to_redis_tls_mode(mode);
        }
        if let Some(certificates) = &self.certificates {
            client = client
                .set_client_to_redis_certificates(certificates.clone())
                .set_client_to_sentinel_certificates(certificates.clone());
        }
        client.build().map(Some)
    }
}

/// Another node of `server`'s Cluster. An empty host is Redis's way to say "the same".
pub(super) fn sibling(server: &ConnectionInfo, new_host: &str, new_port: u16) -> ConnectionInfo {
    let mut addr = server.addr().clone();
    if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut addr {
        *port = new_port;
        if !new_host.is_empty() {
            new_host.clone_into(host);
        }
    }
    server.clone().set_addr(addr)
}

/// Turns `LOGIN@HOST,HOST/PATH?OPTIONS` into one plain URL for each host.
fn split_servers(
    scheme: &str,
    form: &str,
    rest: &str,
) -> Result<(Form, Vec<String>), AddressError> {
    let (rest, fragment) = rest.split_at(rest.find('#').unwrap_or(rest.len()));
    let (rest, options) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));

    let (form, database, default_port) = if form == "cluster" {
        (Form::Cluster, path, "")
    } else {
        let (master, database) = path.split_once('/').unwrap_or((path, ""));
        (sentinel_form(master, options)?, database, ":26379")
    };
    let url = |host: &str| {
        let has_port = host.contains(':') && !host.ends_with(']');
        let port = if has_port { "" } else { default_port };
        format!("{scheme}://{login}{host}{port}/{database}{fragment}")
    };
    Ok((form, hosts.split(',').map(str::trim).map(url).collect()))
}

fn sentinel_form(master: &str, options: &str) -> Result<Form, AddressError> {
    if master.is_empty() {
        return Err(AddressError::NoMaster);
    }
    let (mut username, mut password) = (None, None);
    for (name, value) in url::form_urlencoded::parse(options.as_bytes()) {
        match &*name {
            "sentinel_username" => username = Some(value.into_owned()),
            "sentinel_password" => password = Some(value.into_owned()),
            _ => return Err(AddressError::SentinelOption),
        }
    }
    Ok(Form::Sentinel {
        master: master.to_owned(),
        username,
        password,
    })
}

fn tcp_settings() -> TcpSettings {
    // The redis crate leaves Nagle's algorithm on, which would hold back a second batch.
    TcpSettings::default().set_nodelay(true)
}

impl std::fmt::Display for RedisAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let servers: Vec<_> = self.servers.iter().map(|s| s.addr().to_string()).collect();
        let servers = servers.join(",");
        match &self.form {
            Form::Single => write!(f, "Redis at {servers}"),
            Form::Sentinel { master, .. } => write!(f, "Redis {master}, by Sentinel at {servers}"),
            Form::Cluster => write!(f, "Redis Cluster at {servers}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(url: &str) -> String {
        match RedisAddress::parse(url, None, None) {
            Ok(address) => address.to_string(),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn every_form_is_shown_without_its_passwords() {
        assert_eq!(shown("redis://u:hunter2@a/3"), "Redis at a:6379");
        assert_eq!(
            shown("unix:///run/r.sock?pass=hunter2"),
            "Redis at /run/r.sock"
        );
        assert_eq!(
            shown("rediss+cluster://:hunter2@a:1, b"),
            "Redis Cluster at a:1,b:6379"
        );
        assert_eq!(
            shown("redis+sentinel://:hunter2@a:1,b/main/2?sentinel_password=hunter2"),
            "Redis main, by Sentinel at a:1,b:26379"
        );
    }

    #[test]
    fn errors_name_the_cause_and_no_password() {
        for (url, cause) in [
            ("hunter2@a:6379", "must start with"),
            ("http://:hunter2@a", "must start with"),
            ("redis://:hunter2/x@a", "percent-encode"),
            ("redis+sentinel://:hunter2@a", "name the master"),
            ("redis+sentinel://a/m?password=hunter2", "sentinel_password"),
        ] {
            let error = shown(url);
            assert!(
                error.contains(cause) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
