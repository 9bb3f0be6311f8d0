//! Hardware counters, through stand-ins: `fake_pmu.c` for the kernel's driver, and `skid.c` for
//! PEBS and IBS.

use serde_json::Value;

use crate::scratch::{SPLIT, Scratch};

/// `pmu MODE COMMAND...` runs sampler beside the stand-in.
const PMU: &str = r#"build fake_pmu.c -shared -fPIC; build split.c
    pmu() { rm -f pmu.log; FAKE_PMU=$1 LD_PRELOAD=$PWD/fake_pmu sampler "${@:2}"; }"#;

struct Opened {
    config: u64,
    precision: u64,
    stack: u64,
}

fn opened(scratch: &Scratch) -> Vec<Opened> {
    let parse = |line: &str| {
        let numbers: Vec<u64> = line
            .split(' ')
            .map(|number| number.parse().unwrap())
            .collect();
        Opened {
            config: numbers[1],
            precision: numbers[2],
            stack: numbers[3],
        }
    };
    std::fs::read_to_string(scratch.path("pmu.log"))
        .unwrap()
        .lines()
        .map(parse)
        .collect()
}

fn row<'a>(listing: &'a Value, field: &str, name: &str) -> &'a Value {
    listing["rows"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row[field] == name)
        .unwrap()
}

#[test]
fn precision_is_only_asked_for_by_the_user() {
    for (flags, precision) in [
        ("", 0),
        ("-e cache-misses", 0),
        ("-e cycles:pp", 2),
        ("-e cycles:P", 3),
    ] {
        let scratch = Scratch::after(&format!("{PMU}; pmu works record {flags} -- ./split 200"));
        assert!(
            opened(&scratch)
                .iter()
                .all(|event| event.precision == precision),
            "{flags}"
        );
    }
}

#[test]
fn the_second_default_event_costs_the_first_no_stack() {
    let stacks = |mode| {
        let scratch = Scratch::after(&format!(
            "{PMU}; pmu {mode} record --ring-size 512K -- ./split 500"
        ));
        let stack_of = |config| {
            opened(&scratch)
                .iter()
                .find(|event| event.config == config)
                .map(|event| event.stack)
        };
        (
            stack_of(0),
            stack_of(1),
            scratch.rows("--view hotspot")[0]["cpi"]
                .as_f64()
                .map(f64::round),
        )
    };
    assert_eq!(stacks("absent"), (Some(32 << 10), None, None));
    assert_eq!(stacks("works"), (Some(32 << 10), Some(8 << 10), Some(1.0)));
}

#[test]
fn counters_that_never_fire_are_not_trusted() {
    let scratch = Scratch::new();
    let said = scratch
        .ok(&format!("{PMU}; pmu silent record -- ./split 500"))
        .stderr;
    assert!(
        said.contains("never fire") && scratch.report("")["event"] == "cpu-clock",
        "{said}"
    );
    scratch.shares("").expect(&SPLIT, 7.0);
    scratch.fails(
        &format!("{PMU}; pmu silent record -e cache-misses -- true"),
        125,
        "never deliver a sample",
    );
    for (mode, works) in [("silent", false), ("works", true), ("apple", true)] {
        let ask = |command| scratch.json(&format!("{PMU}; pmu {mode} {command} --format json"));
        assert_eq!(
            row(&ask("events"), "event", "instructions")["supported"],
            works,
            "{mode}"
        );
        assert_eq!(
            row(&ask("doctor"), "check", "hardware counters")["ok"],
            works,
            "{mode}"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn what_only_happens_in_the_kernel_needs_the_kernel() {
    let scratch = Scratch::shared();
    for (user, is_supported) in [("nobody", false), ("", true)] {
        let listing = scratch.json(&format!("{user} sampler events --format json"));
        assert_eq!(
            ["context-switches", "cpu-migrations"]
                .map(|name| &row(&listing, "event", name)["supported"]),
            [is_supported; 2]
        );
    }
    scratch.fails(
        "nobody sampler record -e cs -- true",
        125,
        "perf_event_paranoid=1",
    );
    scratch.fails("sampler record -e cs:u -- true", 125, "drop the :u");
    let doctor = scratch
        .json("prlimit --memlock=$(($(nproc --all) * 524288)) setpriv --reuid=65534 sampler doctor --format json");
    assert!(
        row(&doctor, "check", "locked memory")["detail"]
            .as_str()
            .unwrap()
            .contains("only 32.0 KiB"),
        "{doctor}"
    );
}

#[test]
#[ignore = "needs root and two CPUs"]
fn an_event_that_one_type_of_core_lacks_is_recorded_on_the_other() {
    let scratch = Scratch::after(&format!(
        r#"{PMU}; mkdir -p devices/cpu_{{core,atom}}
        echo 4 > devices/cpu_core/type; echo 0 > devices/cpu_core/cpus; echo 10 > devices/cpu_atom/type; echo 1 > devices/cpu_atom/cpus
        export -f pmu; unshare --mount bash -ec 'mount --bind devices /sys/bus/event_source/devices
            pmu hybrid record -e L1-dcache-load-misses,cycles -- sh -c "taskset -c 0 ./split 200; taskset -c 1 ./split 200"'"#
    ));
    let cpus = |event| {
        Vec::from_iter(
            scratch
                .column(&format!("--view cpu -e {event}"), "cpu", "samples")
                .0
                .into_values()
                .map(|count| count > 100.0),
        )
    };
    assert_eq!(
        (cpus("L1-dcache-load-misses"), cpus("cycles")),
        (vec![true, false], vec![true, true])
    );
    assert!(
        scratch
            .ok("sampler report")
            .stderr
            .contains("L1-dcache-load-misses isn't counted on CPU 1")
    );
}

#[test]
#[ignore = "needs root and two CPUs"]
fn a_cpu_that_comes_online_is_reported() {
    let scratch = Scratch::after(
        "echo 0 > online; unshare --mount bash -ec 'mount --bind online /sys/devices/system/cpu/online
         sampler record -o steady -- true; sampler record -- sh -c \"echo 0-1 > online\"'",
    );
    assert!(
        scratch
            .ok("sampler report")
            .stderr
            .contains("CPU 1 came online")
    );
    assert!(
        !scratch
            .ok("sampler report -i steady")
            .stderr
            .contains("online")
    );
}

/// Each sample's frames, from the root, in the order in which they were taken.
#[cfg(target_arch = "x86_64")]
fn in_time_order(scratch: &Scratch, input: &str) -> Vec<String> {
    let document = scratch.json(&format!(
        "sampler export --format speedscope --inline none -i {input} -o -"
    ));
    let name = |frame: &Value| {
        document["shared"]["frames"][frame.as_u64().unwrap() as usize]["name"]
            .as_str()
            .unwrap()
    };
    let stacks = document["profiles"][0]["samples"]
        .as_array()
        .unwrap()
        .iter();
    stacks
        .map(|stack| {
            stack
                .as_array()
                .unwrap()
                .iter()
                .map(name)
                .collect::<Vec<_>>()
                .join(";")
        })
        .collect()
}

#[test]
#[cfg(target_arch = "x86_64")]
fn no_stack_that_skid_has_falsified_passes_for_whole() {
    for steps in [2, 10] {
        let scratch = Scratch::after(&format!(
            "build skid.c; build chatter.c; ./skid {steps} dwarf ./chatter"
        ));
        let [truth, skid] = ["truth.data", "skid.data"].map(|input| in_time_order(&scratch, input));
        assert!(truth.len() == 1000 && truth.iter().all(|stack| stack.starts_with("_start;")));
        assert_eq!(skid.len(), truth.len());
        let unmarked: Vec<_> = std::iter::zip(&truth, &skid)
            .filter(|(_, got)| !got.starts_with("[cut: precise event]"))
            .collect();
        assert!(
            (100..1000).contains(&unmarked.len()),
            "{} are unmarked",
            unmarked.len()
        );
        assert_eq!(unmarked.iter().find(|(wanted, got)| wanted != got), None);
        assert!(
            scratch
                .ok("sampler report -i skid.data")
                .stderr
                .contains("precision")
        );
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_chain_of_frame_pointers_is_not_cut_where_skid_crossed_a_call() {
    let scratch = Scratch::after(
        "build skid.c; build chatter.c -O0 -fno-omit-frame-pointer; ./skid 10 fp ./chatter",
    );
    let stacks = in_time_order(&scratch, "skid.data");
    let in_main = stacks
        .iter()
        .filter(|stack| stack.contains(";main;"))
        .count();
    assert!(
        stacks.len() == 1000 && in_main > 500,
        "{in_main} of {} are under main",
        stacks.len()
    );
    let calls = [
        "main;left",
        "left;left_leaf",
        "left;pointed",
        "main;right",
        "right;right_leaf",
        "right;nested",
        "nested;nested",
    ];
    let is_possible = |stack: &&String| {
        let frames: Vec<_> = stack
            .split(';')
            .skip_while(|&frame| frame != "main")
            .collect();
        frames.windows(2).all(|pair| {
            calls.contains(&&*pair.join(";"))
                || pair.iter().any(|frame| frame.starts_with("[caller"))
        })
    };
    assert_eq!(stacks.iter().find(|stack| !is_possible(stack)), None);
    let cut = stacks
        .iter()
        .filter(|stack| stack.starts_with("[cut"))
        .count();
    // An interrupt in the first or last instructions of one of main's callees cuts a chain, with
    // skid or without.
    assert!(cut < 80, "{cut} of {} are cut", stacks.len());
}
