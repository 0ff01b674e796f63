//! One core for the server under test, another for Redis and the load.

use anyhow::{Result, bail};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

pub struct Cores {
    pub load: usize,
    pub server: usize,
}

impl Cores {
    /// Moves this thread, and whatever it starts from now on, to the load's core.
    pub fn claim() -> Result<Self> {
        let allowed = sched_getaffinity(THIS_THREAD)?;
        let mut cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
        let (Some(load), Some(server)) = (cpus.next(), cpus.next_back()) else {
            bail!("the benchmark needs two CPUs");
        };
        pin(load)?;
        Ok(Self { load, server })
    }

    /// Processes that `start` spawns inherit the server's core.
    pub async fn on_server<T>(&self, start: impl Future<Output = T>) -> Result<T> {
        pin(self.server)?;
        let started = start.await;
        pin(self.load)?;
        Ok(started)
    }
}

fn pin(cpu: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu)?;
    Ok(sched_setaffinity(THIS_THREAD, &only)?)
}
