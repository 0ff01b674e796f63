//! A socket, with or without TLS, and the protocol spoken on it.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use super::http1::Http1;
use super::http2::Http2;
use super::protocol::{Protocol, Room};
use super::results::Results;
use super::shape::Load;
use super::work::Api;
use crate::support::{Identity, PATIENCE};

/// Sent as `grpc-timeout` by a load that has no deadline.
const LONG_TIMEOUT: Duration = Duration::from_secs(10);

/// The socket does not block, so that a server that stops reading holds up no other connection.
pub struct Connection {
    pub socket: TcpStream,
    tls: Option<ClientConnection>,
    protocol: Box<dyn Protocol>,
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Connection {
    pub fn open(addr: SocketAddr, load: &Load) -> Result<Self> {
        let mut socket =
            TcpStream::connect(addr).with_context(|| format!("connecting to {addr}"))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        let tls = load
            .tls
            .clone()
            .map(|config| ClientConnection::new(config, addr.ip().into()));
        let mut tls = tls.transpose()?;
        if let Some(tls) = &mut tls {
            tls.set_buffer_limit(None);
            tls.complete_io(&mut socket)?;
        }
        socket.set_nonblocking(true)?;
        let mut output = Vec::new();
        let protocol: Box<dyn Protocol> = match load.work.api {
            Api::Grpc { path } => {
                let timeout = format!("{}m", load.deadline.unwrap_or(LONG_TIMEOUT).as_millis());
                let headers = [
                    ["te", "trailers"],
                    ["content-type", "application/grpc"],
                    ["grpc-timeout", &timeout],
                ];
                Box::new(Http2::new(path, &headers, &mut output))
            }
            Api::JsonOverHttp2 { path } => Box::new(Http2::new(
                path,
                &[["content-type", "application/json"]],
                &mut output,
            )),
            Api::Http1 => Box::new(Http1::default()),
        };
        Ok(Self {
            socket,
            tls,
            protocol,
            input: Vec::new(),
            output,
        })
    }

    pub fn await_greeting(&mut self) -> Result<()> {
        self.socket.set_nonblocking(false)?;
        let start = Instant::now();
        while !self.protocol.is_greeted() {
            self.flush()?;
            let is_open = self.receive(&mut [0; 1024], &mut Results::default())?;
            ensure!(
                is_open && start.elapsed() < PATIENCE,
                "the server sent no greeting"
            );
        }
        Ok(self.socket.set_nonblocking(true)?)
    }

    pub fn room(&self) -> Room {
        self.protocol.room()
    }

    pub fn open_calls(&self) -> usize {
        self.protocol.open_calls()
    }

    pub fn give_up(&mut self, due: Instant, results: &mut Results) {
        self.protocol.give_up(due, &mut self.output, results);
    }

    pub fn send(&mut self, request: &[u8], due: Instant) {
        self.protocol.send(request, due, &mut self.output);
    }

    /// Writes what fits. A socket that has failed is found out when it is read.
    pub fn flush(&mut self) -> Result<()> {
        if let Some(tls) = &mut self.tls {
            tls.writer().write_all(&self.output)?;
            self.output.clear();
            while tls.wants_write() && tls.write_tls(&mut self.socket).is_ok() {}
        } else if !self.output.is_empty() {
            let written = self.socket.write(&self.output).unwrap_or(0);
            self.output.drain(..written);
        }
        Ok(())
    }

    /// Reads from the socket once, and says whether it is still open.
    pub fn receive(&mut self, scratch: &mut [u8], results: &mut Results) -> Result<bool> {
        let length = match self.socket.read(scratch) {
            Ok(0) => return Ok(false),
            Ok(length) => length,
            Err(error) => return Ok(error.kind() == ErrorKind::WouldBlock),
        };
        let mut received = &scratch[..length];
        if let Some(tls) = &mut self.tls {
            while !received.is_empty() {
                ensure!(tls.read_tls(&mut received)? > 0, "the server ended TLS");
                tls.process_new_packets()?;
                if let Err(error) = tls.reader().read_to_end(&mut self.input) {
                    ensure!(error.kind() == ErrorKind::WouldBlock, error);
                }
            }
        } else {
            self.input.extend_from_slice(received);
        }
        let used = self
            .protocol
            .receive(&self.input, &mut self.output, results)?;
        self.input.drain(..used);
        Ok(true)
    }
}

/// For gRPC to a server certified by `ca`, as `client`.
pub fn mutual_tls(ca: &str, client: &Identity) -> Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(ca)?)?;
    let chain = vec![CertificateDer::from_pem_file(&client.cert)?];
    let mut config = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, PrivateKeyDer::from_pem_file(&client.key)?)?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(Arc::new(config))
}
