//! The events that the kernel defines for every machine, under perf's names.

use perf_event_open_sys::bindings as sys;

/// In the order of their numbers. The first spelling is the one that is listed.
const HARDWARE: [&[&str]; 10] = [
    &["cycles", "cpu-cycles", "clockticks"],
    &["instructions", "instructions-retired"],
    &["cache-references"],
    &["cache-misses"],
    &["branches", "branch-instructions"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];

const SOFTWARE: [&[&str]; 9] = [
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
];

const CACHES: [&[&str]; 7] = [
    &["L1-dcache", "l1-d", "l1d", "L1-data"],
    &["L1-icache", "l1-i", "l1i", "L1-instruction"],
    &["LLC"],
    &["dTLB", "d-tlb", "Data-TLB"],
    &["iTLB", "i-tlb", "Instruction-TLB"],
    &["branch", "bpu", "btb", "bpc"],
    &["node"],
];

/// The plural counts accesses, and the singular comes before `-misses`.
const OPERATIONS: [&[&str]; 3] = [
    &["loads", "load", "read"],
    &["stores", "store", "write"],
    &["prefetches", "prefetch"],
];

const RESULTS: [&[&str]; 2] = [&["refs", "reference", "ops", "access"], &["misses", "miss"]];

fn position(table: &[&[&str]], name: &str) -> Option<u64> {
    table
        .iter()
        .position(|spellings| {
            spellings
                .iter()
                .any(|spelling| spelling.eq_ignore_ascii_case(name))
        })
        .map(|at| at as u64)
}

/// The `type` and `config` of an event.
pub fn find(name: &str) -> Option<(u32, u64)> {
    let hardware = || Some((sys::PERF_TYPE_HARDWARE, position(&HARDWARE, name)?));
    let software = || Some((sys::PERF_TYPE_SOFTWARE, position(&SOFTWARE, name)?));
    let raw = || {
        Some((
            sys::PERF_TYPE_RAW,
            u64::from_str_radix(name.strip_prefix(['r', 'R'])?.trim_start_matches("0x"), 16)
                .ok()?,
        ))
    };
    hardware()
        .or_else(software)
        .or_else(|| Some((sys::PERF_TYPE_HW_CACHE, cache(name)?)))
        .or_else(raw)
}

/// `CACHE-OPERATION-RESULT`. As in perf, a missing operation means loads and a missing result
/// accesses.
fn cache(name: &str) -> Option<u64> {
    let strip = |name: &'_ str, table| {
        let found = name
            .rsplit_once('-')
            .and_then(|(rest, last)| Some((rest.len(), position(table, last)?)));
        found.unwrap_or((name.len(), 0))
    };
    let (length, result) = strip(name, &RESULTS);
    let (length, operation) = strip(&name[..length], &OPERATIONS);
    Some(
        position(&CACHES, &name[..length]).filter(|_| length < name.len())?
            | operation << 8
            | result << 16,
    )
}

/// The name that reports use for any spelling of a hardware or software event.
pub fn canonical(name: &str) -> Option<&'static str> {
    [&HARDWARE[..], &SOFTWARE]
        .iter()
        .find_map(|table| Some(table[position(table, name)? as usize][0]))
}

/// The inverse of [`find`], for an event that came without its name.
pub fn name(kind: u32, config: u64) -> String {
    // The upper half of a generic event's number is its type of core.
    let listed =
        listing().find(|(name, _)| find(name) == Some((kind, config & u64::from(u32::MAX))));
    listed.map(|(name, _)| name).unwrap_or_else(|| match kind {
        sys::PERF_TYPE_RAW => format!("r{config:x}"),
        _ => format!("type-{kind}/config={config:#x}/"),
    })
}

pub fn listing() -> impl Iterator<Item = (String, &'static str)> {
    let plain = |table: &'static [&[&str]], kind| {
        table
            .iter()
            .map(move |spellings| (spellings[0].to_owned(), kind))
    };
    let caches = CACHES.iter().flat_map(|cache| {
        // Instructions aren't stored, and branches and their translations only fetched.
        let is_possible = move |operation: &&&[&str]| match cache[0] {
            "L1-icache" => operation[0] != "stores",
            "iTLB" | "branch" => operation[0] == "loads",
            _ => true,
        };
        let names = move |operation: &&[&str]| {
            [
                format!("{}-{}", cache[0], operation[0]),
                format!("{}-{}-misses", cache[0], operation[1]),
            ]
        };
        OPERATIONS.iter().filter(is_possible).flat_map(names)
    });
    plain(&HARDWARE, "hardware")
        .chain(plain(&SOFTWARE, "software"))
        .chain(caches.map(|name| (name, "cache")))
}
