//! Steady load, and the checks on what it was told.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tonic::Request;

use crate::support::{Rategate, call, eventually};

/// Each call has two buckets, which in a Cluster are mostly on different slots.
pub const RULES: &str = "
rules:
  - {name: tight, match: [key], rate: 10, burst: 10}
  - {name: loose, match: [key], rate: 1000, period: 1m, algorithm: sliding_window}
";
const RATE: f64 = 10.0;
const BURST: f64 = 10.0;
pub const KEYS: usize = 16;
const DEADLINE: Duration = Duration::from_secs(2);
const RECOVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Record {
    pub replica: usize,
    pub key: usize,
    pub sent: Instant,
    answered: Instant,
    allowed: bool,
    pub degraded: bool,
    error: Option<String>,
}

pub struct Load {
    callers: JoinSet<()>,
    records: Arc<Mutex<Vec<Record>>>,
    pub replicas: [Rategate; 2],
}

impl Load {
    /// About three times the limit on each key.
    pub fn start(replicas: [Rategate; 2]) -> Self {
        let (mut callers, records) = (JoinSet::new(), Arc::<Mutex<Vec<_>>>::default());
        for (replica, key) in (0..2).flat_map(|replica| (0..KEYS).map(move |key| (replica, key))) {
            let (grpc, records) = (replicas[replica].grpc.clone(), records.clone());
            callers.spawn(async move {
                loop {
                    let mut request = Request::new(call("orders", &key.to_string()));
                    // tonic fails the call when this has passed.
                    request.set_timeout(DEADLINE);
                    let (sent, answer) = (Instant::now(), grpc.send(request).await);
                    records.lock().push(Record {
                        replica,
                        key,
                        sent,
                        answered: Instant::now(),
                        allowed: answer.as_ref().is_ok_and(|answer| answer.allowed),
                        degraded: answer.as_ref().is_ok_and(|answer| answer.degraded),
                        error: answer.err().map(|status| status.to_string()),
                    });
                    sleep(Duration::from_millis(fastrand::u64(30..90))).await;
                }
            });
        }
        Self {
            callers,
            records,
            replicas,
        }
    }

    pub fn since(&self, start: Instant) -> Vec<Record> {
        let records = self.records.lock();
        let later = records
            .iter()
            .rev()
            .take_while(|record| record.answered >= start);
        later
            .filter(|record| record.sent >= start)
            .cloned()
            .collect()
    }

    /// Waits until each replica has given each key an answer that `fits`, and gives them all.
    pub async fn until_all(&self, what: &str, fits: impl Fn(&Record) -> bool) -> Vec<Record> {
        let start = Instant::now();
        eventually(what, async || {
            let fitting = self.since(start).into_iter().filter(&fits);
            fitting
                .map(|r| (r.replica, r.key))
                .collect::<HashSet<_>>()
                .len()
                == 2 * KEYS
        })
        .await;
        self.since(start)
    }

    pub async fn until_exact(&self) {
        self.until_all("answers are exact", |record| !record.degraded)
            .await;
    }

    pub async fn until_degraded(&self) {
        self.until_all("answers are degraded", |record| record.degraded)
            .await;
    }

    /// Call this as soon as Redis is back.
    pub async fn assert_recovers(&self) {
        let back = Instant::now();
        self.until_exact().await;
        assert!(back.elapsed() < RECOVERY, "it took {:?}", back.elapsed());
    }

    /// No call failed, and exact answers kept to the limit, plus a burst for each loss of data.
    pub async fn assert_sound(mut self, losses: u64) {
        self.until_all("the buckets are spent", |record| {
            !record.degraded && !record.allowed
        })
        .await;
        self.callers.shutdown().await;
        let mut records = self.records.lock();
        assert!(
            records.iter().all(|r| r.error.is_none()),
            "{:?}",
            records.iter().find(|r| r.error.is_some())
        );
        records.retain(|record| record.allowed && !record.degraded);
        records.sort_by_key(|record| (record.key, record.sent));
        for of_key in records.chunk_by(|a, b| a.key == b.key) {
            for (at, first) in of_key.iter().enumerate() {
                let mut end = first.answered;
                for (count, record) in (1..).zip(&of_key[at..]) {
                    end = end.max(record.answered);
                    let span = (end - first.sent).as_secs_f64();
                    let bound = BURST * (1 + losses) as f64 + RATE * span;
                    assert!(f64::from(count) <= bound, "{count} allowed in {span} s");
                }
            }
        }
    }
}
