//! Code that several functions share goes by the one that was called, or says that it is shared.

use crate::scratch::{Scratch, line_of};

const MARKED: &str = "audit [merged with render]";

/// `build` makes `twins`, whose busy twin must go by one of `names`. No alias or forwarder is
/// taken for a twin, and the one that never ran has no row.
#[track_caller]
fn expect(build: &str, names: &[&str]) -> Scratch {
    let scratch = Scratch::after(&format!("{build}; sampler record -- ./twins"));
    let shares = scratch.shares("--inline all");
    let share: f64 = names.iter().map(|name| shares.or_zero(name)).sum();
    assert!(share > 35.0, "{build}: {:?}", shares.0);
    for name in shares
        .0
        .keys()
        .filter(|name| !names.contains(&name.as_str()))
    {
        let is_inlined = name.ends_with(" [merged]");
        let is_wrong = name.contains("audit") || name.contains("[merged");
        assert!(is_inlined || !is_wrong, "{build}: {name}");
    }
    scratch
}

#[test]
fn the_call_site_says_which_of_gccs_twins_ran() {
    for flags in ["", "-gdwarf-4", "-gsplit-dwarf", "-flto"] {
        let build = format!("CC=gcc build twins.c -DLINKAGE=static {flags}");
        let scratch = expect(&build, &["render"]);
        let rows = scratch.rows("--view hotspot");
        let row = rows.iter().find(|row| row["function"] == "render").unwrap();
        assert_eq!(row["line"].to_string(), line_of("twins.c", "void render"));
    }
}

#[test]
fn without_a_word_from_the_call_site_the_name_is_marked() {
    for flags in ["-DLINKAGE=static -g0", "-DLARGE"] {
        let scratch = expect(&format!("CC=gcc build twins.c {flags}"), &[MARKED]);
        assert!(scratch.shares("--focus audit").of(MARKED) > 99.0);
    }
}

#[test]
fn each_twin_gets_its_own_samples_and_only_one_has_the_lines() {
    let scratch =
        Scratch::after("CC=gcc build twins.c -DLINKAGE=static; sampler record -- ./twins both");
    let shares = scratch.shares("");
    shares.expect(&[("audit", 25.0), ("render", 25.0), (MARKED, 25.0)], 8.0);
    let lines = scratch.ok("sampler report --view hotspot --by line").stdout;
    let audit = format!("twins.c:{}", line_of("twins.c", "void audit"));
    let owners: Vec<_> = lines.lines().filter(|it| it.contains(&audit)).collect();
    assert!(!owners.is_empty(), "{lines}");
    assert!(owners.iter().all(|it| it.contains("audit")), "{lines}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn calls_are_counted_for_the_twin_that_was_called() {
    let scratch =
        Scratch::after("CC=gcc build twins.c -DLINKAGE=static; sampler record --calls -- ./twins");
    let calls = scratch.column("--view calls", "function", "calls");
    assert!(calls.of("render") > 10.0);
    calls.expect_no(MARKED);
    let uncalled = scratch.ok("sampler report --view calls --uncalled").stdout;
    assert!(!uncalled.contains("render"), "{uncalled}");
}

#[test]
fn names_that_come_late_follow_the_call_site_too() {
    let scratch = Scratch::after(
        "CC=gcc build twins.c -DLINKAGE=static; mkdir kept; cp twins kept; strip twins
         sampler record -- ./twins",
    );
    assert!(scratch.shares("--symbols kept").of("render") > 35.0);
}

#[test]
#[ignore = "needs clang, lld and mold"]
fn linkers_fold_functions() {
    for (c, cpp) in [("gcc", "g++"), ("clang", "clang++")] {
        for linker in ["gold", "lld", "mold"] {
            let flags = format!("-ffunction-sections -fuse-ld={linker} -Wl,--icf=all");
            expect(&format!("CC={c} build twins.c {flags}"), &["render"]);
            expect(
                &format!("CC={cpp} build twins.cc {flags}"),
                &["Cart::render"],
            );
        }
    }
    let build = "CC=clang build twins.c -g0 -DALIAS=weak, -ffunction-sections -fuse-ld=lld";
    expect(&format!("{build} -Wl,--icf=all"), &[MARKED]);
}

#[test]
fn rustc_merges_functions() {
    let build = |flags| format!("cp $F/twins.rs .; rustc --edition 2024 -O -g {flags} twins.rs");
    expect(&build(""), &["render [merged with twins::audit]"]);
    expect(&build("--cfg exported"), &["render"]);
    expect(&(build("--cfg exported") + "; rm twins.rs"), &[MARKED]);
}
