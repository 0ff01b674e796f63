//! A TCP relay that can fall silent, or be pointed at another server as a DNS name can.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

pub struct Relay {
    pub addr: String,
    state: Arc<Mutex<(String, CancellationToken)>>,
}

impl Relay {
    pub async fn to(target: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addr = listener.local_addr().unwrap().to_string();
        let state = Arc::new(Mutex::new((target.to_owned(), CancellationToken::new())));
        let current = state.clone();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let (target, silence) = current.lock().clone();
                tokio::spawn(async move {
                    let Ok(mut server) = TcpStream::connect(target).await else {
                        return;
                    };
                    let relay = copy_bidirectional(&mut client, &mut server);
                    if silence.run_until_cancelled(relay).await.is_none() {
                        std::future::pending().await
                    }
                });
            }
        });
        Self { addr, state }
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
