//! Names are right, from whatever source there is, and say so when there is none.

use crate::scratch::{CHAIN, SPLIT, Scratch, line_of};

/// Moves `chain`'s debug information to `chain.debug`, and strips it.
const DETACH: &str = "objcopy --only-keep-debug chain chain.debug; strip chain";

fn names_from(scratch: &Scratch, flags: &str) -> String {
    scratch.report(&format!("--view module --module chain {flags}"))["rows"][0]["names"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn expect_chain(script: &str) -> Scratch {
    let scratch = Scratch::after(&format!("{script}; sampler record -- ./chain"));
    scratch.stacks("").expect(&[CHAIN]);
    let top = &scratch.report("--view hotspot")["rows"][0];
    assert!(
        top["file"]
            .as_str()
            .is_some_and(|file| file.ends_with("/chain.c")),
        "{script}: {top}"
    );
    scratch
}

#[test]
fn each_caller_is_on_the_line_of_its_call() {
    let lines = expect_chain("build chain.c").report("--by line");
    for (function, text) in [
        ("core", "void core"),
        ("wrapper", "void wrapper"),
        ("middle", "void middle"),
        ("main", "int main"),
    ] {
        let row = lines["rows"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["function"] == function)
            .unwrap();
        assert_eq!(
            row["line"].to_string(),
            line_of("chain.c", text),
            "{function}"
        );
    }
    let scratch = Scratch::after("build tricky.c; sampler record -- ./tricky noreturn");
    let wanted = line_of("tricky.c", "void mode_noreturn");
    scratch
        .column("--by line", "line", "total_percent")
        .expect(&[(&wanted, 100.0)], 5.0);
}

#[test]
fn dwarf_in_its_common_forms() {
    for flags in [
        "-gdwarf-2",
        "-gdwarf-3",
        "-gdwarf-4",
        "-gdwarf-5",
        "-g1",
        "-gz",
        "-flto",
        "-gsplit-dwarf",
    ] {
        expect_chain(&format!("build chain.c {flags}"));
    }
}

#[test]
fn a_file_of_many_units_gives_the_same_names() {
    let units = "for i in $(seq 40); do echo \"int f$i(void) { return $i; }\" > u$i.c; done";
    expect_chain(&format!("{units}; build chain.c u*.c"));
}

#[test]
#[ignore = "needs clang, dwz, dwp and xz"]
fn dwarf_in_its_other_forms() {
    for script in [
        "CC=clang build chain.c",
        "CC=clang build chain.c -gline-tables-only -fuse-ld=lld -flto",
        "build chain.c -Wl,--compress-debug-sections=zstd",
        "build chain.c -Wl,--compress-debug-sections=zlib-gnu",
        "build chain.c -gsplit-dwarf -gdwarf-4; dwp -e chain; rm *.dwo",
        "build chain.c; cp chain twin; dwz -m common.debug chain twin",
    ] {
        expect_chain(script);
    }
    let mini = Scratch::after(&format!(
        "build chain.c; {DETACH}; strip -g chain.debug; xz chain.debug; objcopy --add-section .gnu_debugdata=chain.debug.xz chain
         sampler record -- ./chain"
    ));
    mini.stacks("").expect(&[";main;outer;middle;"]);
    assert_eq!(names_from(&mini, ""), "MiniDebugInfo");
}

#[test]
#[ignore = "needs a gcc older than 13"]
fn stabs_gives_lines() {
    let scratch =
        Scratch::after("cc -O2 -gstabs -I$F $F/split.c -o split; sampler record -- ./split 500");
    scratch.shares("").expect(&SPLIT, 5.0);
    scratch
        .column("--by line --module split", "line", "percent")
        .expect(&[(&line_of("split.c", "void half"), 50.0)], 5.0);
}

#[test]
fn a_debug_link_is_followed_unless_it_is_stale() {
    for flags in ["", "-Wl,--build-id=none"] {
        let scratch = expect_chain(&format!(
            "build chain.c {flags}; {DETACH}; objcopy --add-gnu-debuglink=chain.debug chain"
        ));
        assert!(names_from(&scratch, "").starts_with("DWARF, by debug link"));
        let said = scratch
            .ok(&format!(
                "build split.c {flags}; objcopy --only-keep-debug split chain.debug; sampler record -- ./chain"
            ))
            .stderr;
        assert!(said.contains("chain.debug is for another build"), "{said}");
        scratch.shares("").expect_no("half");
    }
}

#[test]
fn a_stripped_binary_is_named_later_and_elsewhere() {
    let scratch = Scratch::new();
    let said = scratch
        .ok(&format!(
            "build chain.c -Wl,--build-id; {DETACH}; sampler record -- ./chain; rm chain"
        ))
        .stderr;
    assert!(
        said.contains("without names (chain)") && said.contains("-g") && said.contains("--symbols"),
        "{said}"
    );
    assert!(names_from(&scratch, "").contains("stripped"));
    scratch.ok("mkdir -p right/deep wrong; mv chain.debug right/deep/any-name; build split.c; mv split wrong/chain");
    scratch.stacks("--symbols right").expect(&[CHAIN]);
    assert!(names_from(&scratch, "--symbols right").starts_with("DWARF, by --symbols"));
    assert!(
        scratch
            .ok("sampler report --symbols wrong")
            .stderr
            .contains("wrong/chain is for another build")
    );
    scratch.shares("--symbols wrong").expect_no("main");
}

#[test]
fn damage_costs_only_what_it_touches_and_is_told() {
    let scratch = Scratch::new();
    let said = scratch.ok("build chain.c; printf 'y\\n%.0s' {1..450} > junk; objcopy --update-section .debug_info=junk chain; sampler record -- ./chain").stderr;
    assert!(said.contains("chain: damaged DWARF"), "{said}");
    scratch.stacks("").expect(&[";main;outer;middle;"]);
    for (section, warning) in [
        (".debug_abbrev", "DWARF"),
        (".debug_line", "DWARF"),
        (".strtab", "ELF"),
    ] {
        let overwrite = format!(
            r"build chain.c; set -- $(readelf -SW chain | sed -n 's/.* \{section} //p')
              head -c $((0x$4)) /dev/zero | dd of=chain bs=1 seek=$((0x$3)) conv=notrunc; sampler record -- ./chain"
        );
        let said = scratch.ok(&overwrite).stderr;
        assert!(
            said.contains(&format!("chain: damaged {warning}")),
            "{section}: {said}"
        );
        scratch.stacks("").expect(&[";main;outer;middle;"]);
    }
}

#[test]
fn discarded_code_does_not_shadow_real_code() {
    for version in [4, 5] {
        let scratch = Scratch::after(&format!(
            "build discarded.c -gdwarf-{version} -ffunction-sections -Wl,--gc-sections; sampler record -- ./discarded"
        ));
        scratch.stacks("").expect(&[";main;busy;"]);
        scratch.shares("").expect_no("filler");
        scratch
            .column("--by line --module discarded", "line", "percent")
            .expect(&[(&line_of("discarded.c", "void busy"), 100.0)], 3.0);
    }
}

#[test]
fn namesakes_stay_apart_and_inlined_cpp_is_qualified() {
    for debug in ["-g", "-g0"] {
        let scratch = Scratch::after(&format!(
            "cp $F/namesakes.cc other.cc; c++ -O2 {debug} -I$F -c other.cc; c++ -O2 {debug} -DFIRST $F/namesakes.cc other.o -o namesakes
             sampler record -- ./namesakes"
        ));
        let report = scratch.report("--view hotspot");
        let count = |name: &str| {
            report["rows"]
                .as_array()
                .unwrap()
                .iter()
                .filter(|row| row["function"] == name)
                .count()
        };
        assert_eq!((count("work"), count("geometry::scale")), (2, 2), "{debug}");
        let inlined = (
            count("geometry::(anonymous namespace)::Shape::area"),
            count("main::{lambda}::operator()"),
        );
        assert_eq!(
            inlined,
            if debug == "-g" { (1, 2) } else { (0, 0) },
            "{report}"
        );
    }
}

#[test]
fn a_reused_address_belongs_to_the_library_that_was_there_and_hidden_code_to_no_neighbour() {
    let plugins = |flags| {
        format!(
            "for name in a b; do build plugin.c -shared -fPIC {flags}; mv plugin $name.so; done"
        )
    };
    let scratch = Scratch::after(&format!(
        "build tricky.c; {}; sampler record -- ./tricky plugins",
        plugins("-DNAME=in_$name")
    ));
    scratch
        .shares("")
        .expect(&[("in_a", 50.0), ("in_b", 50.0)], 6.0);
    scratch.ok(&format!(
        "{}; sampler record -- ./tricky plugins",
        plugins("-DNAME=hidden -s")
    ));
    let top = &scratch.report("--view hotspot --module a.so")["rows"][0];
    assert!(
        top["function"].as_str().unwrap().starts_with("a.so+0x")
            && top["percent"].as_f64().unwrap() > 95.0,
        "{top}"
    );
}

#[test]
fn the_top_row_of_a_rust_profile_is_the_users_code() {
    for flags in [
        "",
        "-Csymbol-mangling-version=v0",
        "-Csplit-debuginfo=packed",
    ] {
        let scratch = Scratch::after(&format!(
            "rustc -O -g {flags} $F/names.rs; sampler record -- ./names"
        ));
        let top = |flags| {
            scratch.report(flags)["rows"][0]["function"]
                .as_str()
                .unwrap()
                .to_owned()
        };
        assert!(
            top("--view hotspot").starts_with("names::crunch"),
            "{flags}: {}",
            top("--view hotspot")
        );
        let has_black_box = |flags| {
            scratch
                .shares(flags)
                .0
                .keys()
                .any(|name| name.starts_with("core::hint::black_box"))
        };
        assert!(
            has_black_box("--inline all") && !has_black_box(""),
            "{flags}"
        );
    }
}

#[test]
#[ignore = "needs glibc's debug file"]
fn libc_is_found_by_build_id_and_its_public_names_are_preferred() {
    let scratch = Scratch::after("build tricky.c; sampler record -- ./tricky qsort");
    let shares = scratch.shares("");
    assert!(
        shares.of("qsort_r") > 50.0 && shares.0.keys().all(|name| !name.starts_with("__GI_")),
        "{:?}",
        shares.0
    );
    assert!(
        scratch.report("--view module --module 'libc.*'")["rows"][0]["names"]
            .as_str()
            .unwrap()
            .contains("by build id")
    );
}

#[test]
#[ignore = "needs gfortran"]
fn fortran() {
    for flags in ["-g", ""] {
        let scratch = Scratch::after(&format!(
            "gfortran -O1 {flags} -fno-inline $F/solver.f90 -o solver; sampler record -- ./solver"
        ));
        scratch.stacks("").expect(&[if flags.is_empty() {
            ";solver::relax;"
        } else {
            ";run;solver::relax;"
        }]);
    }
}
