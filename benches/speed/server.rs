//! A server to be measured.

use std::any::Any;
use std::net::SocketAddr;
use std::rc::Rc;

use anyhow::Result;

use crate::options::Peer;
use crate::support::{Metrics, Rategate};
use crate::usage;

/// Where to send load, and where to read what that costs.
#[derive(Clone)]
pub struct Server {
    pub addr: SocketAddr,
    /// A second replica, which is sent load only to count what both admit.
    pub replica: Option<SocketAddr>,
    pub pid: Option<u32>,
    pub redis: Vec<SocketAddr>,
    pub rategate: Option<Rc<Rategate>>,
    /// Processes that stop with the last clone.
    pub keeps: Vec<Rc<dyn Any>>,
}

impl Server {
    pub fn peer(peer: &Peer) -> Self {
        Self {
            addr: peer.addr,
            replica: peer.replica,
            pid: peer.pid,
            redis: peer.redis.into_iter().collect(),
            rategate: None,
            keeps: Vec::new(),
        }
    }

    /// A process of ours that is not rategate.
    pub fn other(port: u16, pid: u32, process: impl Any) -> Self {
        Self {
            addr: loopback(port),
            replica: None,
            pid: Some(pid),
            redis: Vec::new(),
            rategate: None,
            keeps: vec![Rc::new(process)],
        }
    }

    /// The same server, reached through another port or a proxy.
    pub fn at(&self, addr: SocketAddr) -> Self {
        Self {
            addr,
            ..self.clone()
        }
    }

    /// With load sent to `proxy` and CPU time still that of this server.
    pub fn behind(&self, proxy: Self) -> Self {
        let mut server = self.at(proxy.addr);
        server.keeps.extend(proxy.keeps);
        server
    }

    pub fn cpu_seconds(&self) -> Result<Option<f64>> {
        self.pid.map(usage::cpu_seconds).transpose()
    }

    pub async fn metrics(&self) -> Option<Metrics> {
        Some(self.rategate.as_ref()?.metrics().await)
    }
}

pub fn loopback(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}
