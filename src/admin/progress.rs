//! How far the import on this replica has got.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct Progress {
    /// `reading`, `comparing`, and `writing` or, in a dry run, `checking`. Null if no import is running.
    pub stage: Option<String>,
    /// The rows that this stage has done.
    pub done: usize,
    /// The rows that it has to do, if that is known.
    pub total: Option<usize>,
}

/// Imports take turns, since each holds its file in memory.
#[derive(Default)]
pub struct Imports {
    turn: Arc<tokio::sync::Mutex<()>>,
    progress: Arc<Mutex<Progress>>,
}

/// One import's turn.
pub struct Meter {
    progress: Arc<Mutex<Progress>>,
    _turn: tokio::sync::OwnedMutexGuard<()>,
}

impl Imports {
    pub(super) async fn take_turn(&self) -> Meter {
        Meter {
            _turn: self.turn.clone().lock_owned().await,
            progress: self.progress.clone(),
        }
    }

    pub(super) fn progress(&self) -> Progress {
        self.progress.lock().clone()
    }
}

impl Meter {
    pub fn begin(&self, stage: &str, total: Option<usize>) {
        *self.progress.lock() = Progress {
            stage: Some(stage.to_owned()),
            done: 0,
            total,
        };
    }

    pub fn advance(&self, rows: usize) {
        self.progress.lock().done += rows;
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        *self.progress.lock() = Progress::default();
    }
}
