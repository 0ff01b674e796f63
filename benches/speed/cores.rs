//! One core for the server under test, another for Redis and the load.

use std::fs;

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
        pin(THIS_THREAD, load)?;
        Ok(Self { load, server })
    }

    /// Processes that `start` spawns inherit the server's core.
    pub async fn on_server<T>(&self, start: impl Future<Output = T>) -> Result<T> {
        pin(THIS_THREAD, self.server)?;
        let started = start.await;
        pin(THIS_THREAD, self.load)?;
        Ok(started)
    }

    /// Moves the threads of process `pid` that have `name` in theirs to the load's core.
    pub fn move_to_load(&self, pid: u32, name: &str) -> Result<()> {
        for thread in fs::read_dir(format!("/proc/{pid}/task"))? {
            let thread = thread?;
            if fs::read_to_string(thread.path().join("comm")).is_ok_and(|own| own.contains(name)) {
                let id = thread.file_name().to_string_lossy().parse()?;
                pin(Pid::from_raw(id), self.load)?;
            }
        }
        Ok(())
    }
}

fn pin(thread: Pid, cpu: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu)?;
    Ok(sched_setaffinity(thread, &only)?)
}
