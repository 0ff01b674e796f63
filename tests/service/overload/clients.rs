//! Clients that hold memory and never give it back, beside one that behaves.

use futures_util::future::join_all;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};

use super::{overloads, peak_megabytes};
use crate::support::{Rategate, call, eventually, request};

const ENVOY: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const WATCH: &str = "/grpc.health.v1.Health/Watch";
const REFLECTION: &str = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
const ACK: u8 = 1;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

/// Frames for a client to send.
#[derive(Default)]
struct Script(Vec<u8>);

impl Script {
    fn frame(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.0
            .extend(&u32::try_from(payload.len()).unwrap().to_be_bytes()[1..]);
        self.0.extend([kind, flags]);
        self.0.extend(stream.to_be_bytes());
        self.0.extend(payload);
    }

    /// `headers` are in HPACK. A stream with no `body` is left open.
    fn streams(mut self, count: u32, path: &str, headers: &[u8], body: Option<&[u8]>) -> Vec<u8> {
        let post = [0x83, 0x86, 0x04, path.len().try_into().unwrap()];
        let head = [&post, path.as_bytes(), headers].concat();
        for stream in (0..count).map(|n| 2 * n + 1) {
            self.frame(HEADERS, END_HEADERS, stream, &head);
            if let Some(body) = body {
                body.chunks(16_384)
                    .for_each(|chunk| self.frame(DATA, 0, stream, chunk));
                self.frame(DATA, END_STREAM, stream, &[]);
            }
        }
        self.0
    }
}

fn message(bytes: &[u8]) -> Vec<u8> {
    let length = u32::try_from(bytes.len()).unwrap().to_be_bytes();
    [&[0], &length[..], bytes].concat()
}

async fn server() -> Rategate {
    let name = "n".repeat(100);
    let rules = format!("rules: [{{name: {name}, match: [k], rate: 9, period: 1h}}]");
    let settings = Rategate::builder().rules(&rules);
    settings.args(["--workers", "1"]).start().await
}

async fn send(address: &str, bytes: &[u8]) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    let mut socket = socket.connect(address.parse().unwrap()).await.unwrap();
    // The connection may be closed before all is written.
    let _ = socket.write_all(bytes).await;
    socket
}

/// Opens an HTTP/2 connection on which each stream may be sent `window` bytes of its answer.
async fn handshake(address: &str, window: u32) -> TcpStream {
    let mut hello = Script(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec());
    hello.frame(
        SETTINGS,
        0,
        0,
        &[&[0, 4], &window.to_be_bytes()[..]].concat(),
    );
    hello.frame(SETTINGS, ACK, 0, &[]);
    let mut socket = send(address, &hello.0).await;
    let mut head = [0; 9];
    while head[3] != WINDOW_UPDATE {
        socket.read_exact(&mut head).await.unwrap();
        socket
            .read_exact(&mut vec![0; head[2].into()])
            .await
            .unwrap();
    }
    socket
}

/// So many clients each send `script` and read no more, which together is well over the budget.
async fn spoils_nothing(clients: usize, window: u32, script: Vec<u8>) {
    let server = server().await;
    server.grpc.check("orders", "ann").await;
    let before = peak_megabytes(&server);
    let mut sockets = Vec::new();
    for _ in 0..clients {
        let mut socket = handshake(&server.grpc_addr, window).await;
        let _ = socket.write_all(&script).await;
        sockets.push(socket);
        server.grpc.check("orders", "ann").await;
    }
    eventually("some are closed", async || {
        server.grpc.check("orders", "ann").await;
        let open = server.metrics().await.value("rategate_connections");
        overloads(&server, "memory").await > 0.0 && open < clients as f64
    })
    .await;
    server
        .grpc
        .send(call("orders", &"k".repeat(100_000)))
        .await
        .unwrap();
    let grown = peak_megabytes(&server) - before;
    assert!(grown < 130, "{grown} MB");
}

#[tokio::test]
async fn streams_with_no_body_spoil_nothing() {
    spoils_nothing(60, 0, Script::default().streams(1024, ENVOY, &[], None)).await;
}

#[tokio::test]
async fn streams_that_claim_a_large_message_spoil_nothing() {
    let mut script = Script(Script::default().streams(1024, ENVOY, &[], None));
    (0..1024).for_each(|n| script.frame(DATA, 0, 2 * n + 1, &[0, 0, 0x40, 0, 0]));
    spoils_nothing(40, 0, script.0).await;
}

#[tokio::test]
async fn answers_that_are_never_taken_spoil_nothing() {
    let body = message(&request("default", &["k=v"]).encode_to_vec());
    // With a window of one byte, h2 accepts the whole answer and keeps it.
    spoils_nothing(
        30,
        1,
        Script::default().streams(1024, ENVOY, &[], Some(&body)),
    )
    .await;
}

#[tokio::test]
async fn large_answers_to_a_closed_window_spoil_nothing() {
    let body = message(&request("default", &["k=v"; 1024]).encode_to_vec());
    spoils_nothing(
        11,
        0,
        Script::default().streams(60, ENVOY, &[], Some(&body)),
    )
    .await;
}

#[tokio::test]
async fn health_watches_spoil_nothing() {
    spoils_nothing(
        20,
        0,
        Script::default().streams(1024, WATCH, &[], Some(&message(&[]))),
    )
    .await;
}

#[tokio::test]
async fn long_lists_of_headers_spoil_nothing() {
    // Each byte stands for `accept-encoding: gzip, deflate`.
    spoils_nothing(
        20,
        0,
        Script::default().streams(100, WATCH, &[0x90; 250], None),
    )
    .await;
}

#[tokio::test]
async fn questions_to_reflection_that_pile_up_spoil_nothing() {
    let list_services = message(&[0x3a, 0]).repeat(130_000);
    spoils_nothing(
        150,
        0,
        Script::default().streams(1, REFLECTION, &[], Some(&list_services)),
    )
    .await;
}

#[tokio::test]
async fn pipelined_requests_whose_answers_are_never_read_end_their_connection() {
    let server = server().await;
    let body = format!(r#"{{"{}": 1}}"#, "x".repeat(1_000_000));
    let head = format!(
        "POST /v1/check HTTP/1.1\r\nhost: a\r\ncontent-length: {}",
        body.len()
    );
    let requests = format!("{head}\r\n\r\n{body}").repeat(30);
    let _sockets = join_all((0..3).map(|_| send(&server.http_addr, requests.as_bytes()))).await;
    eventually("all are closed", async || {
        overloads(&server, "write_timeout").await == 3.0
    })
    .await;
    server.wait_for_metric("rategate_connections", 0).await;
}
