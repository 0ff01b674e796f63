//! A record of who was limited.
//!
//! Each worker folds its events into a table of its own. Once a second they move to the replica's
//! backlog, and those that are due go to the sink's thread. Every step is bounded and drops what
//! does not fit, so no call ever waits for the sink.

mod backlog;
mod event;
mod near_limit;
mod sink;
mod table;
mod worker;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use self::backlog::Backlog;
pub use self::event::{Event, HIDDEN, MAX_TEXT_BYTES};
pub use self::near_limit::MarkStore;
pub use self::sink::Sink;
use self::sink::count_as;
use self::worker::Worker;
use super::observer::{Collector, Observer};

const INTERVAL: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
const QUEUED_BATCHES: usize = 2;

pub struct Events {
    sink: Sink,
    near_limit_ratio: f64,
    workers: Mutex<Vec<Arc<Worker>>>,
}

/// The tasks that carry events to the sink.
pub struct Recording {
    stop: oneshot::Sender<()>,
    writing: JoinHandle<()>,
}

impl Events {
    pub fn new(sink: Sink, near_limit_ratio: f64) -> Self {
        Self {
            sink,
            near_limit_ratio,
            workers: Mutex::default(),
        }
    }

    /// Collects on the current runtime, where `store` must run, and writes on `sink_thread`.
    pub fn record(self: Arc<Self>, store: impl MarkStore, sink_thread: &Handle) -> Recording {
        let (stop, stopped) = oneshot::channel();
        let (batches, queued) = mpsc::channel(QUEUED_BATCHES);
        let writing = sink_thread.spawn(self.sink.clone().write(queued));
        count_as("written", 0);
        count_as("dropped", 0);
        tokio::spawn(self.forward(store, batches, stopped));
        Recording { stop, writing }
    }

    async fn forward(
        self: Arc<Self>,
        store: impl MarkStore,
        batches: mpsc::Sender<Vec<Event>>,
        mut stopped: oneshot::Receiver<()>,
    ) {
        let mut backlog = Backlog::new();
        while timeout(INTERVAL, &mut stopped).await.is_err() {
            self.gather(&mut backlog);
            backlog.claim(&store, Instant::now()).await;
            count_as("dropped", std::mem::take(&mut backlog.dropped));
            // While the sink is behind, events stay in the backlog and go on being folded.
            while let Ok(place) = batches.try_reserve()
                && let batch = backlog.take_due(Instant::now())
                && !batch.is_empty()
            {
                place.send(batch);
            }
        }
        // A silent Redis holds up the claims, so what needs none goes first.
        self.gather(&mut backlog);
        send_all(&mut backlog, &batches).await;
        backlog.claim(&store, Instant::now()).await;
        send_all(&mut backlog, &batches).await;
    }

    fn gather(&self, backlog: &mut Backlog) {
        for worker in self.workers.lock().iter() {
            backlog.collect(worker, Instant::now());
        }
    }
}

async fn send_all(backlog: &mut Backlog, batches: &mpsc::Sender<Vec<Event>>) {
    while let batch = backlog.take_any()
        && !batch.is_empty()
        && batches.send(batch).await.is_ok()
    {}
}

impl Collector for Events {
    fn add_worker(&self) -> Arc<dyn Observer> {
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        let worker = Arc::new(Worker::new(self.near_limit_ratio, host));
        self.workers.lock().push(worker.clone());
        worker
    }

    /// [`Self::record`] collects at its own pace, so that scrapes do not raise the rate of rows.
    fn collect(&self) {}

    fn write_series(&self, _: &mut String) {}
}

impl Recording {
    /// Writes all that is held. Call it once the last call has been decided.
    pub async fn flush(self) {
        drop(self.stop);
        if timeout(FLUSH_TIMEOUT, self.writing).await.is_err() {
            tracing::warn!("the last events were not written within {FLUSH_TIMEOUT:?}");
        }
    }
}

#[cfg(test)]
mod tests;
