//! How many threads were busy. One that is ready to run counts, so the answers hold on a crowded
//! machine, if the times are taken as shares.

use crate::scratch::{Fields, Scratch};

#[test]
fn the_serial_stretches_have_their_own_hotspots() {
    let scratch = Scratch::after("build team.c");
    for engine in ["auto", "timer"] {
        scratch.ok(&format!(
            "sampler record -q --wall --engine {engine} -- ./team"
        ));
        let elapsed = scratch.column("--view parallelism", "threads", "elapsed");
        assert!(
            elapsed.of("1") > 3.5e8 && elapsed.of("2") > 2.8e8 && elapsed.or_zero("0") < 5e7,
            "{:?}",
            elapsed.0
        );
        let [serial, parallel] = ["1", "2-64"].map(|busy| {
            scratch.column(
                &format!("--view hotspot --busy {busy}"),
                "function",
                "total_weight",
            )
        });
        assert!(
            serial.of("alone") > 2.5e8
                && parallel.or_zero("alone") < 2e7
                && parallel.of("together") > 3e8,
            "{:?}",
            serial.0
        );
        let text = scratch.ok("sampler report --view parallelism").stdout;
        assert!(
            text.split_once("only one thread")
                .unwrap()
                .1
                .contains("alone"),
            "{text}"
        );
    }
    scratch.fails(
        "sampler record -q -- ./team; sampler report --busy 1",
        1,
        "--wall",
    );
}

#[test]
fn threads_that_take_turns_are_one_busy_thread() {
    let scratch = Scratch::after(
        "build overheads.c; sampler record -q --wall -- taskset -c $(taskset -pc $$ | grep -o '[0-9]*$') ./overheads scheduler",
    );
    let shares = scratch.column("--view parallelism", "threads", "percent");
    assert!(
        shares.or_zero("0") < 10.0 && shares.of("1") > 10.0,
        "{:?}",
        shares.0
    );
}

fn check_regions(scratch: &Scratch) {
    for policy in ["active", "passive"] {
        // As it spins, libomp would hand its CPU to any other program.
        scratch.ok(&format!(
            "KMP_USE_YIELD=0 OMP_WAIT_POLICY={policy} sampler record -q --wall -- ./uneven"
        ));
        let report = scratch.report("--view parallelism");
        let imbalances = Vec::from_iter(
            report["regions"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it.number("imbalance_percent")),
        );
        assert!(
            matches!(imbalances[..], [30.0..45.0, ..10.0]) && report["regions"][0]["threads"] == 2,
            "{report}"
        );
        assert_eq!(
            report.number("spinning") > 5e7,
            policy == "active",
            "{report}"
        );
        assert!(
            scratch
                .column("--view parallelism", "threads", "elapsed")
                .of("1")
                > 1.5e8,
            "{report}"
        );
    }
}

#[test]
#[ignore = "needs libgomp, clang and libomp"]
fn spinning_is_not_busy_and_each_region_has_its_imbalance() {
    check_regions(&Scratch::after("CC=gcc build uneven.c -fopenmp"));
    check_regions(&Scratch::after("CC=clang build uneven.c -fopenmp"));
}
