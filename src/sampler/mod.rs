//! Talks to the kernel: events, rings, launch, attach and run control. Yields inputs in time order.

mod blocked;
mod budget;
mod calls;
mod choice;
mod control;
mod counters;
mod diagnosis;
mod event;
mod launch;
mod markers;
mod perf_clock;
mod proc;
mod ring;
mod rings;
mod run;
mod runtimes;
mod session;
mod signals;
mod syscalls;
mod totals;
mod trim;
mod watcher;

pub use calls::{AGENT_NAME, CallCounter, CallNews, CallOptions, STUBS_NAME};
pub use control::{Request, Server, send};
pub use diagnosis::{Finding, examine};
pub use event::Catalog;
pub use launch::{Child, Command, LaunchError};
#[cfg(any(test, fuzzing))]
pub use markers::drain_noise;
pub use perf_clock::perf_clock_now;
pub use proc::{processes_of, read_memory, root_of, status_field};
pub use run::{Ended, Limits, Sink, run};
pub use runtimes::{JAVA_OPTIONS, is_java_launcher, java_environment};
pub use session::{Options, Session, Target, is_supported};
pub use signals::Signals;
pub use syscalls::{inode_generation, wake_promptly};
