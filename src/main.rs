//! A sampling profiler for native code on Linux. `docs/architecture.md` is the map of these modules.

mod address;
mod arch;
mod cli;
mod collect;
mod cursor;
mod elf;
#[cfg(test)]
mod fuzz;
mod instrument;
mod machine;
mod pattern;
mod perf_data;
mod profile;
mod records;
mod sampler;
mod symbolize;
mod text;
mod units;
mod untrusted;
mod unwind;
mod views;

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("sampler runs on Linux, on x86-64 and aarch64");

fn main() -> std::process::ExitCode {
    cli::run().into()
}

/// Property tests try the same cases every time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x5eed);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
