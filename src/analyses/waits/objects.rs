//! Names what a thread waits for, and says who can end that.

use super::threads::Threads;
use super::wakers::Circle;
use crate::collect::Context;
use crate::profile::{Cause, WaitKind};
use crate::records::{Awaited, Futex, Stamp};
use crate::sampler::Endpoints;
use crate::text::Text;

/// What glibc's mutex and Rust's hold while a thread waits for them.
const CONTENDED: u32 = 2;

pub struct Object {
    pub cause: Cause,
    pub circle: Circle,
    /// That of a mutex.
    pub holder: Option<i32>,
}

pub fn identify(
    awaited: &Awaited,
    stamp: Stamp,
    threads: &Threads,
    endpoints: &mut Endpoints,
    context: &mut Context,
) -> Object {
    let mut holder = None;
    let (kind, object, circle) = match awaited {
        Awaited::Time => (WaitKind::Sleep, None, Circle::Nobody),
        Awaited::Io(name) => (WaitKind::Io, name.clone(), Circle::Unknown),
        Awaited::Files { files, has_more } => {
            let ends = endpoints.describe(stamp.pid, files, *has_more, &|| context.tasks.pids());
            (
                WaitKind::Io,
                Some(ends.name),
                ends.peers.map_or(Circle::Unknown, Circle::of_peers),
            )
        }
        &Awaited::Futex(Futex {
            address,
            is_shared,
            value,
            holder: named,
        }) => {
            // In another pid namespace its number is a different one, and names no thread here.
            let is_other = |tid: &i32| *tid != stamp.tid;
            holder = named.filter(is_other).filter(|tid| {
                context.tasks.has_thread(stamp.pid, *tid)
                    || (is_shared && threads.contains_key(tid))
            });
            // The kernel wakes a join when it clears the thread's id, and never privately.
            let joined =
                Some(value as i32).filter(|tid| is_shared && is_other(tid) && holder.is_none());
            match joined.and_then(|tid| Some((tid, context.tasks.thread_name(stamp.pid, tid)?))) {
                Some((tid, name)) => (
                    WaitKind::Lock,
                    Some([Cause::THREAD.as_bytes(), name.bytes()].concat().into()),
                    Circle::Thread(tid),
                ),
                None => {
                    let name = context
                        .variable(stamp.pid, address)
                        .unwrap_or_else(|| format!("{:#x}", address.0).into());
                    (
                        WaitKind::Lock,
                        Some(name),
                        match (is_shared, value) {
                            (true, _) => Circle::Anyone,
                            (false, CONTENDED) => Circle::Users(address),
                            (false, _) => Circle::Siblings,
                        },
                    )
                }
            }
        }
        Awaited::Lock(file) => (WaitKind::Lock, file.clone(), Circle::Unknown),
        // It gets its name when it has ended, and so has made its exec.
        &Awaited::Child(pid) => {
            let name = pid.and_then(|pid| context.tasks.process_name(pid)).cloned();
            (
                WaitKind::Child,
                name,
                Circle::Child(pid.filter(|pid| threads.contains_key(pid))),
            )
        }
        Awaited::Other(what) => (WaitKind::Other, what.clone(), Circle::Unknown),
    };
    Object {
        cause: Cause { kind, object },
        circle,
        holder,
    }
}

/// For a wait for a child, once it is known for which.
pub fn child(name: Text) -> Cause {
    Cause {
        kind: WaitKind::Child,
        object: Some(name),
    }
}
