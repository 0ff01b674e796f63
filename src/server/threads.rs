//! Threads that each run whatever is spawned on their handle.

use std::io;

use tokio::runtime::{Builder, Handle};

use crate::source::give_way_to_decisions;

/// What `turns` does for the calls of one connection, this does for many connections.
const SOCKETS_A_TURN: usize = 8;

pub fn for_decisions(name: String) -> io::Result<Handle> {
    start(name, || {})
}

/// The threads that it starts in turn give way too.
pub fn for_slow_work(name: &str) -> io::Result<Handle> {
    start(name.to_owned(), give_way_to_decisions)
}

fn start(name: String, prepare: fn()) -> io::Result<Handle> {
    let runtime = Builder::new_current_thread()
        .max_io_events_per_tick(SOCKETS_A_TURN)
        .enable_all()
        .build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name(name).spawn(move || {
        prepare();
        runtime.block_on(std::future::pending::<()>())
    })?;
    Ok(handle)
}
