//! Runs the target of `src/fuzz.rs` that the variable TARGET names, under libFuzzer. `fuzz/run` is
//! the way in.
//!
//! The target `unpack` is for `fuzz/seed`: it prints a recording as the targets for recordings take
//! one.
#![no_main]

use std::io::Write;
use std::sync::LazyLock;

use sampler::fuzz::{self, Target};

static TARGET: LazyLock<Target> =
    LazyLock::new(
        || match &*std::env::var("TARGET").expect("TARGET names a target") {
            "unpack" => |bytes| {
                let mut output = std::io::stdout();
                output
                    .write_all(&fuzz::unpack_recording(bytes))
                    .and_then(|()| output.flush())
                    .is_ok()
            },
            name => {
                fuzz::TARGETS
                    .iter()
                    .find(|(known, _)| *known == name)
                    .expect("a target of src/fuzz.rs")
                    .1
            }
        },
    );

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    TARGET(bytes);
});
