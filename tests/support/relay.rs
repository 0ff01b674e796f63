//! A TCP relay that can delay replies, fall silent, or be pointed at another server as a DNS name can.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

pub struct Relay {
    pub addr: String,
    state: Arc<Mutex<(String, CancellationToken)>>,
    accepted: Arc<AtomicUsize>,
}

impl Relay {
    pub async fn to(target: &str) -> Self {
        Self::delaying(target, || Duration::ZERO).await
    }

    /// Holds each reply back for as long as `delay` says. Those behind it wait too, as in TCP.
    pub async fn delaying(
        target: &str,
        delay: impl Fn() -> Duration + Send + Sync + 'static,
    ) -> Self {
        let delay = Arc::new(delay);
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addr = listener.local_addr().unwrap().to_string();
        let state = Arc::new(Mutex::new((target.to_owned(), CancellationToken::new())));
        let accepted = Arc::new(AtomicUsize::new(0));
        let (current, count) = (state.clone(), accepted.clone());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                count.fetch_add(1, Ordering::Relaxed);
                let (target, silence) = current.lock().clone();
                let delay = delay.clone();
                tokio::spawn(async move {
                    let Ok(server) = TcpStream::connect(target).await else {
                        return;
                    };
                    let mut relay = std::pin::pin!(relay(client, server, &*delay));
                    if silence.run_until_cancelled(&mut relay).await.is_none() {
                        std::future::pending().await
                    }
                });
            }
        });
        Self {
            addr,
            state,
            accepted,
        }
    }

    /// How many connections have been made to it.
    pub fn accepted(&self) -> usize {
        self.accepted.load(Ordering::Relaxed)
    }

    /// The connections that are open stay so, and carry nothing more. New ones work.
    pub fn silence(&self) {
        std::mem::take(&mut self.state.lock().1).cancel();
    }

    /// For new connections.
    pub fn point_at(&self, target: &str) {
        target.clone_into(&mut self.state.lock().0);
    }
}

async fn relay(
    mut client: TcpStream,
    mut server: TcpStream,
    delay: &(impl Fn() -> Duration + Sync),
) -> std::io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let (held, mut due) = tokio::sync::mpsc::unbounded_channel();
    let requests = async {
        copy(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await
    };
    let hold = async move {
        let mut bytes = vec![0; 1 << 16];
        while let count @ 1.. = from_server.read(&mut bytes).await? {
            let _ = held.send((Instant::now() + delay(), bytes[..count].to_vec()));
        }
        Ok(())
    };
    let release = async {
        while let Some((at, bytes)) = due.recv().await {
            if at > Instant::now() {
                sleep_until(at).await;
            }
            to_client.write_all(&bytes).await?;
        }
        to_client.shutdown().await
    };
    tokio::try_join!(requests, hold, release).map(drop)
}
