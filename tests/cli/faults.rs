//! What goes wrong on real machines, at the scale at which it does.

use crate::scratch::{SPLIT, Scratch};

/// Each is killed at another moment of its first two and a half seconds.
#[test]
fn a_hundred_killed_recorders_leave_files_that_are_short_by_about_a_second() {
    let scratch = Scratch::after(
        r#"RANDOM=7
        one() {
            sampler record -q --wall -o $1.data -- sh -c ": > $1.started; exec sleep 3" & until [ -e $1.started ]; do sleep 0.01; done
            sleep $2; kill -KILL $!; echo $2 > $1.lived
        }
        for wave in 0 1 2 3 4 5 6 7 8 9; do
            runs=; for run in 0 1 2 3 4 5 6 7 8 9; do delay=$((RANDOM % 2500)); one $wave$run $((delay / 1000)).$(printf %03d $((delay % 1000))) & runs+=" $!"; done; wait $runs
        done 2>/dev/null"#,
    );
    for run in 0..100 {
        let lived: f64 = scratch
            .ok(&format!("cat {run:02}.lived"))
            .stdout
            .trim()
            .parse()
            .unwrap();
        let report = scratch.report(&format!("-i {run:02}.data"));
        let short = lived - report["elapsed"].as_f64().unwrap() / 1e9;
        assert!(
            short < 1.3 && report["quality"]["finished"] == false,
            "run {run} lived {lived} s, and is short by {short} s"
        );
    }
}

#[test]
fn of_two_recorders_that_race_for_a_path_one_wins_and_the_earlier_file_is_kept() {
    let script = "sampler record -- true; cp sampler.data earlier
        for racer in 1 2; do (sampler record -- sh -c 'until [ -e lost ]; do sleep 0.02; done' || echo $? > lost) & racers[racer]=$!; done; wait ${racers[@]}
        cmp earlier sampler.data.old; cat lost";
    assert_eq!(Scratch::new().ok(script).stdout, "125\n");
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_and_a_read_only_folder_lose_nothing_earlier() {
    let scratch = Scratch::shared();
    scratch.ok("build split.c; mkdir closed small; sampler record -o closed/kept -- ./split 100; chown 65534 closed/kept; cp closed/kept kept");
    scratch.fails(
        "nobody sampler record -o closed/kept -- touch ran",
        125,
        "can't write closed/kept",
    );
    scratch.ok("cmp kept closed/kept; [ ! -e ran ]");
    let fill = "mount -t tmpfs -o size=32k none small; cp kept small/data; cat /dev/zero > small/filler || true
        sampler record -o small/data -- ./split 100 || status=$?; cmp kept small/data || exit 9; exit $status";
    scratch.fails(
        &format!("unshare --mount bash -ec '{fill}'"),
        125,
        "No space left",
    );
}

#[test]
fn ten_thousand_short_processes_all_have_their_names() {
    let scratch = Scratch::after(
        "build churn.c -static; sampler record -F 20000 -e cpu-clock:u -- ./churn processes",
    );
    assert!(
        scratch.report("--view process")["rows"]
            .as_array()
            .unwrap()
            .len()
            > 5000
    );
    assert!(
        scratch
            .stacks("")
            .share(|stack| stack.contains("[unknown]"))
            < 0.5
            && scratch
                .stacks("")
                .share(|stack| stack.ends_with(";main;in_process;"))
                > 20.0
    );
}

#[test]
fn two_thousand_threads_each_have_their_time() {
    let scratch = Scratch::after("build churn.c; sampler record --wall -- ./churn threads");
    let threads = scratch.rows("--view thread --event wall --process churn");
    assert_eq!(threads.len(), 2001);
    // Each computes for 1.5 ms, and ends with less than a period's worth unsampled.
    let time = scratch.column("--view hotspot", "function", "total_weight");
    assert!((2e9..3.5e9).contains(&time.of("in_thread")), "{:?}", time.0);
}

#[test]
fn ten_thousand_loads_never_blame_the_other_library() {
    let scratch = Scratch::after(
        "build churn.c; for name in a b; do build visitor.c -shared -fPIC -DNAME=from_$name -DTIMES=$([ $name = a ] && echo 3 || echo 1); mv visitor $name.so; done
         sampler record -F 4000 -- ./churn loads",
    );
    scratch
        .shares("--focus in_library")
        .expect(&[("from_a", 75.0), ("from_b", 25.0)], 5.0);
    assert_eq!(
        scratch.report("--view module")["rows"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["module"] == "a.so")
            .count(),
        1
    );
    if cfg!(target_arch = "x86_64") {
        scratch.ok("sampler record --calls -- ./churn loads");
        scratch
            .column("--function in_library", "function", "calls")
            .expect(&[("from_a", 15_000.0), ("from_b", 5000.0)], 0.0);
    }
}

#[test]
fn a_library_that_is_truncated_while_it_is_read_costs_only_its_names() {
    let scratch = Scratch::after(
        "build split.c; build plugin.c -shared -fPIC -DNAME=hidden
         printf 'void entry(void); int main(void) { entry(); }' | cc -xc - -xnone ./plugin -o host
         sampler record -- sh -ec './host; : > plugin; ./split 300'",
    );
    assert_eq!(scratch.report("")["quality"]["finished"], true);
    scratch.shares("--process split").expect(&SPLIT, 6.0);
    assert!(
        scratch
            .column("--view module --process host", "module", "percent")
            .of("plugin")
            > 80.0
    );
}

#[test]
fn a_daemon_that_is_left_behind_neither_holds_the_recorder_nor_dies() {
    for flags in ["", "--wall", "--calls"]
        .into_iter()
        .filter(|flags| cfg!(target_arch = "x86_64") || *flags != "--calls")
    {
        let scratch = Scratch::after(&format!(
            "sampler record {flags} -- sh -c \"setsid sh -c 'until [ -e go ]; do sleep 0.05; done; touch alive' >/dev/null 2>&1 &\"
             sampler record -- true; touch go; until_true 'test -e alive'"
        ));
        assert_eq!(
            scratch.report("-i sampler.data.old")["quality"]["finished"],
            true
        );
    }
}

#[test]
#[ignore = "needs root, and a folder that allows setuid"]
fn a_setuid_command_runs_as_it_would_alone_and_the_lack_of_samples_is_explained() {
    let scratch = Scratch::shared();
    let ran = scratch.ok("cp $(command -v id) id; chmod 4755 id; nobody sampler record -- ./id -u");
    assert!(
        ran.stdout == "0\n" && ran.stderr.contains("setuid"),
        "{}",
        ran.stderr
    );
}

#[test]
fn awful_paths_and_names_stay_text_in_every_output() {
    let scratch = Scratch::after(
        r#"name=$'a b\n\xff\e[31m<&"'; mkdir "$name"; cp "$F/split.c" "$name/$name.c"
        cc -O2 -g -I"$F" "$name/$name.c" -o "$name/$name"; sampler record --wall -o "$name/data" -- "./$name/$name" 300 2> said
        eval "$(sed -n 's/^Next: \(.*\)   or .*/\1/p' said)" | grep Hotspots
        for command in report 'report --view module --format csv' 'report --by line --format json' 'annotate half --asm' \
            'flamegraph -o -' 'html -o -' 'export --format '{folded,firefox,speedscope}; do
            sampler $command -i "$name/data" > shown; [ -s shown ]; cat shown
        done >> said 2>&1; cp "$name/data" sampler.data"#,
    );
    let said = String::from_utf8(std::fs::read(scratch.path("said")).unwrap()).unwrap();
    assert!(
        !said.contains('\x1b')
            && said.contains(r"a b\x0a\xff\x1b[31m")
            && said.contains("void half")
    );
    scratch.shares("").expect(&SPLIT, 6.0);
}

#[test]
#[ignore = "needs root"]
fn nothing_that_another_user_plants_makes_root_hang_disclose_or_write() {
    let scratch = Scratch::shared();
    scratch.ok("build generated.c; build split.c; objcopy --only-keep-debug split split.debug; objcopy -g --add-gnu-debuglink=split.debug split
        rm split.debug; mkfifo split.debug; printf '0 7fffffffffff secret\\n' > secret; chmod 600 secret; cp secret original");
    for plant in [
        "mkfifo $map",
        "ln -s $PWD/secret $map",
        "ln -s /dev/zero $map",
    ] {
        // The program can't replace what root owns in /tmp, or write to it.
        scratch.ok(&format!(
            "sampler record --user 65534 -- sh -ec 'until [ -e go ]; do echo $$ > pid; sleep 0.01; done; ./split 100; exec ./generated dump' &
             until_true 'grep . pid'; map=/tmp/perf-$(head -1 pid).map; until [ $map != /tmp/perf-.map ]; do map=/tmp/perf-$(head -1 pid).map; done
             {plant}; touch go; wait $!; rm $map go pid; sampler report --view hotspot > shown; grep -w half shown; not grep secret shown"
        ));
        assert!(scratch.shares("").of("half") > 0.0);
        scratch.shares("").expect_no("secret");
    }
    scratch.fails(
        "rm sampler.data*; nobody ln -s $PWD/secret sampler.data; sampler record -- true",
        125,
        "another user",
    );
    scratch.fails(
        "rm sampler.data; nobody ln -s $PWD/elsewhere sampler.data; sampler record -- true",
        125,
        "sampler.data",
    );
    scratch.fails(
        "nobody ln -s $PWD/secret flamegraph.svg; sampler flamegraph -- true",
        1,
        "another user",
    );
    scratch.fails(
        "nobody mkfifo fifo; sampler record -o fifo -- true",
        125,
        "another user",
    );
    scratch.ok("cmp secret original; [ ! -e elsewhere ]");
}

#[test]
fn decompression_bombs_are_refused_under_a_memory_cap() {
    let (scratch, zeros) = (
        Scratch::after("sampler record -- true"),
        zstd::encode_all(&vec![0; 60 << 20][..], 1).unwrap(),
    );
    let mut chunk: Vec<u8> = [1 << 31 | 2, zeros.len() as u32, 60 << 20]
        .into_iter()
        .flat_map(u32::to_le_bytes)
        .collect();
    chunk.extend(crc32fast::hash(&[&chunk[..], &zeros].concat()).to_le_bytes());
    let recording = [
        std::fs::read(scratch.path("sampler.data")).unwrap(),
        [chunk, zeros].concat().repeat(500),
    ]
    .concat();
    std::fs::write(scratch.path("bomb"), recording).unwrap();
    assert!(
        scratch
            .ok("ulimit -v 1000000; sampler report -i bomb")
            .stderr
            .contains("is damaged at byte")
    );

    let record = |kind: u32, body: &[u8]| {
        [
            &kind.to_le_bytes()[..],
            &[0, 0],
            &(8 + body.len() as u16).to_le_bytes(),
            body,
        ]
        .concat()
    };
    let packed = record(
        81,
        &zstd::encode_all(&record(9, &[0; 65_000]).repeat(1000)[..], 1).unwrap(),
    );
    std::fs::write(
        scratch.path("perf.data"),
        [&b"PERFILE2"[..], &16_u64.to_le_bytes(), &packed.repeat(500)].concat(),
    )
    .unwrap();
    scratch.fails(
        "ulimit -v 1000000; sampler report -i perf.data",
        1,
        "decompression bomb",
    );
}
