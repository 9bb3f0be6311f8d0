//! Has the agent map the counters and patch the modules. After each step the program is whole, and
//! could run on.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::libc::{
    self, MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_PRIVATE, MAP_SHARED, PROT_EXEC,
    PROT_READ, PROT_WRITE,
};

use super::agent::Agent;
use super::modules::{Module, sealed_file};
use super::tables::Table;
use super::{AGENT_NAME, CallUpdate, Shared, locked, placement};
use crate::address::{LinkAddress, RuntimeAddress};
use crate::instrument::{Placed, routines, table};
use crate::pattern::Pattern;
use crate::profile::Process;
use crate::records::Map;
use crate::sampler::{proc, seccomp};
use crate::text::{Text, os_text};

const PAGE: u64 = 4096;

/// The program hasn't run a single instruction of its own yet.
pub fn start(agent: &mut Agent, shared: &Shared) -> Result<()> {
    let names = [
        proc::status_field(agent.pid, "Name").map(Text::from),
        std::fs::read_link(format!("/proc/{}/exe", agent.pid))
            .ok()
            .map(os_text),
    ];
    let is_named = |pattern: &Pattern| {
        names
            .iter()
            .flatten()
            .any(|name| pattern.matches_task(&name.base_name()))
    };
    let is_wanted = shared.processes.is_empty() || shared.processes.iter().any(is_named);
    let mut table = shared
        .tables
        .create(
            Process {
                pid: agent.pid,
                name: names[0].clone().unwrap_or_default(),
            },
            is_wanted,
            shared.options.table_size,
        )
        .context("there is no memory for its counters")?;

    let size = shared.options.table_size;
    let counters = agent.with_file(&table.file, |agent, file| {
        agent.map(0, size, PROT_READ | PROT_WRITE, MAP_SHARED, Some(file))
    });
    let counters = counters.context("it can't map its counters; try a smaller --calls-table")?;
    agent.call(
        libc::SYS_madvise,
        &[counters, size, libc::MADV_DONTDUMP as u64],
    )?;
    table.home = agent.map(
        0,
        table::HOME_SIZE,
        PROT_READ | PROT_WRITE,
        MAP_PRIVATE | MAP_ANONYMOUS,
        None,
    )?;
    agent.call(
        libc::SYS_madvise,
        &[
            table.home + table::PID,
            table::HOME_SIZE - table::PID,
            libc::MADV_WIPEONFORK as u64,
        ],
    )?;
    agent.store(table.home + table::TABLE_POINTER, &[counters, size])?;
    agent.store(table.home + table::PID, &[agent.pid as u64])?;
    // It wouldn't have got the agent with any other.
    let filters = seccomp::filters_of(agent.tid);
    agent.store(table.home + table::HARMLESS_FILTERS, &[filters])?;
    // The same code again and more, but read-only, and under a name that tells which table the
    // process and its forks use.
    let page = routines::agent_page(&shared.agent, table.home);
    let named = sealed_file(&format!("{AGENT_NAME}{}", table.number), &page)?;
    agent.with_file(&named, |agent, file| {
        agent.map(
            agent.address,
            PAGE,
            PROT_READ | PROT_EXEC,
            MAP_PRIVATE | MAP_FIXED,
            Some(file),
        )
    })?;

    let table = Arc::new(table);
    shared.tables.add(table.clone());
    load(agent, &table, shared)
}

/// Patches the modules that are new. The loader holds its lock, and has yet to run any of their
/// code.
pub fn load(agent: &mut Agent, table: &Table, shared: &Shared) -> Result<()> {
    let current = agent.read_word(table.home + table::LAYOUT)?;
    let mut layout = locked(&table.layouts)
        .get(current as usize)
        .cloned()
        .context("its memory is damaged")?;
    let mut maps = proc::mappings(agent.tid).code;
    for placed in &mut layout {
        placed.is_loaded &= maps.iter().any(|map| placed.code.contains(&map.start));
    }
    maps.retain(|map| {
        map.path.bytes().starts_with(b"/") && !map.path.bytes().starts_with(b"/memfd:sampler-")
    });
    maps.retain(|map| {
        !layout
            .iter()
            .any(|placed| placed.is_loaded && placed.code.contains(&map.start))
    });
    // A plan takes about a second for each 50 MB of code.
    std::thread::scope(|scope| {
        for map in maps.iter().filter(|map| map.length > 4 << 20) {
            _ = std::thread::Builder::new().spawn_scoped(scope, || {
                shared.modules.find(agent, map, table.is_wanted, shared)
            });
        }
    });
    let mut is_reused = false;
    for map in &maps {
        let Some(module) = shared.modules.find(agent, map, table.is_wanted, shared) else {
            continue;
        };
        let Some(mut placed) = locate(&module, map) else {
            continue;
        };
        locked(&table.modules).insert(module.number, module.clone());
        let earlier = layout
            .iter()
            .position(|old| (old.module, old.code.start) == (placed.module, placed.code.start));
        placed.stubs = earlier.and_then(|index| layout.remove(index).stubs);
        is_reused |= layout
            .iter()
            .any(|old| old.code.start < placed.code.end && placed.code.start < old.code.end);
        if let Err(error) = patch(agent, &module, &mut placed, table.home) {
            (shared.deliver)(CallUpdate::Problem(format!(
                "the calls of {} aren't counted: {error:#}",
                map.plain_path().base_name()
            )));
        }
        layout.push(placed);
    }
    agent.store(table.home + table::LAYOUT, &[table.remember(layout)])?;
    if is_reused {
        // The slots so far have return addresses that meant another module.
        agent.call(
            libc::SYS_madvise,
            &[
                table.home + table::INDEX,
                table::HOME_SIZE - table::INDEX,
                libc::MADV_DONTNEED as u64,
            ],
        )?;
    }
    Ok(())
}

fn locate(module: &Module, map: &Map) -> Option<Placed> {
    let bias = map
        .start
        .0
        .wrapping_sub(module.plan.image.mapped_at(map.offset, map.length)?.0);
    let code = map.start..RuntimeAddress(map.start.0 + map.length);
    Some(Placed {
        module: module.number,
        plan: module.plan.clone(),
        code,
        bias,
        stubs: None,
        is_loaded: true,
    })
}

fn patch(agent: &mut Agent, module: &Module, placed: &mut Placed, home: u64) -> Result<()> {
    let (plan, bias) = (&module.plan, placed.bias);
    let at = |address: LinkAddress| address.0.wrapping_add(bias);
    let is_here = |range: std::ops::Range<LinkAddress>| {
        placed.code.contains(&RuntimeAddress(at(range.start)))
    };
    // A module can have several mappings of code. Each gets its own patches, and its own copy of
    // the stubs.
    let mut offset = plan.stubs_size();
    let with_offset = |range: std::ops::Range<LinkAddress>| {
        let start = offset;
        offset += range.end.0 - range.start.0;
        (range, start)
    };
    let changed: Vec<_> = plan
        .changed()
        .map(with_offset)
        .filter(|(range, _)| is_here(range.clone()))
        .collect();
    let (Some((first, _)), Some((last, _))) = (changed.first(), changed.last()) else {
        return Ok(());
    };
    ensure!(
        changed
            .iter()
            .all(|(range, _)| agent.has_bytes(at(range.start), plan.original(range))),
        "its code in memory differs from its file"
    );
    let (size, is_new) = (
        plan.stubs_size().next_multiple_of(PAGE),
        placed.stubs.is_none(),
    );
    let stubs = match placed.stubs {
        Some(stubs) => stubs.0,
        None => reserve(agent, &(at(plan.reach().start)..at(plan.reach().end)), size)
            .context("there is no room near it")?,
    };
    let rendered = module.rendered(LinkAddress(stubs.wrapping_sub(bias)))?;
    let patched = agent.with_file(&rendered, |agent, file| {
        if is_new {
            agent.map(
                stubs,
                size,
                PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_FIXED,
                Some(file),
            )?;
            let header = routines::Header {
                home,
                agent: agent.address,
                next: agent.read_word(home + table::FIRST_STUBS)?,
            };
            agent.store(stubs, &header.words())?;
            agent.call(
                libc::SYS_mprotect,
                &[stubs, size, (PROT_READ | PROT_EXEC) as u64],
            )?;
            agent.store(home + table::FIRST_STUBS, &[stubs])?;
            placed.stubs = Some(RuntimeAddress(stubs));
        }
        let start = at(first.start) & !(PAGE - 1);
        let protect = |agent: &mut Agent, more| {
            agent.call(
                libc::SYS_mprotect,
                &[
                    start,
                    at(last.end) - start,
                    (PROT_READ | PROT_EXEC | more) as u64,
                ],
            )
        };
        protect(agent, PROT_WRITE)?;
        for (range, offset) in &changed {
            agent.call(
                libc::SYS_pread64,
                &[file, at(range.start), range.end.0 - range.start.0, *offset],
            )?;
        }
        protect(agent, 0)
    });
    patched
        .map(drop)
        .context("the system doesn't let its code be changed")
}

/// Another thread may take the place first.
fn reserve(agent: &mut Agent, module: &std::ops::Range<u64>, size: u64) -> nix::Result<u64> {
    let attempt = |_| {
        let place =
            placement::find(&proc::mappings(agent.tid).used, module, size).ok_or(Errno::ENOMEM)?;
        agent.map(
            place,
            size,
            libc::PROT_NONE,
            MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE,
            None,
        )
    };
    (0..20)
        .map(attempt)
        .find(|outcome| *outcome != Err(Errno::EEXIST))
        .unwrap_or(Err(Errno::EEXIST))
}
