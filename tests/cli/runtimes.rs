//! Code that is generated at run time, and languages with a runtime of their own.

use crate::scratch::Scratch;

fn generated(how: &str) -> Scratch {
    Scratch::after(&format!(
        "build generated.c; sampler record -- ./generated {how} > pid; rm -f /tmp/perf-$(cat pid).map"
    ))
}

#[test]
fn a_map_or_a_dump_names_code_as_of_each_sample() {
    // A map has no times, so samples from just before a change may get the new name.
    for (how, within) in [("dump", 4.0), ("map", 20.0), ("open-ended", 20.0)] {
        let scratch = generated(how);
        scratch
            .shares("")
            .expect(&[("first", 50.0), ("second", 50.0)], within);
        scratch.stacks("").expect(&[";main;run;"]);
        assert!(
            scratch.report("")["quality"]["stacks"]["recovered"]
                .as_u64()
                .unwrap()
                > 400,
            "a frame pointer is an inference"
        );
    }
}

#[test]
fn half_a_line_of_a_map_gives_no_name() {
    let scratch = generated("halting");
    scratch.shares("").expect(&[("first", 100.0)], 8.0);
    scratch.ok(
        "rm ready; trap 'touch stop' EXIT; HOLD=1 ./generated halting & until_true 'test -e ready'
         sampler record --pid $! --max-samples 200; touch stop; wait $!; rm /tmp/perf-$!.map",
    );
    scratch
        .shares("")
        .expect(&[("[unnamed generated code]", 100.0)], 8.0);
}

#[test]
fn a_map_that_is_a_link_is_not_read() {
    let scratch = generated("link");
    scratch
        .shares("")
        .expect(&[("[unnamed generated code]", 100.0)], 8.0);
    assert!(scratch.ok("sampler report").stderr.contains("perf map"));
}

#[test]
#[ignore = "needs Java 17"]
fn java_needs_no_flags_and_says_what_it_adds() {
    let scratch = Scratch::new();
    let said = scratch
        .ok("javac -d . $F/Hot.java; sampler record -- java -cp . Hot")
        .stderr;
    assert!(
        said.contains("adding -XX:") && said.contains("--java-options never"),
        "{said}"
    );
    let stacks = scratch.stacks("");
    assert!(
        stacks.share(|stack| stack.contains(";JavaCalls::call_helper;")
            && stack.contains(";Hot.grind;")
            && !stack.contains("[cut"))
            > 50.0
    );
    scratch.ok("sampler record --duration 1s --kill -- java -cp . Hot");
    assert!(scratch.shares("").of("Hot.grind") > 0.0);
    for (flags, is_set) in [("", true), ("--java-options never", false)] {
        let said = scratch
            .ok(&format!("sampler record {flags} -- java -version"))
            .stderr;
        assert_eq!(said.contains("JAVA_TOOL_OPTIONS"), is_set, "{said}");
    }
}

#[test]
#[ignore = "needs Node"]
fn node_through_a_map_or_a_dump() {
    for flag in ["--perf-basic-prof", "--perf-prof"] {
        let stacks = Scratch::after(&format!("sampler record -- node {flag} $F/hot.js")).stacks("");
        assert!(
            stacks.share(|stack| stack.contains(";node::Start;") && stack.contains(";grind;"))
                > 50.0,
            "{flag}"
        );
    }
}

#[test]
#[ignore = "needs Node"]
fn stacks_pass_from_nodes_own_functions_back_into_javascript() {
    let stacks = Scratch::after(r#"sampler record -- node -e "$(cat $F/hot.js)""#).stacks("");
    assert!(stacks.share(|stack| stack.contains("[cut")) < 10.0);
}

#[test]
#[ignore = "needs python3.12"]
fn python_functions_appear_among_the_interpreters() {
    let stacks =
        Scratch::after("sampler record -- python3.12 -X perf $F/interpreter.py 2").stacks("");
    assert!(
        stacks.share(|stack| stack.contains(";Py_BytesMain;")
            && stack.contains(";py::<module> [interpreter.py];")
            && stack.contains(";py::dump;"))
            > 10.0
    );
    assert!(stacks.share(|stack| stack.contains("[cut")) < 2.0);
}

#[test]
#[ignore = "needs python3.12"]
fn a_fork_keeps_the_names_of_its_parents_generated_code() {
    let script = r"printf 'import os\ndef before():\n    os.wait() if os.fork() else sum(range(30_000_000))\nbefore()' > forks.py
        sampler record -- python3.12 -X perf forks.py";
    let stacks = Scratch::after(script).stacks("--focus builtin_sum");
    stacks.expect(&[";Py_BytesMain;", ";py::<module>", ";py::before;"]);
}

#[test]
#[ignore = "needs Go"]
fn go_with_or_without_symbols() {
    for flags in ["", "-ldflags='-s -w'", "-buildmode=pie"] {
        let scratch = Scratch::after(&format!(
            "go build {flags} -o garbage $F/garbage.go; sampler record -- ./garbage"
        ));
        let stacks = scratch.stacks("");
        assert!(
            stacks.share(|stack| stack.contains(";runtime.goexit;main.main.func1;main.churn;"))
                > 30.0,
            "{flags}"
        );
        assert!(
            stacks.share(|stack| stack.contains("[cut")) < 2.0,
            "{flags}"
        );
        assert!(
            stacks.share(|stack| stack.contains(";main.cold;main.churn;")) > 0.0,
            "{flags}"
        );
        let lines = scratch.report("--by line --focus main.churn");
        assert!(
            lines["rows"]
                .as_array()
                .unwrap()
                .iter()
                .any(|row| row["function"] == "main.churn" && row["line"] == 14),
            "{flags}"
        );
    }
}
