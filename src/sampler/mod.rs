//! Talks to the kernel: events, engines, launch, attach and run control. Yields inputs in time
//! order.

mod accounting;
mod blocked;
mod calls;
mod command_line;
mod control;
mod counted;
mod cpus;
mod descendants;
mod doctor;
mod endpoints;
mod event;
mod gaps;
mod holdings;
mod launch;
mod markers;
mod meanwhile;
mod options;
mod orphans;
mod perf;
mod proc;
mod quota;
mod refusal;
mod run;
mod runtimes;
mod seccomp;
mod session;
mod signals;
mod sockets;
mod source;
mod stat;
mod syscalls;
mod timer;

pub use accounting::Accounting;
pub use calls::{AGENT_NAME, CallCounter, CallOptions, CallUpdate, Counts, STUBS_NAME};
pub use control::{Request, Server, send};
pub use counted::Counted;
pub use doctor::{Finding, Support, examine};
pub use endpoints::Endpoints;
pub use event::{Catalog, EventSpec};
pub use gaps::SwitchLoss;
pub use holdings::{Memory, descriptors, living_thread};
pub use launch::{Child, Command, LaunchError};
#[cfg(any(test, fuzzing))]
pub use markers::drain_noise;
pub use options::{Options, Target};
pub use perf::perf_clock_now;
pub use proc::{
    all_mappings, mappings, parent_of, processes_named, processes_of, read_memory, root_of,
    status_field,
};
pub use quota::Quotas;
pub use run::{Consumer, Controls, Ended, Finished, Limits, OnDescendants, run};
pub use runtimes::{JAVA_OPTIONS, is_java_launcher, java_environment};
pub use session::Session;
pub use signals::Signals;
pub use stat::{Stat, Totals, Until};
pub use syscalls::{inode_generation, return_free_memory, wake_promptly};
