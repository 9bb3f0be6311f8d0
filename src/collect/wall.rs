//! Turns the threads' clocks into samples of the events `wait` and `wall`.

use rustc_hash::FxHashMap;

use super::clock::{Activity, Part, ThreadClock, Witness};
use super::modules::Modules;
use super::output::Output;
use super::space::AddressSpace;
use super::stacks::StackTree;
use crate::address::RuntimeAddress;
use crate::profile::{Cause, CauseId, Cut, Ending, Placeholder, Sample, StackId, ThreadId, WaitKind};
use crate::records::Awaited;
use crate::text::Text;

/// A server meets new sockets and locks without end. Past this many, only their kind is kept.
const MOST_CAUSES: usize = 100_000;

pub struct Wall {
    /// The index of `wait`. `wall` is the next.
    event: u16,
    origin: u64,
    /// The most running time that one sample stands for.
    reach: u64,
    /// When sampling last came on, if it is on.
    pub on_since: Option<u64>,
    causes: FxHashMap<Cause, CauseId>,
}

/// What writing a thread's time needs.
pub struct Books<'a> {
    pub thread: ThreadId,
    pub cpu: u32,
    pub tree: &'a mut StackTree,
    pub modules: &'a mut Modules,
    pub output: &'a mut Output,
}

impl Books<'_> {
    pub fn placeholder(&mut self, placeholder: Placeholder) -> StackId {
        self.push(Ending::Cut(Cut::NotRecorded).root(), placeholder)
    }

    fn push(&mut self, parent: StackId, placeholder: Placeholder) -> StackId {
        let frame = self.modules.placeholder_frame(placeholder, self.output);
        self.tree.push(parent, frame, self.output)
    }
}

impl Wall {
    pub fn new(event: u16, origin: u64, reach: Option<u64>) -> Self {
        Self { event, origin, reach: reach.unwrap_or(u64::MAX), on_since: None, causes: FxHashMap::default() }
    }

    pub fn cause(&mut self, kind: WaitKind, object: Option<Text>, output: &mut Output) -> CauseId {
        let mut cause = Cause { kind, object };
        if self.causes.len() >= MOST_CAUSES && !self.causes.contains_key(&cause) {
            cause.object = None;
        }
        let next = CauseId::new(self.causes.len());
        *self.causes.entry(cause).or_insert_with_key(|cause| {
            output.cause(cause.clone());
            next
        })
    }

    /// Writes the blocked time that is due by `time`.
    pub fn write_blocked(&mut self, clock: &mut ThreadClock, time: u64, books: &mut Books<'_>) {
        clock.take_blocked(time).for_each(|part| self.write(part, None, Witness::None, books));
    }

    /// Gives the running and preempted time so far to the stack of the thread's latest sample.
    pub fn write_runnable(&mut self, clock: &mut ThreadClock, books: &mut Books<'_>) {
        let stack = clock.last_stack;
        clock.take_runnable(self.reach).for_each(|(part, witness)| self.write(part, stack, witness, books));
    }

    /// Writes the running time of a thread whose samples stay away, so that it doesn't pile up.
    pub fn write_unsampled(&mut self, clock: &mut ThreadClock, books: &mut Books<'_>) {
        if clock.unclaimed() / 4 > self.reach {
            clock.take_runnable(0).for_each(|(part, _)| self.write(part, None, Witness::None, books));
        }
    }

    fn write(&mut self, part: Part, sampled: Option<StackId>, witness: Witness, books: &mut Books<'_>) {
        let sampled = match (sampled, witness) {
            (sampled, Witness::Sample) => sampled.ok_or(Placeholder::NeverSampled),
            (Some(stack), Witness::Nearby) => Ok(books.push(stack, Placeholder::Unsampled)),
            _ => Err(Placeholder::Unsampled),
        };
        let mut unexplained = |kind| Some(self.cause(kind, None, books.output));
        let (stack, cause) = match part.activity {
            Activity::Running => (sampled, None),
            Activity::Preempted => (sampled, unexplained(WaitKind::Preempted)),
            Activity::Blocked(None) => (Err(Placeholder::TooShort), unexplained(WaitKind::Other)),
            Activity::Blocked(Some((stack, cause))) => (Ok(stack), Some(cause)),
            Activity::BlockedLike((stack, cause)) => (Ok(books.push(stack, Placeholder::TooShort)), Some(cause)),
        };
        let stack = stack.unwrap_or_else(|placeholder| books.placeholder(placeholder));
        let (time, event) = (part.start.saturating_sub(self.origin), self.event + u16::from(cause.is_none()));
        let wait = cause.map(|cause| part.wait(cause));
        books.output.measured(Sample {
            time,
            weight: part.duration,
            thread: books.thread,
            stack,
            cpu: books.cpu,
            event,
            wait,
        });
    }
}

pub fn describe(awaited: &Awaited, space: &AddressSpace, modules: &mut Modules) -> (WaitKind, Option<Text>) {
    let lock = |address: RuntimeAddress, modules: &mut Modules| {
        let named = space.nearest_below(address).and_then(|mapping| modules.variable(mapping, address));
        named.unwrap_or_else(|| format!("{:#x}", address.0).into())
    };
    match awaited {
        Awaited::Time => (WaitKind::Sleep, None),
        Awaited::Io(file) => (WaitKind::Io, file.clone()),
        Awaited::Futex(address) => (WaitKind::Lock, Some(lock(*address, modules))),
        Awaited::Lock(file) => (WaitKind::Lock, file.clone()),
        Awaited::Child(pid) => (WaitKind::Child, pid.map(|pid| format!("pid {pid}").into())),
        Awaited::Other(what) => (WaitKind::Other, what.clone()),
    }
}
