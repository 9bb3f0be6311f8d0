//! A sampling profiler for native code on Linux. `docs/architecture.md` is the map of these
//! modules.
//!
//! They are public for the project's own tests, benchmarks and fuzz targets, and can change at any
//! time.
#![doc(hidden)]

pub mod address;
pub mod analyses;
pub mod arch;
pub mod choice;
pub mod cli;
pub mod collect;
pub mod cursor;
pub mod elf;
pub mod format;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod instrument;
pub mod machine;
pub mod merge_mark;
pub mod pattern;
pub mod perf_data;
pub mod profile;
pub mod query;
pub mod records;
pub mod sampler;
pub mod shorten;
pub mod store;
pub mod symbolize;
pub mod text;
pub mod units;
pub mod untrusted;
pub mod unwind;
pub mod views;

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("sampler runs on Linux, on x86-64 and aarch64");

/// Property tests try the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x5eed);
    proptest::test_runner::Config {
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
