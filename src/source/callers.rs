//! The live callers, which change apart from the rules.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::engine::callers::Callers;

#[derive(Default)]
pub struct LiveCallers {
    live: ArcSwap<Callers>,
    warning: Mutex<Option<&'static str>>,
    pub(super) hurry: Notify,
}

impl LiveCallers {
    /// Takes no lock, and writes to no memory that threads share.
    pub fn load(&self) -> Guard<Arc<Callers>> {
        self.live.load()
    }

    /// Swaps in a changed copy.
    pub(super) async fn change(&self, change: impl Fn(&mut Callers)) {
        let old = self.live.rcu(|old| {
            let mut new = Callers::clone(old);
            change(&mut new);
            new
        });
        // Whoever lets go of the old ones last must free them, and that must not be a worker.
        while Arc::strong_count(&old) > 1 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// The invalid rows. Only Postgres has any, since one in a file makes the file unreadable.
    pub fn problems(&self, most: usize) -> Vec<String> {
        let callers = self.load();
        let rejected = callers.from_database.rejected().take(most);
        let in_words = |(start, error)| {
            format!("Postgres: the caller whose digest starts {start:08x}: {error}")
        };
        rejected.map(in_words).collect()
    }

    /// What the operator should change about the table in Postgres.
    pub fn warning(&self) -> Option<&'static str> {
        *self.warning.lock()
    }

    pub(super) fn set_warning(&self, warning: Option<&'static str>) {
        let previous = std::mem::replace(&mut *self.warning.lock(), warning);
        if let Some(warning) = warning.filter(|_| warning != previous) {
            tracing::warn!("{warning}");
        }
    }

    /// Called before each scrape.
    pub(super) fn update_metrics(&self) {
        let callers = self.load();
        metrics::gauge!("rategate_callers_loaded").set(callers.count() as f64);
        metrics::gauge!("rategate_callers_rejected")
            .set(callers.from_database.rejected_count() as f64);
    }
}
