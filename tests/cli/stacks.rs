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

#[test]
#[ignore = "needs musl-gcc"]
fn musl_has_no_tables_and_yet_its_stacks_are_complete() {
    for flags in ["", "-static", "-s", "-static -s", "-O0 -static -s"] {
        let scratch = Scratch::after(&format!(
            "CC=musl-gcc build roots.c {flags}; sampler record -- ./roots"
        ));
        // `printf` has a frame with pages that it never touches, where the copy ends.
        let is_cut = |stack: &str| stack.contains(";[cut") && !stack.contains("not readable]");
        let (cut, stacks) = (
            scratch.stacks("--no-recover").share(is_cut),
            scratch.stacks(""),
        );
        assert!(cut < 1.0, "{flags}: {cut}% are cut");
        if !flags.ends_with("-s") {
            for caller in ["before", "main", "thread", "after"] {
                let share = stacks.share(|stack| stack.contains(&format!(";{caller};work;")));
                assert!((15.0..35.0).contains(&share), "{flags}: {caller} {share}");
            }
        }
    }
}

/// The share of the stacks in `leaf` that start so.
#[cfg(target_arch = "x86_64")]
fn coroutine_share(scratch: &Scratch, mode: &str, start: &str) -> f64 {
    scratch.ok(&format!("sampler record -- ./coroutines {mode}"));
    let stacks = scratch.stacks("--focus leaf");
    stacks.share(|stack| stack.starts_with(&format!(";coroutines;{start};")))
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_switch_of_stacks_is_told_from_a_damaged_one() {
    let scratch = Scratch::after("build coroutines.c");
    let switches = "null planted magic trampoline call inline edge";
    for (modes, reason) in [
        (switches, "continues on another stack"),
        ("smashed", "bad return address"),
    ] {
        for mode in modes.split(' ') {
            let share = coroutine_share(&scratch, mode, &format!("[cut: {reason}]"));
            assert!(share > 95.0, "{mode}: {share}");
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_instructions_get_past_a_wrong_table_as_recovered() {
    let scratch = Scratch::after("build coroutines.c; sampler record -- ./coroutines lying");
    scratch.stacks("").expect(&[";main;lying;body;leaf;"]);
    let unaided = scratch.stacks("--no-recover --focus leaf");
    assert_eq!(unaided.share(|stack| stack.contains(";[cut")), 100.0);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn generated_code_without_a_frame_pointer_is_followed_or_cut() {
    for flags in ["", "-fno-omit-frame-pointer"] {
        let scratch = Scratch::after(&format!("build frameless.c {flags}"));
        for mode in ["spins", "calls", "hides"] {
            scratch.ok(&format!("sampler record -- ./frameless {mode}"));
            let is_generated = |stack: &str| stack.contains("generated code]");
            let stacks = scratch.stacks("");
            let is_right = |stack: &str| stack.contains(";main;run;[unnamed generated code];");
            let is_wrong = |stack: &str| !is_right(stack) && !stack.contains(";[cut");
            // At its first instructions, `hides` still has its caller's frame pointer.
            let wrong = stacks.share(|stack| is_generated(stack) && is_wrong(stack));
            assert!(wrong < 0.6, "{mode} {flags}: {wrong}");
            if mode == "hides" {
                assert!(stacks.share(|stack| stack.contains(";[cut")) > 90.0);
            } else {
                assert!(stacks.share(is_right) > 90.0, "{mode} {flags}");
            }
            let unaided = scratch.stacks("--no-recover");
            assert!(unaided.share(|stack| stack.contains(";[cut")) > 90.0);
        }
    }
}

#[test]
#[ignore = "needs LuaJIT"]
fn luajit_has_its_native_callers() {
    for flag in ["-joff", "-jon"] {
        for mode in ["loop", "spill", "coroutine", "foreign", "callback"] {
            let script = format!("sampler record -- luajit {flag} $F/traces.lua {mode}");
            let stacks = Scratch::after(&script).stacks("");
            if (flag, mode) == ("-jon", "callback") {
                // No call shows which return address is the callback's. The next is `lua_pcall`'s.
                let is_fair = |stack: &str| stack.contains(";qsort") || stack.contains(";[cut");
                assert!(stacks.share(is_fair) > 90.0);
            } else {
                stacks.expect(&[";__libc_start_main;", ";lua_cpcall;", ";lua_pcall;"]);
            }
        }
    }
}

#[test]
#[ignore = "needs LuaJIT's library"]
fn a_trace_is_never_put_under_an_earlier_caller() {
    let script = "build embeds_lua.c -rdynamic -lluajit-5.1; sampler record -- ./embeds_lua";
    let scratch = Scratch::after(script);
    for way in ["pcall", "call", "resume"] {
        let stacks = scratch.stacks(&format!("--focus in_{way}"));
        let is_right = |stack: &str| stack.contains(&format!(";main;by_{way};"));
        assert!(stacks.share(is_right) > 80.0, "{way}");
        let is_wrong = |stack: &str| !is_right(stack) && !stack.contains(";[cut");
        assert_eq!(stacks.share(is_wrong), 0.0, "{way}");
    }
}
