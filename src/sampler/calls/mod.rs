//! Counts the calls of a launched command and its descendants.
//!
//! A program is only traced for the moment of an exec, to plant the agent. From then on the agent
//! calls us when the program starts, loads a library, or is about to exec or to install a seccomp
//! filter. Each call gets a thread here, so no process waits for another.

mod agent;
mod confinement;
mod install;
mod modules;
mod placement;
mod tables;
mod trace;

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, Backlog, SockFlag, SockType, UnixAddr};
use rustc_hash::FxHashSet;

use self::agent::Agent;
use super::seccomp;
use crate::instrument::routines::{self, Reason};
use crate::instrument::{Edge, Levels, Plan};
use crate::machine;
use crate::pattern::Pattern;
use crate::profile::Process;
use crate::records::Data;
use crate::symbolize::Binary;

/// The names of our mappings in the program. Each ends in the number of its table or its module.
pub const AGENT_NAME: &str = "sampler-agent-";
pub const STUBS_NAME: &str = "sampler-stubs-";

#[derive(Clone)]
pub struct CallOptions {
    pub levels: Levels,
    pub table_size: u64,
}

/// What counting has found out.
pub enum CallUpdate {
    /// It comes before its stubs are mapped anywhere.
    Module {
        number: u32,
        binary: Arc<Binary>,
        plan: Arc<Plan>,
    },
    Counts(Counts),
    /// Nothing more will come of the table, or of the module, with this number.
    TableClosed(u32),
    ModuleClosed(u32),
    Problem(String),
}

/// The calls that one table has gained. It serves one program and its forks.
pub struct Counts {
    pub table: u32,
    pub first: Process,
    pub time: u64,
    pub edges: Vec<(Edge, u64)>,
    pub missed: u64,
}

struct Shared {
    options: CallOptions,
    /// Those of `--process`. The others only get the hooks that find their children.
    processes: Vec<Pattern>,
    agent: Vec<u8>,
    deliver: Box<dyn Fn(CallUpdate) + Send + Sync>,
    /// The processes that have the bootstrap, and have yet to call.
    expected: Mutex<FxHashSet<i32>>,
    modules: modules::Modules,
    tables: tables::Tables,
    is_over: AtomicBool,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct CallCounter {
    shared: Arc<Shared>,
    /// `None` if our own seccomp filter forbids counting.
    listener: Option<Listener>,
}

struct Listener {
    socket: Arc<OwnedFd>,
    thread: JoinHandle<()>,
}

impl Listener {
    fn start(name: &[u8], shared: Arc<Shared>) -> Result<Self> {
        let open = || {
            let (kind, flags) = (SockType::SeqPacket, SockFlag::SOCK_CLOEXEC);
            let socket = socket::socket(AddressFamily::Unix, kind, flags, None)?;
            socket::bind(socket.as_raw_fd(), &UnixAddr::new_abstract(name)?)?;
            socket::listen(&socket, Backlog::MAXCONN).map(|()| Arc::new(socket))
        };
        let socket = open().map_err(|error| {
            anyhow!("can't open a local socket: {error}\nhint: record without --calls")
        })?;
        let theirs = socket.clone();
        let thread = Builder::new()
            .name("calls".into())
            .spawn(move || listen(&theirs, &shared))?;
        Ok(Self { socket, thread })
    }
}

impl CallCounter {
    pub fn start(
        options: CallOptions,
        processes: Vec<Pattern>,
        is_counting: bool,
        deliver: impl Fn(Data) + Send + Sync + 'static,
    ) -> Result<Self> {
        let mut name = [0; routines::SOCKET_NAME_SIZE - 3];
        name.copy_from_slice(
            format!(
                "sampler-{:06x}{:011x}",
                std::process::id(),
                machine::monotonic_now() % (1 << 44)
            )
            .as_bytes(),
        );
        let shared = Arc::new(Shared {
            options,
            processes,
            agent: routines::agent(&name, nix::unistd::geteuid().as_raw()),
            deliver: Box::new(move |update| deliver(Data(Arc::new(update)))),
            expected: Mutex::default(),
            modules: modules::Modules::default(),
            tables: tables::Tables::new(is_counting),
            is_over: AtomicBool::new(false),
        });
        let needed = [
            seccomp::LISTENING,
            confinement::ANSWERING,
            confinement::OUR_CALLS,
        ]
        .concat();
        let listener = seccomp::are_allowed_to_us(&needed)
            .then(|| Listener::start(&name, shared.clone()))
            .transpose()?;
        Ok(Self { shared, listener })
    }

    /// `pid` is a child that has yet to exec.
    pub fn follow(&self, pid: i32) -> Result<()> {
        if self.listener.is_none() {
            let text = "the command is sampled, but its calls aren't counted: sampler runs under a \
                        seccomp filter that forbids the system calls of counting";
            (self.shared.deliver)(CallUpdate::Problem(text.to_owned()));
            return Ok(());
        }
        let filters = seccomp::filters_of("self");
        let (shared, (seized, outcome)) = (self.shared.clone(), mpsc::channel());
        Builder::new().name("trace".into()).spawn(move || {
            let tracee = trace::Tracee::seize(pid);
            let _ = seized.send(tracee.as_ref().map(drop).map_err(|&error| error));
            tracee
                .into_iter()
                .for_each(|tracee| tracee.follow(trace::Until::Exit, filters, &shared));
        })?;
        outcome
            .recv()
            .context("the recorder crashed")?
            .map_err(|error| {
                anyhow!(
                    "--calls has to trace the command as it starts, and can't: {error}\nhint: \
                     don't run sampler under a debugger; in a container allow ptrace; or set \
                     kernel.yama.ptrace_scope to 1 or less"
                )
            })
    }

    /// Delivers the calls so far. Those that follow are kept only if `is_counting`.
    pub fn harvest(&self, is_counting: Option<bool>) {
        self.shared
            .tables
            .harvest_all(is_counting, &self.shared.deliver);
    }

    pub fn is_counting(&self) -> bool {
        self.shared.tables.is_counting()
    }

    /// A program that runs on keeps its patches, and finds nobody to call.
    pub fn finish(self) {
        self.shared.is_over.store(true, Relaxed);
        let Some(Listener { socket, thread }) = self.listener else {
            return;
        };
        let _ = socket::shutdown(socket.as_raw_fd(), socket::Shutdown::Both);
        let _ = thread.join();
        self.shared
            .tables
            .harvest_all(Some(false), &self.shared.deliver);
        self.shared.modules.report_unmatched(&self.shared);
    }
}

/// Counts are written at ever longer intervals, so that the file grows with the call sites and
/// hardly with time.
fn listen(listener: &OwnedFd, shared: &Arc<Shared>) {
    const SWEEP: Duration = Duration::from_millis(200);
    // Programs that start in quick succession also end so, and their files may be deleted.
    const BUSY_SWEEP: Duration = Duration::from_millis(20);
    let (started, mut next_harvest, mut swept) =
        (Instant::now(), Duration::from_millis(800), Instant::now());
    while !shared.is_over.load(Relaxed) {
        let is_called = poll(
            &mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)],
            SWEEP.as_millis() as u8,
        ) == Ok(1);
        if let Some(Ok(connection)) =
            is_called.then(|| socket::accept4(listener, SockFlag::SOCK_CLOEXEC))
        {
            let shared = shared.clone();
            let _ = Builder::new()
                .name("calls".into())
                .spawn(move || serve(connection, &shared));
        }
        if swept.elapsed() >= if is_called { BUSY_SWEEP } else { SWEEP } {
            swept = Instant::now();
            shared.tables.sweep(&shared.deliver);
            shared.modules.close_unused(&shared.deliver);
        }
        if started.elapsed() >= next_harvest {
            next_harvest = 2 * started.elapsed();
            shared.tables.harvest_all(None, &shared.deliver);
        }
    }
}

/// A thread that is traced, and goes on to its exec when we hang up.
struct Exec {
    tracee: trace::Tracee,
    filters: u64,
}

fn answer(agent: &mut Agent, reason: Reason, shared: &Shared) -> Result<Option<Exec>> {
    if reason == Reason::Starting {
        let is_expected = locked(&shared.expected).remove(&agent.pid);
        return is_expected
            .then(|| install::start(agent, shared))
            .transpose()
            .map(|_| None);
    }
    let Some(table) = shared.tables.of(agent.tid) else {
        ensure!(
            reason == Reason::Confining || !super::proc::is_our_descendant(agent.pid),
            "its memory can't be read, as after PR_SET_DUMPABLE"
        );
        return Ok(None);
    };
    let filters = confinement::check(agent, &table)?;
    match reason {
        Reason::Loading => install::load(agent, &table, shared).map(|()| None),
        Reason::Confining => confinement::judge(agent, &table, filters).map(|()| None),
        Reason::Starting | Reason::Executing => trace::Tracee::seize(agent.tid)
            .map(|tracee| Some(Exec { tracee, filters }))
            .context("it can't be traced as it starts another program"),
    }
}

/// Anyone can connect. Only a process that we prepared gets an answer.
fn serve(connection: OwnedFd, shared: &Shared) {
    let Ok((mut agent, reason)) = Agent::greet(connection) else {
        return;
    };
    let outcome = answer(&mut agent, reason, shared);
    if let Ok(Some(Exec { tracee, filters })) = outcome {
        drop(agent);
        return tracee.follow(trace::Until::FirstExec, filters, shared);
    }
    if let Err(error) = outcome
        && let Some(name) =
            super::status_field(agent.pid, "Name").filter(|_| super::proc::is_alive(agent.pid))
    {
        (shared.deliver)(CallUpdate::Problem(format!(
            "some calls of {name} aren't counted: {error:#}"
        )));
    }
}
