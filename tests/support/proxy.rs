//! Real proxies, each on the configuration that `deploy/` has for it.

use std::any::Any;
use std::fs;
use std::process::Command;

use tempfile::TempDir;

use super::{Envoy, Process, free_port, get, repo_path, tool};

/// What an installed nginx has around `conf.d/`, for one process that needs no root.
const NGINX_MAIN: &str = "
daemon off; master_process off; pid nginx.pid; error_log stderr;
events { worker_connections 4096; }
http {
    access_log off;
    keepalive_requests 1000000000;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    include deploy/nginx/rategate.conf;
}";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    Envoy,
    Nginx,
    Caddy,
    Traefik,
}

pub struct RunningProxy {
    pub port: u16,
    pub pid: u32,
    _process: Box<dyn Any + Send + Sync>,
}

impl Proxy {
    /// The flags of rategate that the configurations name.
    pub const AUTH_FLAGS: [&str; 4] = [
        "--auth-domain",
        "edge",
        "--auth-entry",
        "user=X-User-Id,device=X-Device-Id",
    ];

    /// Runs it on loopback, before the application and the replicas on these ports. `edits` are
    /// made last, and each must find its text.
    pub async fn start(self, app: u16, replicas: &[&str], edits: &[(&str, &str)]) -> RunningProxy {
        let port = free_port();
        let mut files: Vec<_> = self.files().iter().map(|path| (path, read(path))).collect();
        let moves = self.moves(port, app, replicas);
        let moves = moves.iter().map(|(from, to)| (*from, to.as_str()));
        for (from, to) in moves.chain(edits.iter().copied()) {
            let is_found = files.iter().any(|(_, text)| text.contains(from));
            assert!(is_found, "the files of {self:?} do not have {from:?}");
            for (_, text) in &mut files {
                *text = text.replace(from, to);
            }
        }

        let dir = TempDir::new().unwrap();
        let mut command = match self {
            Self::Envoy => {
                let envoy = Envoy::start(&files[0].1).await;
                return RunningProxy::new(port, envoy.process.pid(), envoy);
            }
            Self::Nginx => {
                fs::write(dir.path().join("nginx.conf"), NGINX_MAIN).unwrap();
                command("nginx", &["-e", "stderr", "-p", ".", "-c", "nginx.conf"])
            }
            Self::Caddy => command("caddy", &["run", "--config", files[0].0]),
            Self::Traefik => command("traefik", &["--configfile", files[0].0]),
        };
        for (path, text) in files {
            let path = dir.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        command.current_dir(&dir).env("HOME", dir.path());
        let mut process = Process::spawn(command);
        // Traefik answers 404 until it has its routes. No limit is charged for this path.
        let url = format!("http://127.0.0.1:{port}/%2F");
        let serves = async |_: &_| get(&url).await.is_ok_and(|(status, _)| status != 404);
        process.wait_until("the proxy serves", serves).await;
        RunningProxy::new(port, process.pid(), (process, dir))
    }

    /// Edits that make it wait for rategate, so that a busy machine lets no request through.
    pub fn patience(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Envoy => &[
                ("timeout: 1s", "timeout: 20s"),
                ("timeout: 0.02s", "timeout: 20s"),
                ("failure_mode_deny: false", "failure_mode_deny: true"),
            ],
            _ => &[("500ms", "20s")],
        }
    }

    fn files(self) -> &'static [&'static str] {
        match self {
            Self::Envoy => &["deploy/envoy/envoy.yaml"],
            Self::Nginx => &["deploy/nginx/rategate.conf"],
            Self::Caddy => &["deploy/caddy/Caddyfile"],
            Self::Traefik => &["deploy/traefik/traefik.yaml", "deploy/traefik/routes.yaml"],
        }
    }

    /// Edits that change every address to one of the test's, and leave the proxy no other to use.
    fn moves(self, port: u16, app: u16, replicas: &[&str]) -> Vec<(&'static str, String)> {
        let each = |line: &'static str, shipped: &str| {
            let lines = replicas.iter().map(|port| line.replace(shipped, port));
            (line, lines.collect())
        };
        let to_app = ("127.0.0.1:8000", format!("127.0.0.1:{app}"));
        match self {
            Self::Envoy => vec![
                each(
                    "        - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 8081}}}\n",
                    "8081",
                ),
                ("port_value: 8000", format!("port_value: {app}")),
                (
                    r#""::", ipv4_compat: true, port_value: 10000"#,
                    format!("127.0.0.1, port_value: {port}"),
                ),
            ],
            Self::Nginx => vec![
                each("server 127.0.0.1:8080 max_fails=3 fail_timeout=2s;", "8080"),
                to_app,
                ("listen 10000", format!("listen 127.0.0.1:{port}")),
                ("listen [::]:10000;", String::new()),
            ],
            Self::Caddy => vec![
                each(" 127.0.0.1:8080", "8080"),
                to_app,
                (":10000 {", format!(":{port} {{\n\tbind 127.0.0.1")),
                ("\tservers {", "\tadmin off\n\tservers {".into()),
            ],
            Self::Traefik => vec![
                each("        - url: http://127.0.0.1:8080\n", "8080"),
                to_app,
                (":10000", format!("127.0.0.1:{port}")),
                (":10001", format!(":{}", free_port())),
                (
                    "providers:",
                    "global: {checkNewVersion: false}\nproviders:".into(),
                ),
            ],
        }
    }
}

impl RunningProxy {
    fn new(port: u16, pid: u32, process: impl Any + Send + Sync) -> Self {
        Self {
            port,
            pid,
            _process: Box::new(process),
        }
    }
}

fn read(path: &str) -> String {
    fs::read_to_string(repo_path(path)).unwrap()
}

/// Without the environment, from which Go would take a proxy, and Caddy a folder to write to.
fn command(program: &str, args: &[&str]) -> Command {
    let mut command = tool(program);
    command.args(args).env_clear();
    command
}
