//! Keeps the rings drained while the thread that drains them waits for something slow.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

/// Does `work` on another thread, and calls `drain` every millisecond until that is done.
pub fn meanwhile<T: Send>(work: impl FnOnce() -> T + Send, mut drain: impl FnMut()) -> T {
    let (is_working, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let worker = scope.spawn(move || {
            let _is_working = is_working;
            work()
        });
        while ended.recv_timeout(Duration::from_millis(1)) == Err(RecvTimeoutError::Timeout) {
            drain();
        }
        worker
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draining_goes_on_during_the_work() {
        let (drained, heard) = mpsc::channel();
        let work = move || (0..3).all(|_| heard.recv_timeout(Duration::from_secs(20)).is_ok());
        assert!(meanwhile(work, || _ = drained.send(())));
    }
}
