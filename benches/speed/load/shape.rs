//! How calls arrive: on how many connections, how fast, and with how much patience.

use std::sync::Arc;
use std::time::Duration;

use super::work::{Api, Work};

#[derive(Clone)]
pub struct Load {
    pub work: Arc<Work>,
    pub connections: usize,
    /// With one, the generator acts as Envoy does: it resets a call that is late, replaces a closed
    /// connection, and opens another at the server's stream limit. Without, it waits for every answer.
    pub deadline: Option<Duration>,
    pub(super) pace: Pace,
    pub(super) tls: Option<Arc<rustls::ClientConfig>>,
}

#[derive(Clone, Copy)]
pub enum Pace {
    /// Each answer sets off the next call.
    ClosedLoop { in_flight: usize },
    /// Calls fall due at even intervals, on each connection in turn, whatever the server does.
    /// Latency counts from then, so a stall shows in every call that it holds up.
    Schedule { per_second: f64 },
}

impl Load {
    /// As fast as the server goes, with 256 calls in flight on as few connections as can carry them.
    pub fn full(work: &Arc<Work>) -> Self {
        Self {
            work: work.clone(),
            connections: if matches!(work.api, Api::Http1) {
                256
            } else {
                1
            },
            deadline: None,
            pace: Pace::ClosedLoop { in_flight: 256 },
            tls: None,
        }
    }

    /// At least one call is in flight on each connection.
    pub fn spread(mut self, connections: usize, in_flight: usize) -> Self {
        self.connections = connections;
        self.pace = Pace::ClosedLoop { in_flight };
        self
    }

    pub fn per_second(mut self, per_second: f64) -> Self {
        self.pace = Pace::Schedule { per_second };
        self
    }

    pub fn within(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    pub fn tls(mut self, config: Arc<rustls::ClientConfig>) -> Self {
        self.tls = Some(config);
        self
    }

    /// The same calls and transport, as fast as they go.
    pub fn unpaced(&self) -> Self {
        Self {
            tls: self.tls.clone(),
            ..Self::full(&self.work)
        }
    }

    /// The most calls that each of `connections` may have open.
    pub(super) fn in_flight_each(&self) -> usize {
        match self.pace {
            Pace::ClosedLoop { in_flight } => in_flight.div_ceil(self.connections),
            Pace::Schedule { .. } if self.deadline.is_some() => usize::MAX,
            // Envoy's default bound.
            Pace::Schedule { .. } => 1024,
        }
    }
}
