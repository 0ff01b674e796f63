//! This replica's place among those that share its Redis.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::parts::Server;
use super::threads;
use crate::admin::{Heartbeat, Keys, Local};

/// A replica that cannot leave in this time drops out when its entry expires.
const LEAVE_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Membership {
    stop: CancellationToken,
    heartbeat: TaskTracker,
}

impl Membership {
    /// The heartbeat has a thread to itself, so that neither a reload nor a large edit makes the
    /// replica look dead.
    pub fn join(&self, server: &Server) -> anyhow::Result<Arc<Local>> {
        let local = Arc::new(Local::new(
            replica_name(server),
            server.shared.clone(),
            server.stats.clone(),
            server.redis.clone(),
            server.leases.clone(),
            keys(server),
        )?);
        if let Some(heartbeat) = Heartbeat::new(&local) {
            let thread = threads::for_slow_work("fleet")?;
            self.heartbeat
                .spawn_on(heartbeat.run(self.stop.clone()), &thread);
        }
        Ok(local)
    }

    pub async fn leave(&self) {
        self.stop.cancel();
        self.heartbeat.close();
        let _ = timeout(LEAVE_WAIT, self.heartbeat.wait()).await;
    }
}

/// Whatever admits people to the admin port may see callers, so it is what guards them in Redis.
/// Redis's own password would not do, since Redis has it.
fn keys(server: &Server) -> Keys {
    let access = server.admin.as_ref().map(|admin| admin.access.clone());
    Keys::new(move || access.iter().flat_map(|access| access.secrets()).collect())
}

fn replica_name(server: &Server) -> String {
    let (host, grpc) = (rustix::system::uname(), &server.settings.ports.grpc_addr);
    format!("{} (gRPC on {grpc})", host.nodename().to_string_lossy())
}
