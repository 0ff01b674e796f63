//! The connections of one Envoy worker: one, unless the server closes it or limits its streams.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::connection::Connection;
use super::protocol::Room;
use super::results::Results;
use super::shape::Load;
use crate::poller::Poller;

const MOST_CONNECTIONS: usize = 32;

pub struct Pool {
    index: u32,
    addr: SocketAddr,
    load: Load,
    connections: Vec<Connection>,
}

impl Pool {
    /// Completes the first handshake, so that it stays out of the measurement.
    pub fn open(index: u32, addr: SocketAddr, load: &Load, poller: &Poller) -> Result<Self> {
        let mut pool = Self {
            index,
            addr,
            load: load.clone(),
            connections: Vec::new(),
        };
        pool.connect(poller)?.await_greeting()?;
        Ok(pool)
    }

    fn connect(&mut self, poller: &Poller) -> Result<&mut Connection> {
        let connection = Connection::open(self.addr, &self.load)?;
        let token = u64::from(self.index) << 32 | connection.socket.as_raw_fd() as u64;
        poller.watch(&connection.socket, token)?;
        Ok(self.connections.push_mut(connection))
    }

    /// The pool that a poller's token belongs to.
    pub fn index_of(token: u64) -> usize {
        (token >> 32) as usize
    }

    /// The connection for the next call, if one may start.
    pub fn with_room(&mut self, poller: &Poller) -> Result<Option<&mut Connection>> {
        let open: usize = self.connections.iter().map(Connection::open_calls).sum();
        if open >= self.load.in_flight_each() {
            return Ok(None);
        }
        let mut rooms = self.connections.iter().map(Connection::room).enumerate();
        let may_connect = self.load.deadline.is_some() && self.connections.len() < MOST_CONNECTIONS;
        Ok(match rooms.find(|(_, room)| *room != Room::NoStream) {
            Some((at, Room::Free)) => Some(&mut self.connections[at]),
            None if may_connect => Some(self.connect(poller)?),
            _ => None,
        })
    }

    pub fn receive(&mut self, token: u64, scratch: &mut [u8], results: &mut Results) -> Result<()> {
        let is_ready = |c: &Connection| c.socket.as_raw_fd() as u32 == token as u32;
        let Some(at) = self.connections.iter().position(is_ready) else {
            return Ok(());
        };
        if !self.connections[at].receive(scratch, results)? {
            ensure!(
                self.load.deadline.is_some(),
                "the server closed the connection"
            );
            self.connections.remove(at).give_up(Instant::now(), results);
        }
        Ok(())
    }

    /// Resets the calls that were due by `due`, and closes a connection that has drained.
    pub fn give_up(&mut self, due: Instant, results: &mut Results) {
        self.connections.retain_mut(|connection| {
            connection.give_up(due, results);
            connection.open_calls() > 0 || connection.room() != Room::NoStream
        });
    }

    pub fn flush(&mut self) -> Result<()> {
        self.connections.iter_mut().try_for_each(Connection::flush)
    }
}
