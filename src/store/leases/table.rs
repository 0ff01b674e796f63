//! The leases of all buckets, and the tasks that look after them.

use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::lessee::{Lessee, TICK};
use crate::engine::bucket::{BucketId, Charge};

const SHARDS: usize = 256;
/// With 256 shards this is about 115,000 buckets. Calls on any others go to the remote store.
const SHARD_CAP: usize = 448;
/// A shard that is full of leases is searched for room this often at most.
const SWEEP_PAUSE: Duration = Duration::from_millis(100);
/// How long a replica that is stopping waits for its tokens to get back.
const RETURN_WAIT: Duration = Duration::from_secs(3);
const RETURNS_IN_FLIGHT: usize = 1024;

/// One per process, so that a replica holds one lease on a bucket however many workers it has.
pub struct Leases {
    shards: Box<[Mutex<Shard>]>,
    started: Instant,
    tasks: TaskTracker,
    stopping: CancellationToken,
    /// A replica that stops returns all its leases at once, which must not overflow a queue.
    pub(super) returning: Semaphore,
}

#[repr(align(64))]
struct Shard {
    lessees: HashMap<BucketId, Lessee>,
    /// The number of buckets at which to sweep next.
    sweep_at: usize,
    swept: Instant,
}

impl Default for Leases {
    fn default() -> Self {
        let started = Instant::now();
        let shard = |_| Shard {
            lessees: HashMap::default(),
            sweep_at: 0,
            swept: started,
        };
        Self {
            shards: (0..SHARDS).map(shard).map(Mutex::new).collect(),
            started,
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            returning: Semaphore::new(RETURNS_IN_FLIGHT),
        }
    }
}

impl Leases {
    /// Ends every lease and returns what is unused, once no more calls are coming.
    pub async fn return_all(&self) {
        self.stopping.cancel();
        self.tasks.close();
        let _ = timeout(RETURN_WAIT, self.tasks.wait()).await;
    }

    /// Call this when the bucket has been reset in the remote store.
    pub fn forget(&self, bucket: BucketId) {
        self.with(bucket, |lessee| lessee.forget_spent(Instant::now()));
    }

    pub(super) fn with<T>(
        &self,
        bucket: BucketId,
        work: impl FnOnce(&mut Lessee) -> T,
    ) -> Option<T> {
        self.shard(bucket).lock().lessees.get_mut(&bucket).map(work)
    }

    /// Like [`Self::with`], but adds the charge's bucket if it is missing and there is room.
    pub(super) fn with_new<T>(
        &self,
        charge: &Charge,
        now: Instant,
        work: impl FnOnce(&mut Lessee) -> T,
    ) -> Option<T> {
        let shard = &mut *self.shard(charge.bucket).lock();
        if let Some(lessee) = shard.lessees.get_mut(&charge.bucket) {
            return Some(work(lessee));
        }
        shard.make_room(now).then(|| {
            work(
                shard
                    .lessees
                    .entry(charge.bucket)
                    .or_insert(Lessee::new(now)),
            )
        })
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(task);
    }

    /// Returns early if the replica is stopping.
    pub(super) async fn sleep_until(&self, time: Instant) {
        self.stopping.run_until_cancelled(sleep_until(time)).await;
    }

    pub(super) fn next_tick(&self, after: Instant) -> Instant {
        let into_tick = (after - self.started).as_nanos() % TICK.as_nanos();
        after + (TICK - Duration::from_nanos(into_tick as u64))
    }

    fn shard(&self, bucket: BucketId) -> &Mutex<Shard> {
        &self.shards[(bucket.0 >> 64) as usize % SHARDS]
    }
}

impl Shard {
    fn make_room(&mut self, now: Instant) -> bool {
        let is_full = |shard: &Self| shard.lessees.len() >= SHARD_CAP;
        if self.lessees.len() >= self.sweep_at && (!is_full(self) || now - self.swept > SWEEP_PAUSE)
        {
            self.lessees.retain(|_, lessee| !lessee.is_idle(now));
            // A flood of callers who each call once must not keep a busy bucket out.
            if is_full(self) {
                self.lessees.retain(|_, lessee| lessee.has_leases());
            }
            self.sweep_at = (2 * self.lessees.len()).clamp(16, SHARD_CAP);
            self.lessees.shrink_to(self.sweep_at);
            self.swept = now;
        }
        !is_full(self)
    }
}
