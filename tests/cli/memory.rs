//! What the recorder and the exports hold follows what is alive, and not how long the run was.

use crate::scratch::{SPLIT, Scratch};

const BUILD: &str =
    "id=-Wl,--build-id=0xd00dd00dd00dd00d0000000000000000; mkdir bins; build restless.c $id";

/// The ways to record that open a program's file.
fn modes() -> impl Iterator<Item = &'static str> {
    ["", "--engine timer", "--calls"]
        .into_iter()
        .filter(|&flags| cfg!(target_arch = "x86_64") || flags != "--calls")
}

#[test]
fn a_deleted_program_is_let_go_of_and_keeps_its_names() {
    for flags in modes() {
        // The shell stays, so that the recorder does.
        let scratch = Scratch::after(&format!(
            "{BUILD}; sampler record {flags} -- sh -ec './restless programs 100 0; touch ran; until [ -e go ]; do sleep 0.05; done' &
             until_true 'test -e ran'; until_true 'not grep bins/copy /proc/$!/maps'; touch go; wait $!"
        ));
        let share = scratch
            .column(
                "--view hotspot --process 'copy*'",
                "function",
                "total_samples",
            )
            .of("in_copy");
        assert!(share >= 10.0, "{flags}: {share} samples");
    }
}

#[test]
#[ignore = "needs root"]
fn deleted_programs_do_not_fill_the_disk() {
    for flags in modes() {
        let run = format!(
            "mount -t tmpfs -o size=200m none bins; sampler record {flags} -- ./restless programs 400 1000000"
        );
        Scratch::after(&format!("{BUILD}; unshare --mount bash -ec '{run}'"));
    }
}

#[test]
fn unloaded_plugins_are_let_go_of_even_if_their_addresses_are_never_used_again() {
    let scratch = Scratch::new();
    let printed = scratch.ok(&format!(
        "{BUILD}; build visitor.c -shared -fPIC -DNAME=visit -DTIMES=3 $id; mv visitor plugin.so
         sampler record -- ./restless plugins 4000 & most=0
         while maps=$(cat /proc/$!/maps 2> /dev/null) && [ -n \"$maps\" ]; do
             now=$(grep -c bins/plugin <<< $maps || true); most=$((now > most ? now : most)); sleep 0.05
         done
         wait $!; echo $most"
    ));
    let most: u32 = printed.stdout.trim().parse().unwrap();
    assert!((50..1000).contains(&most), "{most} were mapped at once");
    assert!(scratch.shares("--focus in_plugin").of("visit") > 50.0);
}

#[test]
fn exports_of_many_markers_are_not_built_in_memory() {
    let scratch = Scratch::after(
        r#"echo 'int main(void) { for (int i = 0; i < 100000; i++) { sampler_begin("step"); sampler_end(); if (i % 500 == 0) usleep(3000); } }' > steps.c
        cc -include unistd.h -include "$F/../../include/sampler.h" steps.c -o steps; sampler record -- ./steps"#,
    );
    let export = scratch.json("ulimit -d 60000; sampler export --format firefox");
    assert!(export["threads"][0]["markers"]["length"].as_u64().unwrap() > 80_000);
}

/// SAMPLER_SOAK sets the seconds.
#[test]
#[ignore = "needs root"]
fn recording_the_whole_machine_under_load_keeps_memory_and_descriptors_steady() {
    let seconds: usize =
        std::env::var("SAMPLER_SOAK").map_or(45, |seconds| seconds.parse().unwrap());
    let script = format!(
        "{BUILD}; build split.c
         (until [ -e stop ]; do ./split 100; ./restless programs 30 0; done) & one=$!
         ./restless frames {seconds} & lasting=$!
         (until [ -e stop ]; do ./restless paths 2; done) & other=$!
         sampler record -q -F 2000 --all & recorder=$!
         while [ $SECONDS -lt {seconds} ]; do
             sleep 0.1; echo $(ls /proc/$recorder/fd | wc -l) $(wc -l < /proc/$recorder/maps) $(awk '/RssAnon/ {{ print $2 }}' /proc/$recorder/status)
         done
         sampler control stop > /dev/null; touch stop; wait $one $other $lasting $recorder"
    );
    let scratch = Scratch::new();
    let output = scratch
        .command_for(&script, 100 + seconds as u32)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let lines: Vec<_> = str::from_utf8(&output.stdout).unwrap().lines().collect();
    for (column, what) in ["descriptors", "mappings", "KiB"].into_iter().enumerate() {
        // Memory rises and falls with each segment, and the first third is for reaching its level.
        let level = |third: usize| {
            let part = &lines[lines.len() * third / 3..lines.len() * (third + 1) / 3];
            let mut values: Vec<f64> = part
                .iter()
                .map(|line| line.split(' ').nth(column).unwrap().parse().unwrap())
                .collect();
            values.sort_by(f64::total_cmp);
            values[values.len() * 3 / 4]
        };
        let levels = [0, 1, 2].map(level);
        println!("{what} in each third of {seconds} s: {levels:?}");
        assert!(levels[2] <= 1.1 * levels[1], "{what}: {levels:?}");
    }
    assert!(scratch.shares("--process split").is_near(&SPLIT, 5.0));
}
