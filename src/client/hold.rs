//! A request's hold, which is settled when it is dropped, and the true costs to settle it with.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;
use tonic::Status;

use super::call::Call;
use super::rpc::Client;

/// No request waits for a settlement, and a lost one leaves a slot taken, so it gets this long at least.
const SETTLE_DEADLINE: Duration = Duration::from_secs(5);

pub(super) type OnError = Arc<dyn Fn(&Status) + Send + Sync>;

/// Where a handler reports a request's true costs. The layer puts one among the extensions of every
/// request that it lets through. Clones share the costs, so one can move into a stream.
#[derive(Clone, Debug, Default)]
pub struct Costs(Arc<Mutex<BTreeMap<String, u64>>>);

impl Costs {
    /// States the whole cost so far in a unit. The last one before the response ends replaces the estimate.
    pub fn set(&self, unit: impl Into<String>, cost: u64) {
        self.lock().insert(unit.into(), cost);
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Hold {
    call: Call,
    /// Absent until the handler is called.
    costs: Option<Costs>,
    client: Client,
    on_error: OnError,
    /// A body can be dropped on a thread that has no runtime.
    runtime: Handle,
}

impl Hold {
    /// `None` if the call has no hold.
    pub(super) fn of(call: Call, client: &Client, on_error: &OnError) -> Option<Box<Self>> {
        (!call.hold.is_empty()).then(|| {
            let deadline = client.deadline.max(SETTLE_DEADLINE);
            Box::new(Self {
                call,
                costs: None,
                client: client.clone().with_deadline(deadline),
                on_error: on_error.clone(),
                runtime: Handle::current(),
            })
        })
    }

    /// From now on the estimates stand, except where `costs` has the true ones.
    pub(super) fn start(&mut self, costs: &Costs) {
        self.costs = Some(costs.clone());
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut call = mem::take(&mut self.call);
        match &self.costs {
            Some(costs) => call.costs.extend(costs.lock().clone()),
            // The handler never ran, so it used nothing.
            None => call.costs.values_mut().for_each(|cost| *cost = 0),
        }
        let (client, on_error) = (self.client.clone(), self.on_error.clone());
        self.runtime.spawn(async move {
            if let Err(status) = client.settle(&call).await {
                let message = format!("a hold was not settled: {}", status.message());
                on_error(&Status::new(status.code(), message));
            }
        });
    }
}
