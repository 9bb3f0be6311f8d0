//! Runs the target of `src/fuzz.rs` that the variable TARGET names, under libFuzzer. `fuzz/run` is the way in.
#![no_main]
#![allow(dead_code, unused_imports, reason = "only the parsers and what they feed are reached")]

#[path = "../../src"]
mod product {
    pub mod address;
    pub mod arch;
    pub mod collect;
    pub mod cursor;
    pub mod elf;
    pub mod fuzz;
    pub mod instrument;
    pub mod machine;
    pub mod pattern;
    pub mod perf_data;
    pub mod profile;
    pub mod records;
    pub mod sampler;
    pub mod symbolize;
    pub mod text;
    pub mod units;
    pub mod untrusted;
    pub mod unwind;
    pub mod views;
}

use std::sync::LazyLock;

use product::*;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let name = std::env::var("TARGET").expect("TARGET names a target");
    fuzz::TARGETS.iter().find(|(known, _)| *known == name).expect("a target of src/fuzz.rs").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
