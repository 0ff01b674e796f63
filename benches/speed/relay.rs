//! Puts Redis a network away, by holding its replies back. It shares a core with Redis and the load,
//! so it is one thread that wakes only to move bytes.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::Result;
use foldhash::HashMap;

use crate::poller::Poller;

pub const DELAY: Duration = Duration::from_millis(1);
const LISTENER: u64 = 0;

/// A client's socket has an even token, and its socket to Redis has the next. Writes block, which is
/// safe because both sides always read.
pub fn serve(addr: SocketAddr, redis: SocketAddr) -> Result<()> {
    let (listener, mut poller) = (TcpListener::bind(addr)?, Poller::new()?);
    poller.watch(&listener, LISTENER)?;
    let (mut sockets, mut next_token) = (HashMap::<u64, TcpStream>::default(), 2);
    let mut held = VecDeque::<(Instant, u64, Vec<u8>)>::new();
    let (mut ready, mut scratch) = (Vec::new(), vec![0; 1 << 16]);
    loop {
        poller.wait(held.front().map(|(due, ..)| *due), &mut ready)?;
        let now = Instant::now();
        while let Some((_, to, reply)) = held.pop_front_if(|(due, ..)| *due <= now) {
            write(sockets.get(&to), &reply);
        }
        for &token in &ready {
            if token == LISTENER {
                for socket in [listener.accept()?.0, TcpStream::connect(redis)?] {
                    socket.set_nodelay(true)?;
                    poller.watch(&socket, next_token)?;
                    sockets.insert(next_token, socket);
                    next_token += 1;
                }
            } else if let Some(mut socket) = sockets.get(&token) {
                let other = token ^ 1;
                match socket.read(&mut scratch) {
                    Ok(0) | Err(_) => sockets.retain(|&t, _| t != token && t != other),
                    Ok(length) if token < other => write(sockets.get(&other), &scratch[..length]),
                    Ok(length) => held.push_back((now + DELAY, other, scratch[..length].into())),
                }
            }
        }
    }
}

/// A socket that fails is closed when it is next read.
fn write(socket: Option<&TcpStream>, bytes: &[u8]) {
    if let Some(mut socket) = socket {
        let _ = socket.write_all(bytes);
    }
}
