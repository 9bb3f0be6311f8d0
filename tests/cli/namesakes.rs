//! Different code under one name stays apart in every output, can be picked by what is shown, and
//! is paired rightly by `diff`.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::scratch::{Column, Scratch, line_of};

/// The name that people see.
fn label(row: &Value) -> String {
    let part = |field: &str| row[field].as_str().unwrap_or_default().to_owned();
    part("function") + &part("detail")
}

/// Each label's share with its callees. No two rows of a module have the same.
fn shares(scratch: &Scratch, flags: &str) -> Column {
    let (mut shares, mut seen) = (BTreeMap::new(), Vec::new());
    for row in scratch.rows(&format!("--view hotspot {flags}")) {
        let key = (label(&row), row["module"].clone());
        assert!(!seen.contains(&key), "{key:?} has two rows");
        *shares.entry(label(&row)).or_default() += row["total_percent"].as_f64().unwrap();
        seen.push(key);
    }
    Column(shares)
}

/// The two have about these shares in tables and folded stacks, and each can be picked.
#[track_caller]
fn expect_apart(scratch: &Scratch, wanted: [(&str, f64); 2]) {
    shares(scratch, "").expect(&wanted, 10.0);
    let stacks = scratch.stacks("");
    for (name, share) in wanted {
        let folded = stacks.share(|stack| stack.contains(&format!(";{name};")));
        assert!((folded - share).abs() < 10.0, "{name}: {folded}");
        let focused = shares(scratch, &format!("--focus '{name}'"));
        assert!(focused.of(name) > 99.9, "{name}: {:?}", focused.0);
    }
}

fn alike(script: &str, mode: &str) -> Scratch {
    Scratch::after(&format!(
        "{script}; sampler record -- ./alike {mode} 300 100"
    ))
}

/// `name` at the line of `alike.cc` that has `text`.
fn at(name: &str, text: &str) -> String {
    format!("{name} [alike.cc:{}]", line_of("alike.cc", text))
}

#[test]
fn overloads_have_their_parameters_in_every_output() {
    let scratch = alike("CC=c++ build alike.cc", "overloads");
    let wanted = [("put(char*)", 75.0), ("put(char**)", 25.0)];
    expect_apart(&scratch, wanted);
    scratch.shares("").expect(&[("put", 100.0)], 10.0);
    for command in [
        "report --view hotspot",
        "report --view tree",
        "report --view call-site",
        "flamegraph -o -",
        "export --format speedscope -o -",
        "export --format firefox -o - | gzip -cdf",
        "export --format pprof -o - | gzip -cd",
    ] {
        let output = scratch.ok(&format!("sampler {command}")).stdout;
        assert!(
            wanted.iter().all(|(name, _)| output.contains(name)),
            "{command}"
        );
    }
    let annotated = scratch.json("sampler annotate --format json 'put(char**)'");
    assert_eq!(label(&annotated), "put(char**)");
    let hidden = shares(&scratch, "--hide 'put(char*)'");
    assert!(hidden.or_zero("put(char*)") == 0.0 && hidden.of("put(char**)") > 15.0);
}

#[test]
fn a_function_without_namesakes_is_shown_bare_and_still_answers_to_its_parameters() {
    let scratch =
        Scratch::after("CC=c++ build alike.cc; sampler record -- ./alike overloads 200 0");
    for flags in ["", "--focus 'put(char*)'", "--focus 'put [alike.cc]'"] {
        shares(&scratch, flags).expect(&[("put", 100.0)], 10.0);
    }
    let said = scratch.ok("sampler report --focus 'put(char**)'").stderr;
    assert!(said.contains("matches nothing"), "{said}");
}

#[test]
fn const_and_static_overloads_stay_apart_with_or_without_debug_information() {
    for debug in ["-g", "-g0"] {
        let scratch = alike(&format!("CC=c++ build alike.cc {debug}"), "constness");
        expect_apart(
            &scratch,
            [("Box::get(int)", 75.0), ("Box::get(int) const", 25.0)],
        );
        scratch.ok("sampler record -- ./alike statics 300 100");
        expect_apart(&scratch, [("hidden(int)", 75.0), ("hidden(long)", 25.0)]);
    }
}

#[test]
fn statics_have_their_file_with_or_without_debug_information() {
    for debug in ["-g", "-g0"] {
        let scratch = Scratch::after(&format!(
            "cp $F/namesakes.cc other.cc; CC=c++ build namesakes.cc {debug} -c; mv namesakes o.o
             c++ -O2 {debug} -I$F -DFIRST other.cc o.o -o app; sampler record -- ./app"
        ));
        expect_apart(
            &scratch,
            [("work [namesakes.cc]", 14.3), ("work [other.cc]", 14.3)],
        );
    }
}

#[test]
fn inlined_lambdas_have_their_lines() {
    for (debug, scope) in [("-g", "lambdas::{lambda}::"), ("-g1", "")] {
        let scratch = alike(&format!("CC=g++ build alike.cc {debug}"), "lambdas");
        let name = format!("{scope}operator()");
        expect_apart(
            &scratch,
            [
                (&at(&name, "auto one"), 75.0),
                (&at(&name, "auto two"), 25.0),
            ],
        );
        scratch.ok("sampler record -- ./alike generic 300 100");
        let name = format!("{}operator()<int>", scope.replace("lambdas", "generic"));
        expect_apart(
            &scratch,
            [
                (&at(&name, "auto early"), 75.0),
                (&at(&name, "auto later"), 25.0),
            ],
        );
    }
}

#[test]
#[ignore = "needs clang"]
fn line_tables_are_enough_to_tell_inlined_functions_apart() {
    let scratch = alike("CC=clang++ build alike.cc -g0 -gline-tables-only", "shapes");
    let line: u32 = line_of("alike.cc", "void area").parse().unwrap();
    let [circle, square] = [line, line + 3].map(|line| format!("area [alike.cc:{line}]"));
    expect_apart(&scratch, [(&circle, 75.0), (&square, 25.0)]);
    scratch.ok("sampler record -- ./alike overloads 300 100");
    expect_apart(&scratch, [("put(char*)", 75.0), ("put(char**)", 25.0)]);
}

#[test]
#[ignore = "needs clang"]
fn line_tables_do_not_split_a_function_that_is_inlined_twice_and_also_called() {
    let scratch = Scratch::after(
        r#"printf '#include "burn.h"\nstatic inline __attribute__((always_inline)) void shared(int ms) {\nif (ms > 99) sink++;\nBURN(ms);\n}\n' > shared.h
           printf '#include "shared.h"\nvoid (*volatile whole)(int) = shared;\nvoid other(void) { shared(90); whole(100); }\n' > b.c
           printf '#include "shared.h"\nvoid other(void);\nint main(void) { shared(200); other(); }\n' > a.c
           clang -O2 -gline-tables-only -I$F a.c b.c -o app; sampler record -- ./app"#,
    );
    shares(&scratch, "").expect(&[("shared", 100.0)], 10.0);
}

#[test]
fn rust_closures_on_one_line_stay_apart() {
    for debug in ["0", "line-tables-only", "2"] {
        let scratch = Scratch::after(&format!(
            "rustc -O -Cdebuginfo={debug} $F/closures.rs; sampler record -- ./closures 300 100"
        ));
        let rows = scratch.rows("--view hotspot --inline none");
        let [first, second] = [0, 1].map(|at| label(&rows[at]));
        assert!(
            first.contains("main::{") && second.contains("main::{"),
            "{first}, {second}"
        );
        assert_ne!(first, second);
    }
}

#[test]
fn rusts_methods_stay_apart_with_line_tables_and_its_copies_of_a_function_stay_together() {
    let scratch = Scratch::after(
        "rustc -O -Cdebuginfo=line-tables-only $F/methods.rs; sampler record -- ./methods",
    );
    let own = shares(&scratch, "");
    for owner in ["impl Circle", "impl Square"] {
        let line: u32 = line_of("methods.rs", owner).parse().unwrap();
        let is_its =
            |name: &&String| (line..line + 9).any(|it| **name == format!("area [methods.rs:{it}]"));
        assert_eq!(own.0.keys().filter(is_its).count(), 1, "{:?}", own.0);
    }
    scratch.ok(
        "rustc -Copt-level=s -Cincremental=units $F/methods.rs; sampler record -- ./methods
         [ $(nm methods | grep -c 7methods6shared) = 2 ]",
    );
    assert!(shares(&scratch, "").of("methods::shared") > 10.0);
}

#[test]
fn callers_keeps_the_namesakes_of_two_libraries_apart() {
    let scratch = Scratch::after(
        r#"for name in a b; do
             printf '#include "burn.h"\nstatic KEEP void work(int ms) { BURN(ms); }\nvoid in_%s(int ms) { work(ms); sink++; }' $name > $name.c
             cc -O2 -g -I$F -shared -fPIC $name.c -o lib$name.so
           done
           echo 'void in_a(int), in_b(int); int main(void) { in_a(300); in_b(100); return 0; }' > app.c
           cc app.c -L. -la -lb -Wl,-rpath,$PWD -o app; sampler record -- ./app"#,
    );
    let callers = |function: &str| {
        let rows = scratch.rows(&format!("--view callers --function '{function}'"));
        let callers = rows.iter().filter(|row| row["role"] == "caller");
        let text = |row: &Value| format!("{} of {}", label(row), row["of"]);
        callers.map(text).collect::<Vec<_>>()
    };
    assert_eq!(
        callers("work"),
        [r#"in_a of "work [liba.so]""#, r#"in_b of "work [libb.so]""#]
    );
    assert_eq!(callers("work [libb.so]"), ["in_b of null"]);
    for (flags, what) in [("", "one after the other"), ("--function main", "added up")] {
        let command = format!("sampler report --view callers --function work {flags}");
        let said = scratch.ok(&command).stderr;
        assert!(
            said.contains("2 namesakes") && said.contains(what),
            "{said}"
        );
    }
}

/// `names` are those of the two regions of `solve`, and of the task in `spawn`.
fn expect_regions(build: &str, names: [&str; 3]) {
    let scratch = Scratch::after(&format!(
        "{build} -fopenmp; OMP_WAIT_POLICY=passive KMP_BLOCKTIME=0 sampler record -- ./regions"
    ));
    let [first, second, task] = [0, 1, 2].map(|at| {
        let line = line_of("regions.c", ["first", "second", "omp task"][at]);
        match build.ends_with("-g0") {
            true => format!("{} [OpenMP #{}]", names[at], at + 1),
            false => format!("{} [OpenMP regions.c:{line}]", names[at]),
        }
    });
    expect_apart(&scratch, [(&first, 60.0), (&second, 20.0)]);
    if !build.ends_with("-g0") {
        shares(&scratch, "").expect(&[(&task, 20.0)], 10.0);
    }
    shares(&scratch, "--focus solve").expect(&[(&first, 75.0), (&second, 25.0)], 10.0);
}

#[test]
fn gccs_openmp_regions_have_their_lines() {
    let in_c = ["solve._omp_fn.0", "solve._omp_fn.1", "spawn._omp_fn.1"];
    expect_regions("CC=gcc build regions.c", in_c);
    for debug in ["-g", "-g0"] {
        expect_regions(
            &format!("CC=g++ build regions.c {debug}"),
            ["solve", "solve", "spawn"],
        );
    }
}

#[test]
#[ignore = "needs clang and libomp"]
fn clangs_openmp_regions_have_their_functions_name() {
    for flags in [
        "-g",
        "-O0",
        "-fno-pie -no-pie",
        "-g0 -gline-tables-only",
        "-g0",
    ] {
        let build = format!("CC='clang++ -x c++' build regions.c {flags}");
        expect_regions(&build, ["solve", "solve", "spawn"]);
    }
}

/// Records `alike` in two folders. In the new one, every line is one further down.
fn before_and_after(flags: &str, old: &str, new: &str) -> Scratch {
    Scratch::after(&format!(
        "mkdir old new; cp $F/alike.cc old; (echo; cat $F/alike.cc) > new/alike.cc
         for side in old new; do g++ -O2 {flags} -I$F $side/alike.cc -o $side/alike; done
         sampler record -o old.data -- old/alike {old}; sampler record -o new.data -- new/alike {new}"
    ))
}

/// The old and the new milliseconds of the row `name`, to the nearest hundred.
#[track_caller]
fn change(diff: &Value, name: &str) -> [u64; 2] {
    let mut rows = diff["rows"].as_array().unwrap().iter();
    let row = rows.find(|row| label(row) == name);
    hundreds(row.unwrap_or_else(|| panic!("no {name} in {diff}")))
}

fn hundreds(row: &Value) -> [u64; 2] {
    ["old_weight", "new_weight"].map(|it| (row[it].as_f64().unwrap() / 1e8).round() as u64 * 100)
}

const DIFF: &str = "sampler diff old.data new.data --format json";

#[test]
fn diff_pairs_overloads_that_only_one_side_has_both_of() {
    let diff = before_and_after("-g", "overloads 0 100", "overloads 200 100").json(DIFF);
    assert_eq!(change(&diff, "put(char*)"), [0, 200]);
    assert_eq!(change(&diff, "put(char**)"), [100, 100]);
}

#[test]
fn diff_pairs_a_lambda_whose_old_line_is_now_anothers() {
    for (debug, scope) in [("-g", "lambdas::{lambda}::"), ("-g1", "")] {
        let scratch = before_and_after(debug, "lambdas 100 200", "lambdas 300 200");
        let line: u32 = line_of("alike.cc", "auto one").parse().unwrap();
        let [one, two] = [1, 2].map(|down| format!("{scope}operator() [alike.cc:{}]", line + down));
        for flag in ["--function", "--focus"] {
            let diff = scratch.json(&format!("{DIFF} {flag} '{one}'"));
            let whole = if flag == "--focus" {
                "total"
            } else {
                "function"
            };
            assert_eq!(hundreds(&diff[whole]), [100, 300], "{flag}");
        }
        let diff = scratch.json(DIFF);
        assert_eq!(
            [change(&diff, &one), change(&diff, &two)],
            [[100, 300], [200, 200]]
        );
    }
}

#[test]
fn diff_adds_up_the_namesakes_that_it_cannot_pair() {
    let diff = before_and_after("-g", "lambdas 0 100", "lambdas 200 100").json(DIFF);
    let together = "lambdas::{lambda}::operator() [namesakes together]";
    assert_eq!(change(&diff, together), [100, 300]);
}

#[test]
fn diff_knows_a_library_that_each_run_unpacks_under_another_name() {
    let scratch = Scratch::after(
        r#"printf '#include "burn.h"\nvoid work(void) { BURN(200); }' | cc -O2 -I$F -xc -shared -fPIC - -o lib.so
           echo 'void work(void); int main(void) { work(); return 0; }' > app.c
           for run in old new; do
             cp lib.so lib$run.so; cc app.c $PWD/lib$run.so -o app; sampler record -o $run.data -- ./app
           done"#,
    );
    assert_eq!(change(&scratch.json(DIFF), "work"), [200, 200]);
}

#[test]
fn diff_sees_through_the_names_that_a_runtime_makes_up() {
    let scratch = Scratch::after(
        r#"for run in 'old 14/0x00007f3c44000a08' 'new 9/0x00007fa1b8001218'; do
             set -- $run
             sed 's|zx late|zx void App$$Lambda$'$2'.run()|' $F/generated.c | sed 's/(2000)/(200)/' > $1.c
             cc -O2 -I$F $1.c -o $1; sampler record -o $1.data -- ./$1 late > pid; rm /tmp/perf-$(cat pid).map
           done"#,
    );
    let diff = scratch.json(DIFF);
    assert_eq!(change(&diff, "App$$Lambda$*/0x*.run"), [200, 200]);
    let shares = scratch.shares("-i old.data");
    assert!(shares.of("App$$Lambda$14/0x00007f3c44000a08.run") > 80.0);
}
