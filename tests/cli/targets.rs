//! What is sampled: running processes, the machine, cgroups, containers, and chosen parts of a
//! command.

use crate::scratch::{SPLIT, Scratch};

#[test]
fn attaching_finds_descendants_and_leaves_them_running() {
    let scratch = Scratch::after(
        "build split.c; mkdir 'a folder'; mv split 'a folder'
         sh -c \"'a folder/split' 60000 & echo \\$! > pid; wait\" &
         until_true '[ /proc/$(cat pid)/exe -ef a*/split ]'; trap 'kill $(cat pid)' EXIT
         sampler record --pid $! --max-samples 600; kill -0 $!; grep '^State:.[RSD]' /proc/$(cat pid)/status",
    );
    scratch.shares("").expect(&SPLIT, 7.0);
    scratch.stacks("").expect(&[";split;", ";main;"]);
    scratch.fails("sampler record --pid 4194303", 125, "no running process");
}

#[test]
fn attaching_ends_with_the_process() {
    let scratch = Scratch::after("sleep 0.5 & sampler record --pid $!");
    assert_eq!(scratch.report("")["quality"]["finished"], true);
}

#[test]
fn six_hundred_changing_threads_without_a_main_thread_are_each_sampled_once() {
    let scratch = Scratch::after(
        "build crowd.c; ./crowd 600 > out & trap \"kill $!\" EXIT; until_true 'grep ready out'
         ulimit -Sn 256; sampler record -e cpu-clock --pid $! --max-samples 400",
    );
    scratch.stacks("").expect(&[";crowd;", ";spin;"]);
    // Each worker runs for 20 ms, so one that was sampled twice over would have 40 samples.
    let mut workers: Vec<_> = scratch
        .column("--view thread", "tid", "samples")
        .0
        .into_values()
        .collect();
    workers.sort_by(f64::total_cmp);
    assert!(
        (15.0..=26.0).contains(&workers[workers.len() / 2]),
        "{workers:?}"
    );
}

#[test]
fn two_hundred_short_children_all_have_their_mappings() {
    let scratch =
        Scratch::after("sampler record -F 4000 -- sh -c 'for i in $(seq 200); do env true; done'");
    let modules = scratch.column("--view module", "module", "samples");
    modules.expect_no("[unknown]");
    assert!(modules.0.values().sum::<f64>() > 100.0, "{:?}", modules.0);
}

#[test]
fn each_rank_gets_its_own_file_and_they_read_as_one() {
    let scratch = Scratch::after(
        "build split.c; build chain.c
         for rank in 0 1; do RANK=$rank sampler record -o 'rank%q{RANK}-%h' --process 'spl*' -- sh -ec './chain; ./split 300'; done",
    );
    let inputs = "-i rank0-$(uname -n) -i rank1-$(uname -n)";
    assert_eq!(
        Vec::from_iter(
            scratch
                .column(&format!("--view process {inputs}"), "process", "samples")
                .0
                .keys()
        ),
        ["split"]
    );
    assert_eq!(
        scratch.report(&format!("--view process {inputs}"))["rows"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    let rows = scratch.report(&format!("--view hotspot {inputs}"));
    assert_eq!(
        rows["rows"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["function"] == "half")
            .count(),
        1
    );
    scratch.fails(
        "sampler record -o '%q{UNSET_VARIABLE}' -- true",
        125,
        "UNSET_VARIABLE",
    );
}

#[test]
fn the_cargo_recipes_work() {
    let scratch = Scratch::after(
        r#"unset CARGO_TARGET_DIR; cargo init -q --lib --vcs none --name mycrate
           echo '#[test] fn spins() { for i in 0..300_000_000_u64 { std::hint::black_box(i); } }' > src/lib.rs
           CARGO_PROFILE_RELEASE_DEBUG=true sampler record --process 'mycrate-*' -- cargo test --release --lib
           CARGO_PROFILE_RELEASE_DEBUG=true cargo test --release --lib --config 'target."cfg(all())".runner = "sampler record -o test-%p.data --"'"#,
    );
    for input in ["", "-i test-*.data"] {
        assert!(
            scratch
                .column(&format!("--view process {input}"), "process", "samples")
                .0
                .keys()
                .all(|name| name.starts_with("mycrate-"))
        );
        assert!(
            scratch.shares(input).of("mycrate::spins") > 80.0,
            "{:?}",
            scratch.shares(input).0
        );
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn the_mpirun_recipe_works() {
    let scratch = Scratch::after(
        "build split.c; export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_oob_tcp_if_include=lo
         mpirun --oversubscribe -n 2 sampler record -q -o 'rank%q{OMPI_COMM_WORLD_RANK}.data' -- ./split 300",
    );
    scratch
        .shares("-i rank0.data -i rank1.data")
        .expect(&SPLIT, 5.0);
}

#[test]
#[ignore = "needs root and two CPUs"]
fn the_whole_machine_or_one_cpu_of_it() {
    let scratch = Scratch::after(
        "build split.c; sampler record --all -- ./split 500
         sampler record -o one --all --cpu 1 -- taskset -c 1 sh -c './split 100; sleep 0.1'",
    );
    let pid = scratch.report("--view process --module $PWD/split")["rows"][0]["pid"].clone();
    scratch.shares(&format!("--pid {pid}")).expect(&SPLIT, 6.0);
    assert_eq!(
        Vec::from_iter(
            scratch
                .column("-i one --view cpu", "cpu", "samples")
                .0
                .keys()
        ),
        ["1"]
    );
    scratch.fails("sampler record --all --cpu 99999", 125, "not online");
}

#[test]
#[ignore = "needs root and cgroup2"]
fn a_cgroup_keeps_others_out() {
    let scratch = Scratch::after(
        r#"build split.c; build chain.c
           group=$(awk '$3 == "cgroup2" { print $2; exit }' /proc/mounts)/sampler-test-$$; mkdir $group; trap "rmdir $group" EXIT
           sampler record --cgroup $group -- sh -ec "./chain; echo \$\$ > $group/cgroup.procs; ./split 400""#,
    );
    scratch.shares("").expect(&[("half", 50.0)], 6.0);
    scratch.shares("").expect_no("outer");
    scratch.fails("sampler record --cgroup . -- true", 125, "not a cgroup");
}

#[test]
#[ignore = "needs root and unshare"]
fn a_program_in_a_container_gets_its_own_names_and_map() {
    // Inside, `app` is another program than outside, its pid is 1, and /tmp is its own.
    let scratch = Scratch::after(
        r#"build generated.c -Wl,--build-id=none; build chain.c; cp chain app
           inside='mount --bind generated app; mount -t tmpfs none /tmp; exec ./app map'
           sampler record -- unshare --mount --pid --fork sh -ec "$inside""#,
    );
    scratch
        .shares("--process app")
        .expect(&[("run", 100.0), ("first", 50.0)], 25.0);
    scratch.shares("--process app").expect_no("outer");
}
