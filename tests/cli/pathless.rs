//! Code keeps its names and callers when its file has no path, is inside another, or no longer
//! backs it.

use crate::scratch::Scratch;

const ENGINES: [&str; 2] = ["perf", "timer"];
const NO_ID: &str = "-Wl,--build-id=none";
/// The code shares a segment with the header, as on Arm and from older linkers.
const CODE_FIRST: &str = "-Wl,-z,noseparate-code";

/// Root can open any mapped file. What follows `$plain` runs without that privilege.
const PLAIN: &str = "plain=; [ $UID != 0 ] || plain='setpriv --bounding-set=-all --inh-caps=-all'";

/// With `a.so` and `b.so`, which only differ in the name of a function.
fn built(flags: &str) -> Scratch {
    Scratch::after(&format!(
        "build landlord.c -ldl; for name in a b; do
             build lodger.c -shared -fPIC -Wl,-Bsymbolic,-e,entry,--build-id -DNAME=in_$name {flags}
             mv lodger $name.so
         done"
    ))
}

/// Each library runs for `ms`. Gives what the recorder said.
fn launch(scratch: &Scratch, flags: &str, arguments: &str, ms: u32) -> String {
    println!("launching with {flags}: {arguments}");
    let script =
        format!("{PLAIN}; MS={ms} $plain sampler record {flags} -- ./landlord {arguments}");
    scratch.ok(&script).stderr
}

fn attach(scratch: &Scratch, engine: &str, how: &str) -> String {
    println!("attaching with {engine}: {how}");
    let script = format!(
        "{PLAIN}; rm -f ready stop; trap 'touch stop' EXIT
         HOLD=1 MS=10 $plain ./landlord {how} ./a.so & until_true 'test -e ready'
         $plain sampler record --engine {engine} --pid $! --max-samples 200; touch stop; wait $!"
    );
    scratch.ok(&script).stderr
}

/// Checks a recording from each engine, launched and attached.
fn each_way(scratch: &Scratch, how: &str, check: impl Fn()) {
    for engine in ENGINES {
        let flags = format!("--engine {engine} --max-samples 200 --kill");
        launch(scratch, &flags, &format!("{how} ./a.so"), 60_000);
        check();
        attach(scratch, engine, how);
        check();
    }
}

#[track_caller]
fn expect_names(scratch: &Scratch, names: &[&str]) {
    let stacks = scratch.stacks("");
    let is_whole = |stack: &str| stack.contains(";main;") && !stack.contains("[cut");
    let callers = stacks.share(|stack| is_whole(stack) && stack.contains(";run;entry;"));
    assert!(callers > 80.0, "{callers}% of {:#?}", stacks.0);
    for name in names {
        let share = stacks.share(|stack| stack.contains(&format!(";entry;{name};")));
        assert!(share > 10.0, "{name} has {share}% of {:#?}", stacks.0);
    }
}

#[test]
fn a_file_that_is_still_open_or_was_renamed_gives_all_its_names() {
    let scratch = built("");
    for how in ["unlinked-open", "memfd-open", "renamed"] {
        each_way(&scratch, how, || {
            expect_names(&scratch, &["in_a", "hidden"])
        });
    }
}

#[test]
fn memory_gives_the_exports_and_the_callers() {
    for (flags, how) in [
        ("", "unlinked"),
        (NO_ID, "memfd"),
        (&format!("{CODE_FIRST},--hash-style=sysv"), "memfd"),
    ] {
        let scratch = built(flags);
        each_way(&scratch, how, || expect_names(&scratch, &["in_a"]));
    }
}

#[test]
fn what_memory_lacks_is_explained_and_can_be_supplied() {
    let scratch = built("");
    let said = attach(&scratch, "perf", "unlinked");
    assert!(
        said.contains("without names (copy.so); its file was gone") && said.contains("--symbols"),
        "{said}"
    );
    let names = &scratch.rows("--view module --module copy.so")[0]["names"];
    assert_eq!(names, "exports only: read from memory");
    let stacks = scratch.stacks("");
    assert!(stacks.share(|stack| stack.contains(";entry;copy.so+0x")) > 25.0);
    assert!(scratch.shares("--symbols .").of("hidden") > 25.0);
}

#[test]
fn a_program_in_a_memfd_has_its_names() {
    let scratch = built("");
    for engine in ENGINES {
        let flags = format!("--engine {engine} --max-samples 200 --kill");
        launch(&scratch, &flags, "exec ./landlord plain ./a.so", 60_000);
        expect_names(&scratch, &["hidden"]);
        let modules = scratch.column("--view module", "module", "total_percent");
        assert!(modules.of("memfd:program") > 80.0);
    }
}

#[test]
fn libraries_of_one_name_inode_and_address_keep_their_own_names() {
    for flags in ["", NO_ID] {
        let scratch = built(flags);
        for (engine, how) in ENGINES
            .iter()
            .flat_map(|it| [(it, "unlinked"), (it, "memfd")])
        {
            let arguments = format!("{how} ./a.so ./b.so ./b.so");
            launch(&scratch, &format!("--engine {engine}"), &arguments, 600);
            let shares = scratch.shares("");
            let ratio = shares.of("in_b") / shares.of("in_a");
            assert!((1.0..5.0).contains(&ratio), "{flags}: {:?}", shares.0);
        }
    }
}

#[test]
fn a_memfd_that_is_rewritten_does_not_rename_what_ran_before() {
    for flags in ["", NO_ID] {
        let scratch = built(flags);
        for engine in ENGINES {
            launch(
                &scratch,
                &format!("--engine {engine}"),
                "rewritten ./a.so ./b.so",
                800,
            );
            let share = scratch.shares("").of("in_b");
            assert!((12.0..38.0).contains(&share), "{flags}: {share}");
        }
    }
}

#[test]
fn moved_code_keeps_its_module() {
    for (flags, ways) in [
        ("", &["mremap", "mmap", "rwx", "shared", "self"][..]),
        (CODE_FIRST, &["mmap"]),
    ] {
        let scratch = built(flags);
        for how in ways {
            each_way(&scratch, how, || {
                expect_names(&scratch, &["in_a", "hidden"])
            });
        }
    }
}

#[test]
fn a_moved_function_that_was_changed_loses_its_name_and_no_other_does() {
    let scratch = built("");
    each_way(&scratch, "altered", || {
        let shares = scratch.shares("");
        assert!(shares.of("hidden") > 10.0 && shares.of("[unnamed generated code]") > 10.0);
        shares.expect_no("in_a");
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn moved_code_whose_calls_are_counted_keeps_its_module() {
    let scratch = built("");
    launch(&scratch, "--calls", "mmap ./a.so", 300);
    expect_names(&scratch, &["in_a", "hidden"]);
}

#[test]
#[ignore = "needs Node"]
fn node_on_huge_pages() {
    let scratch = Scratch::after("sampler record -- node --use-largepages=on $F/hot.js");
    assert!(scratch.shares("").of("node::Start") > 50.0);
}

#[test]
fn libraries_in_an_archive_are_modules_of_their_own() {
    let scratch = built("");
    for how in ["zip", "zip-whole", "appended"] {
        each_way(&scratch, how, || {
            expect_names(&scratch, &["in_a", "hidden"])
        });
    }
    each_way(&scratch, "zip-gone", || expect_names(&scratch, &["in_a"]));
    for how in ["zip-whole", "zip"] {
        launch(&scratch, "", &format!("{how} ./a.so ./b.so"), 300);
        expect_names(&scratch, &["in_a", "in_b"]);
    }
    let module = &scratch.rows("--view module --module b.so")[0];
    assert!(module["path"].as_str().unwrap().ends_with("/app.zip!/b.so"));
    let said = scratch.ok("sampler annotate --asm in_b").stderr;
    assert!(!said.contains("no disassembly"), "{said}");
}

#[test]
fn copies_are_let_go_of_even_if_their_addresses_are_never_used_again() {
    let scratch = Scratch::after(
        "build landlord.c -ldl; echo 'const char ballast[900000] = {1};' > ballast.c
         build lodger.c ballast.c -shared -fPIC -g0 -Wl,--build-id=none -DNAME=in_a",
    );
    let script = format!(
        "{PLAIN}; SAMPLER_LOG=debug SPREAD=1 MS=10 $plain sampler record -- ./landlord memfd $(yes ./lodger | head -n 200)"
    );
    let (mut open, mut most, mut all) = (0, 0, 0);
    for line in scratch.ok(&script).stderr.lines() {
        let is_opened = line.ends_with("mapped /memfd:copy.so");
        open += i32::from(is_opened) - i32::from(line.ends_with("closing /memfd:copy.so"));
        (most, all) = (most.max(open), all + i32::from(is_opened));
    }
    assert!(all > 50 && most < 60, "{most} of {all} were open at once");
}
