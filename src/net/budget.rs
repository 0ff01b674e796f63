//! Bounds the memory of one thread's calls, at the cost of the connections that hold it.
//!
//! Each connection has an account. When the budget is spent, the heaviest connection pays: of those
//! that hold half the average or more, the one with the most bytes times age. So a busy client, whose
//! calls come and go, weighs far less than a stalled one of the same size.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::Instant;

#[derive(Clone)]
pub struct Budget(Arc<Mutex<Ledger>>);

#[repr(align(128))]
struct Ledger {
    limit: usize,
    /// What the open accounts hold. A closed one's calls are about to end, and counting them until
    /// then would close others for nothing.
    total: usize,
    accounts: Vec<Holdings>,
    unused: Vec<usize>,
    epoch: Instant,
}

#[derive(Default)]
struct Holdings {
    bytes: usize,
    /// The sum over its shares of bytes times `since`, from which the weight follows at any time.
    bytes_since: u128,
    /// Dropping this closes the connection.
    open: Option<oneshot::Sender<()>>,
}

/// One connection's place in a budget.
#[derive(Clone)]
pub struct Account(Arc<Slot>);

struct Slot {
    budget: Budget,
    index: usize,
    epoch: Instant,
}

/// Bytes that are held on an account until this is dropped.
pub struct Share {
    account: Account,
    bytes: usize,
    /// Microseconds from the ledger's epoch to the share's start.
    since: u64,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("this connection has too many bytes of calls in flight")]
pub struct OverBudget;

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Mutex::new(Ledger {
            limit,
            total: 0,
            accounts: Vec::new(),
            unused: Vec::new(),
            epoch: Instant::now(),
        })))
    }

    /// A new account, and a future that ends when its connection must be closed.
    pub(super) fn open(&self) -> (Account, impl Future + use<>) {
        let (open, closed) = oneshot::channel();
        let mut ledger = self.0.lock();
        let index = ledger.unused.pop().unwrap_or_else(|| {
            ledger.accounts.push(Holdings::default());
            ledger.accounts.len() - 1
        });
        ledger.accounts[index].open = Some(open);
        let slot = Slot {
            budget: self.clone(),
            index,
            epoch: ledger.epoch,
        };
        (Account(Arc::new(slot)), closed)
    }
}

impl Ledger {
    fn add(&mut self, index: usize, bytes: usize, since: u64) {
        let holdings = &mut self.accounts[index];
        if holdings.open.is_some() {
            holdings.bytes += bytes;
            holdings.bytes_since += bytes as u128 * u128::from(since);
            self.total += bytes;
        }
    }

    fn remove(&mut self, index: usize, bytes: usize, since: u64) {
        let holdings = &mut self.accounts[index];
        if holdings.open.is_some() {
            holdings.bytes -= bytes;
            holdings.bytes_since -= bytes as u128 * u128::from(since);
            self.total -= bytes;
        }
    }

    /// Closes the heaviest connections until the rest fit, and says whether `asker` may go on. If
    /// it is the heaviest itself, it is left open so that it can be told, within a further eighth
    /// of the budget.
    fn make_room(&mut self, asker: usize) -> bool {
        while self.total > self.limit
            && self.accounts[asker].open.is_some()
            && let Some(heaviest) = self.heaviest()
        {
            if heaviest == asker && self.total - self.limit <= self.limit / 8 {
                return false;
            }
            self.total -= std::mem::take(&mut self.accounts[heaviest]).bytes;
            count_overload();
        }
        self.accounts[asker].open.is_some()
    }

    fn heaviest(&self) -> Option<usize> {
        // One more, so that bytes which have just come have a weight too.
        let now = self.epoch.elapsed().as_micros() + 1;
        let holders = self.accounts.iter().filter(|held| held.bytes > 0).count();
        // Without the floor, a health watch that has been open for an hour would outweigh all.
        let accounts = self.accounts.iter().enumerate();
        accounts
            .filter(|(_, held)| 2 * held.bytes * holders >= self.total)
            .max_by_key(|(_, held)| (held.bytes as u128 * now).saturating_sub(held.bytes_since))
            .map(|(index, _)| index)
    }
}

fn count_overload() {
    metrics::counter!("rategate_overload_total", "bound" => "memory").increment(1);
}

impl Account {
    /// An empty share.
    pub fn share(&self) -> Share {
        Share {
            account: self.clone(),
            bytes: 0,
            since: self.0.epoch.elapsed().as_micros() as u64,
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut ledger = self.budget.0.lock();
        ledger.accounts[self.index] = Holdings::default();
        ledger.unused.push(self.index);
    }
}

impl Share {
    pub fn account(&self) -> &Account {
        &self.account
    }

    /// An empty share of the same age, which saves reading the clock.
    pub fn sibling(&self) -> Self {
        Self {
            account: self.account.clone(),
            bytes: 0,
            since: self.since,
        }
    }

    /// Adds memory that is in use already, and so cannot be refused.
    pub(super) fn holding(mut self, bytes: usize) -> Self {
        self.add(bytes);
        self
    }

    /// On an error the call must be refused, and the share dropped.
    pub fn grow(&mut self, bytes: usize) -> Result<(), OverBudget> {
        if self.add(bytes) {
            return Ok(());
        }
        count_overload();
        Err(OverBudget)
    }

    fn add(&mut self, bytes: usize) -> bool {
        let Slot { budget, index, .. } = &*self.account.0;
        self.bytes += bytes;
        let mut ledger = budget.0.lock();
        ledger.add(*index, bytes, self.since);
        ledger.make_room(*index)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let Slot { budget, index, .. } = &*self.account.0;
        budget.0.lock().remove(*index, self.bytes, self.since);
    }
}

#[cfg(test)]
mod tests;
