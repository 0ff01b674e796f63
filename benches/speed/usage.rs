//! What a process or a Redis has used so far.

use std::fs;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use redis::InfoDict;

use crate::support::Redis;

/// The CPU time of all its threads, in user and kernel mode.
pub fn cpu_seconds(pid: u32) -> Result<f64> {
    let clock = clock_getcpuclockid(Pid::from_raw(pid.cast_signed()));
    let time = clock.with_context(|| format!("no process {pid}"))?.now()?;
    Ok(Duration::from(time).as_secs_f64())
}

/// The most memory that it has had resident.
pub fn peak_megabytes(pid: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kibibytes = line.context("no VmHWM")?.trim_end_matches("kB").trim();
    Ok(kibibytes.parse::<f64>()? * 1024.0 / 1e6)
}

#[derive(Default)]
pub struct RedisUsage {
    /// Of each node.
    pub cpu_seconds: Vec<f64>,
    /// Reads from client sockets: round trips, unless several arrive together.
    pub reads: f64,
    pub bytes: f64,
}

impl RedisUsage {
    /// Of all `nodes`.
    pub fn of(nodes: &[SocketAddr]) -> Result<Self> {
        let mut sum = Self::default();
        for node in nodes {
            let info: InfoDict = Redis::query_at(&format!("redis://{node}"), &["INFO"])?;
            let field = |name| info.get::<f64>(name).context(name);
            sum.cpu_seconds
                .push(field("used_cpu_sys")? + field("used_cpu_user")?);
            sum.reads += field("total_reads_processed")?;
            sum.bytes += field("used_memory")?;
        }
        Ok(sum)
    }
}
