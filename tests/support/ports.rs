//! Ports that no other test takes, even while their server is down.

use std::net::{Ipv4Addr, UdpSocket};
use std::ops::Range;
use std::sync::Mutex;

use tokio::net::TcpSocket;

/// Below the range that the kernel hands to clients, and so are the ports 10,000 higher, where
/// Redis Cluster nodes talk to each other.
const PORTS: Range<u16> = 12_000..22_000;
const BLOCK: u16 = 50;

/// A loopback TCP port that is this caller's until the process ends.
pub fn free_port() -> u16 {
    static UNUSED: Mutex<Range<u16>> = Mutex::new(0..0);
    let mut unused = UNUSED.lock().unwrap();
    loop {
        match unused.find(|&port| is_free(port)) {
            Some(port) => return port,
            None => *unused = claim_block(),
        }
    }
}

/// The UDP port with a block's first number is its lock among test processes.
fn claim_block() -> Range<u16> {
    for first in PORTS.step_by(BLOCK.into()) {
        if let Ok(lock) = UdpSocket::bind((Ipv4Addr::LOCALHOST, first)) {
            std::mem::forget(lock);
            return first..first + BLOCK;
        }
    }
    panic!("every port in {PORTS:?} is taken");
}

/// Binds without listening: a child forked meanwhile then holds nothing that blocks the server.
fn is_free(port: u16) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok()
}
