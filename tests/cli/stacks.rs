//! Stacks are right, or marked.

use crate::scratch::{CHAIN, Fields, Scratch};

fn tricky(flags: &str, mode: &str) -> Scratch {
    Scratch::after(&format!(
        "build tricky.c {flags}; sampler record -- ./tricky {mode}"
    ))
}

#[test]
fn no_frame_pointers_are_needed_and_inlining_is_shown_as_asked() {
    let scratch = Scratch::after("build chain.c; sampler record -- ./chain");
    scratch.stacks("").expect(&[";chain;_start;", CHAIN]);
    let physical = scratch.stacks("--inline none");
    physical.expect(&[";main;outer;middle;"]);
    assert_eq!(physical.share(|stack| stack.contains(";wrapper;")), 0.0);
}

#[test]
fn hard_frames() {
    let scratch = Scratch::after("build tricky.c");
    for (mode, rest) in [
        ("signal", ";handler;leaf;"),
        ("nested", ";outer_handler;"),
        ("altstack", ";handler;leaf;"),
        ("qsort", ";"),
        ("vdso", ";"),
        ("plt", ";"),
        ("epilogue", ";"),
        ("realign", ";realigned;leaf;"),
        ("noreturn", ";never_returns;"),
        ("assembly", ";handwritten;"),
        ("huge", ";huge;leaf;"),
    ] {
        scratch.ok(&format!("sampler record -- ./tricky {mode}"));
        scratch
            .stacks("")
            .expect(&[&format!(";main;mode_{mode};"), rest]);
    }
}

#[test]
fn a_coroutine_ends_at_its_own_root() {
    let stacks = tricky("", "context").stacks("");
    stacks.expect(&[";coroutine;leaf;"]);
    assert_eq!(
        stacks.share(|stack| stack.contains(";main;") && stack.contains(";coroutine;")),
        0.0
    );
}

#[test]
fn deep_stacks_are_recovered_and_counted_as_such() {
    let scratch = tricky("", "deep");
    scratch.stacks("").expect(&[";main;mode_deep;down;"]);
    let counts = &scratch.report("")["quality"]["stacks"];
    assert!(
        counts.number("recovered") > counts.number("complete"),
        "{counts}"
    );
    let without = scratch.stacks("--no-recover");
    assert!(without.share(|stack| stack.starts_with(";tricky;[cut: stack too deep];down;")) > 70.0);
    assert!(
        scratch
            .ok("sampler report --no-recover")
            .stderr
            .contains("stacks are cut")
    );
}

#[test]
fn ambiguous_deep_stacks_stay_cut() {
    let stacks = tricky("", "twins").stacks("");
    assert!(
        [";down;", ";work_a;", ";work_b;"]
            .iter()
            .all(|name| stacks.share(|stack| stack.contains(name)) > 0.0)
    );
    let has = |stack: &str, caller, work| stack.contains(caller) && stack.contains(work);
    assert_eq!(stacks.share(|stack| has(stack, ";from_a;", ";work_b;") || has(stack, ";from_b;", ";work_a;")), 0.0);
    assert_eq!(
        stacks.share(|stack| stack.contains(";down;")
            && !stack.contains(";main;")
            && !stack.contains(";[cut")),
        0.0
    );
    assert!(stacks.share(|stack| stack.contains(";[cut")) > 50.0);
}

#[test]
fn a_caller_that_no_sample_shows_is_never_taken_for_the_known_one() {
    let scratch = tricky("", "latecomer");
    assert!(scratch.shares("").of("often") > 0.0);
    assert_eq!(
        scratch
            .stacks("--focus at_length")
            .share(|stack| stack.contains(";often;")),
        0.0
    );
}

#[test]
fn frame_pointers_are_followed_only_where_they_exist() {
    let with = Scratch::after(
        "build chain.c -fno-omit-frame-pointer -momit-leaf-frame-pointer; sampler record --stacks fp -- ./chain",
    );
    with.stacks("").expect(&[CHAIN]);
    let without =
        Scratch::after("build tricky.c; sampler record --stacks fp -- ./tricky deep").stacks("");
    assert!(without.share(|stack| stack.contains(";[cut: no frame pointer];")) > 90.0);
    let none = Scratch::after("build chain.c; sampler record --stacks none -- ./chain")
        .stacks("--module chain");
    assert!(
        none.share(|stack| stack == ";chain;[cut: stacks not recorded];middle;wrapper;core;")
            > 95.0
    );
}

#[test]
fn unwind_information_is_found_wherever_it_is() {
    let no_tables = "-fno-asynchronous-unwind-tables -fno-unwind-tables";
    for flags in [
        "-no-pie",
        "-Wl,--no-eh-frame-hdr",
        "-Wl,-z,max-page-size=0x200000,-z,noseparate-code",
        no_tables,
    ] {
        Scratch::after(&format!("build chain.c {flags}; sampler record -- ./chain"))
            .stacks("")
            .expect(&[CHAIN]);
    }
    tricky(&format!("{no_tables} -g0"), "epilogue")
        .stacks("")
        .expect(&[";main;mode_epilogue;"]);
    let with_pointers =
        format!("build chain.c {no_tables} -g0 -fno-omit-frame-pointer -momit-leaf-frame-pointer");
    Scratch::after(&format!("{with_pointers}; sampler record -- ./chain"))
        .stacks("")
        .expect(&[";main;outer;middle;"]);
}

#[test]
#[ignore = "needs gold, lld, mold and a static libc"]
fn every_linker_and_link_mode() {
    for linker in ["bfd", "gold", "lld", "mold"] {
        for mode in ["-pie", "-no-pie", "-static"] {
            Scratch::after(&format!(
                "build chain.c -fuse-ld={linker} {mode}; sampler record -- ./chain"
            ))
            .stacks("")
            .expect(&[CHAIN]);
        }
        for style in ["", "-fcf-protection -Wl,-z,now"] {
            let scratch = Scratch::after(&format!(
                "build tricky.c -fuse-ld={linker} {style}; sampler record -F 4000 -- ./tricky plt"
            ));
            scratch.stacks("").expect(&[";main;mode_plt;"]);
            assert!(scratch.shares("").of("labs@plt") > 0.0, "{linker} {style}");
        }
    }
    Scratch::after("build chain.c -static-pie; sampler record -- ./chain")
        .stacks("")
        .expect(&[CHAIN]);
}

#[test]
#[ignore = "needs root"]
fn kernel_frames_sit_on_the_user_stack() {
    let stacks = tricky("", "kernel").stacks("");
    assert!(
        stacks.share(|stack| stack
            .split_once(";main;mode_kernel;")
            .is_some_and(|(_, rest)| rest.contains(";vfs_read;")))
            > 70.0
    );
    assert_eq!(
        stacks
            .share(|stack| stack.contains(";[kernel];") || stack.contains(";read_zero;read_zero;")),
        0.0
    );
}

#[test]
#[ignore = "needs a 32-bit x86 libc"]
fn a_32_bit_process_has_names_and_stacks() {
    tricky("-m32", "signal")
        .stacks("")
        .expect(&[";main;mode_signal;", ";handler;leaf;"]);
    tricky("-m32", "vdso")
        .stacks("")
        .expect(&[";main;mode_vdso;"]);
}

#[test]
#[ignore = "needs openssl"]
fn openssl_assembly() {
    for algorithm in ["sha256", "sha512", "-evp aes-128-gcm"] {
        let scratch = Scratch::after(&format!(
            "sampler record -- openssl speed -seconds 1 -bytes 16384 {algorithm}"
        ));
        scratch.stacks("").expect(&[";__libc_start_main;"]);
    }
}
