//! Tells from a stack how a thread waits, or that it only spins.

use super::ownership::is_runtime;
use crate::profile::{Cause, CauseId, FunctionId, ModuleKind, Profile, StackId, WaitKind};

/// The functions that tell are among this many frames from the leaf.
const REACH: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    ForCpu,
    /// For a thread or a process to end, which only repeats that one's time.
    Join,
    /// For a lock that another thread holds.
    Mutex,
    Barrier,
    Disk,
    /// A runtime's worker that has nothing to do.
    Pool,
    /// For whatever comes: on a condition variable, a semaphore, or a set of descriptors.
    Event,
    Other,
}

impl Manner {
    /// Whether a thread that has no work may wait like this.
    pub fn may_be_for_work(self) -> bool {
        matches!(self, Self::Pool | Self::Event | Self::Other)
    }
}

/// By parts of their names. The outermost on a stack decides, as a barrier may be made of a mutex.
#[rustfmt::skip]
const NAMES: [(Manner, &str); 5] = [
    (Manner::Join, "pthread_join pthread_clockjoin pthread_timedjoin thread::join JoinInner scoped::scope LockLatch::wait"),
    (Manner::Mutex, "mutex_lock mutex_timedlock mutex_clocklock rwlock_ lock_contended read_contended write_contended lock_slow lll_lock_wait GOMP_critical __kmpc_critical"),
    (Manner::Barrier, "pthread_barrier_wait barrier::Barrier::wait GOMP_barrier __kmpc_barrier __kmp_join_barrier"),
    (Manner::Pool, "rayon_core::sleep multi_thread::park blocking::pool::Inner::run __kmp_fork_barrier"),
    (Manner::Event, "cond_wait cond_timedwait cond_clockwait Condvar::wait sem_wait sem_timedwait thread::park epoll_wait epoll_pwait"),
];

/// What a worker of rayon or tokio does between two jobs, and a lock that spins.
const SEARCHES: &str = "rayon_core::sleep wait_until_cold WorkerThread::find_work WorkerThread::steal \
                        multi_thread::park Context::park steal_work multi_thread::idle pthread_spin_lock";

/// How a function bears on whether its thread is spinning.
#[derive(Clone, Copy, PartialEq)]
enum Spin {
    Does,
    Not,
    /// It is for its caller to say.
    Passes,
}

pub struct Manners<'a> {
    profile: &'a Profile,
    /// All three are by function.
    manners: Vec<Option<Manner>>,
    spins: Vec<Spin>,
    pub is_runtime: Vec<bool>,
}

impl<'a> Manners<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let (mut manners, mut spins, mut runtime) = (Vec::new(), Vec::new(), Vec::new());
        for (index, function) in profile.functions.iter().enumerate() {
            let (name, module) = (
                function.name.decoded(),
                &profile.modules[function.module.index()],
            );
            let has = |parts: &str| parts.split_whitespace().any(|part| name.contains(part));
            let is_runtime = is_runtime(profile, FunctionId::new(index));
            // The kernel has functions of such names too, and so may the program.
            let may_tell = is_runtime && module.kind != ModuleKind::Kernel;
            let is_polling = matches!(
                name.trim_start_matches('_'),
                "poll" | "ppoll" | "select" | "pselect"
            );
            let named = NAMES
                .iter()
                .filter(|_| may_tell)
                .find(|(_, parts)| has(parts));
            manners.push(
                named
                    .map(|&(manner, _)| manner)
                    .or((may_tell && is_polling).then_some(Manner::Event)),
            );
            // Debian's libgomp has no names for where it spins, and does little else.
            let is_openmp = is_runtime
                && ["libgomp", "libomp", "libiomp"]
                    .iter()
                    .any(|it| module.name().decoded().starts_with(it));
            spins.push(match () {
                () if !is_runtime => Spin::Not,
                () if is_openmp && has("_next dispatch GOMP_task_ alloc") => Spin::Not,
                () if is_openmp
                    || (may_tell && has(SEARCHES))
                    || name.starts_with("gomp_team_barrier") =>
                {
                    Spin::Does
                }
                () if has("rayon_core::job rayon::iter tokio::runtime::task") => Spin::Not,
                () => Spin::Passes,
            });
            runtime.push(is_runtime);
        }
        Self {
            profile,
            manners,
            spins,
            is_runtime: runtime,
        }
    }

    /// Leaf first.
    fn functions(&self, stack: StackId) -> impl Iterator<Item = usize> {
        let frames = self.profile.frames_of(stack, true).take(REACH);
        frames
            .flat_map(|frame| self.profile.locations(frame))
            .map(|it| it.function.index())
    }

    /// How many of its functions aren't a runtime's.
    pub fn own_depth(&self, stack: StackId) -> usize {
        self.functions(stack)
            .filter(|&function| !self.is_runtime[function])
            .count()
    }

    pub fn of(&self, stack: StackId, cause: CauseId) -> Manner {
        let Cause { kind, object } = &self.profile.causes[cause.index()];
        let starts = |start: &str| {
            object
                .as_ref()
                .is_some_and(|it| it.bytes().starts_with(start.as_bytes()))
        };
        let in_runtime = self
            .functions(stack)
            .take_while(|&function| self.is_runtime[function]);
        match (
            kind,
            in_runtime
                .filter_map(|function| self.manners[function])
                .last(),
        ) {
            (WaitKind::Preempted, _) => Manner::ForCpu,
            (WaitKind::Child, _) => Manner::Join,
            (WaitKind::Lock, _) if starts(Cause::THREAD) => Manner::Join,
            (WaitKind::Lock | WaitKind::Io, Some(manner)) => manner,
            (WaitKind::Lock, None) if starts("/") => Manner::Mutex,
            (WaitKind::Lock, None) if self.is_spinning(stack) && self.own_depth(stack) == 0 => {
                Manner::Pool
            }
            (WaitKind::Lock, None) if self.is_spinning(stack) => Manner::Barrier,
            (WaitKind::Lock, None) => Manner::Event,
            (WaitKind::Io, None) if (starts("/") && !starts("/dev/")) || starts("page fault") => {
                Manner::Disk
            }
            _ => Manner::Other,
        }
    }

    /// Whether the thread is at a runtime's barrier or looks for work, as opposed to doing any.
    pub fn is_spinning(&self, stack: StackId) -> bool {
        let mut spins = self.functions(stack).map(|function| self.spins[function]);
        spins.find(|&spin| spin != Spin::Passes) == Some(Spin::Does)
    }
}
