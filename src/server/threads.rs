//! Threads that each run whatever is spawned on their handle.

use std::io;

use tokio::runtime::{Builder, Handle};

use crate::source::give_way_to_decisions;

/// A thread that died would leave its connections unanswered while the probes pass.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

pub fn for_decisions(name: String) -> io::Result<Handle> {
    start(name, || {})
}

/// Starts a thread of lower priority. Threads that it starts inherit that priority.
pub fn for_slow_work(name: &str) -> io::Result<Handle> {
    start(name.to_owned(), give_way_to_decisions)
}

fn start(name: String, prepare: fn()) -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name(name).spawn(move || {
        prepare();
        runtime.block_on(std::future::pending::<()>())
    })?;
    Ok(handle)
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use rustix::process::Signal;

    use super::*;

    #[tokio::test]
    async fn a_panic_on_a_worker_ends_the_process() {
        const IN_THE_CHILD: &str = "PANIC_ON_A_WORKER";
        if std::env::var_os(IN_THE_CHILD).is_some() {
            abort_on_panic();
            let worker = for_decisions("worker".into()).unwrap();
            return drop(worker.spawn(async { panic!("on purpose") }).await);
        }
        // For any core dump.
        let dir = tempfile::TempDir::new().unwrap();
        let mut child = Command::new(std::env::current_exe().unwrap());
        child
            .arg("a_panic_on_a_worker")
            .env(IN_THE_CHILD, "1")
            .current_dir(&dir);
        assert_eq!(
            child.output().unwrap().status.signal(),
            Some(Signal::ABORT.as_raw())
        );
    }
}
