//! Waits for sockets and for a time. Tokio's timers have a grain of a millisecond, which is too coarse here.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

const TIMER: u64 = u64::MAX;

pub struct Poller {
    epoll: Epoll,
    timer: TimerFd,
    armed_for: Option<Instant>,
}

impl Poller {
    pub fn new() -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        // Edge-triggered, so that it need not be read.
        let fires = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, TIMER);
        epoll.add(&timer, fires)?;
        Ok(Self {
            epoll,
            timer,
            armed_for: None,
        })
    }

    /// Until the socket is closed.
    pub fn watch(&self, socket: impl AsFd, token: u64) -> Result<()> {
        Ok(self
            .epoll
            .add(socket, EpollEvent::new(EpollFlags::EPOLLIN, token))?)
    }

    /// Replaces `ready` with the tokens of the readable sockets. Waits for one until `until` at most.
    pub fn wait(&mut self, until: Option<Instant>, ready: &mut Vec<u64>) -> Result<()> {
        let mut timeout = EpollTimeout::NONE;
        match until.map(|until| until.saturating_duration_since(Instant::now())) {
            Some(Duration::ZERO) => timeout = EpollTimeout::ZERO,
            Some(wait) if until != self.armed_for => {
                self.timer
                    .set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty())?;
                self.armed_for = until;
            }
            _ => {}
        }
        let mut events = [EpollEvent::empty(); 256];
        let count = self.epoll.wait(&mut events, timeout)?;
        let tokens = events[..count].iter().map(EpollEvent::data);
        ready.clear();
        ready.extend(tokens.filter(|&token| token != TIMER));
        Ok(())
    }
}
