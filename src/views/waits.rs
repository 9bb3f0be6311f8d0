//! The waits view: time off a CPU by kind, by object, and by the program's own function that
//! waited.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::costs::cost_fields;
use super::shape::Shape;
use super::table::{Builder, Style, Table};
use crate::profile::{FunctionId, ModuleKind, Unit};
use crate::query::{Cost, Selection, is_system_source};
use crate::units::percent;

/// Whether a function only carries out a wait for its caller: it belongs to the C, C++, Rust or Go
/// runtime.
pub fn is_runtime(selection: &Selection<'_>, id: FunctionId) -> bool {
    let Some(function) = selection.function(id) else {
        return true;
    };
    let module = selection.module(function.module);
    let libraries = [
        "libc.",
        "libc-",
        "libpthread",
        "ld-",
        "libstdc++",
        "libc++",
        "libgcc",
        "librt",
    ];
    let prefixes = [
        "std::",
        "core::",
        "alloc::",
        "<std::",
        "<core::",
        "runtime.",
        "syscall.",
        "internal/",
        "__",
        "_IO_",
        "pthread_",
    ];
    // Linked statically, these have nothing but their names to tell them by.
    let calls = "accept accept4 clock_nanosleep close cnd_timedwait cnd_wait connect epoll_pwait \
                 epoll_wait fcntl fdatasync fflush fgets flock fopen fread fsync fwrite getc \
                 getchar getline ioctl mtx_lock nanosleep open open64 openat pause pclose poll \
                 ppoll pread pread64 pselect pwrite pwrite64 read readv recv recvfrom recvmsg \
                 select sem_timedwait sem_wait send sendmsg sendto sigsuspend sigtimedwait \
                 sigwait sleep syscall system thrd_join thrd_sleep usleep vfork wait wait4 waitid \
                 waitpid write writev";
    let (name, file_name) = (function.name.decoded(), module.name());
    matches!(
        module.kind,
        ModuleKind::Kernel | ModuleKind::Vdso | ModuleKind::NoStack
    ) || libraries
        .iter()
        .any(|library| file_name.bytes().starts_with(library.as_bytes()))
        || prefixes.iter().any(|prefix| name.starts_with(prefix))
        || function.file.map_or_else(
            || calls.split(' ').any(|call| call == name),
            |file| is_system_source(&selection.profile.files[file.index()].path),
        )
}

pub fn waits(selection: &Selection<'_>, shape: &Shape) -> Table {
    let profile = selection.profile;
    let is_own: Vec<_> = (0..profile.functions.len())
        .map(|index| !is_runtime(selection, FunctionId::new(index)))
        .collect();
    let mut sums = BTreeMap::<_, Cost>::new();
    selection.stacks.for_each(|stack| {
        let own = stack
            .path
            .iter()
            .rfind(|step| is_own.get(step.function.index()) == Some(&true))
            .or(stack.path.last());
        if let Some((cause, step)) = stack
            .key
            .cause
            .map(|cause| &profile.causes[cause.index()])
            .zip(own)
        {
            *sums
                .entry((cause.kind, cause.object.as_ref(), step.function))
                .or_default() += stack.cost;
        }
    });
    let mut rows: Vec<_> = sums.into_iter().collect();
    rows.sort_by_key(|(_, cost)| Reverse(cost.weight));
    let (whole, time) = (selection.total().weight, Style::Weight(Unit::Nanoseconds));
    let builder = Builder::new("Waits", &rows, shape)
        .column("Share", Style::Percent, |(_, cost)| {
            percent(cost.weight, whole)
        })
        .column("", Style::Bar, |(_, cost)| percent(cost.weight, whole))
        .column("Time", time, |(_, cost)| cost.weight)
        .both("count", "Count", Style::Weight(Unit::Count), |(_, cost)| {
            cost.waits
        })
        .both("max", "Longest", time, |(_, cost)| cost.longest)
        .both("kind", "Kind", Style::Plain, |((kind, ..), _)| kind.name())
        .both("object", "Object", Style::Name, |((_, object, _), _)| {
            *object
        })
        .function("function", "Function", selection, |((.., function), _)| {
            *function
        });
    cost_fields(builder, selection, |(_, cost)| (*cost, *cost)).finish()
}
