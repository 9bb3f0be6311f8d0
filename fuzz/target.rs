//! Runs the target of `src/fuzz.rs` that the variable TARGET names, under libFuzzer. `fuzz/run` is the way in.
#![no_main]

use std::sync::LazyLock;

use sampler::fuzz;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let name = std::env::var("TARGET").expect("TARGET names a target");
    fuzz::TARGETS.iter().find(|(known, _)| *known == name).expect("a target of src/fuzz.rs").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
