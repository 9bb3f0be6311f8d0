//! Hardware events and aarch64, in an emulated machine whose kernel samples from a working PMU.
//!
//! `.ci/guest` prepares the folder that `SAMPLER_GUEST` names: the kernel, busybox, and our binary
//! for aarch64.

use crate::scratch::{CHAIN, Fields, SPLIT, Scratch, line_of};

/// Each file in `/out` comes back over the console.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev
echo 'nobody:x:65534:65534::/out:/bin/sh' > /etc/passwd; chmod 777 /out /tmp; cd /out
su nobody -c 'sampler record -e cycles -o refused -- /steps' 2> paranoid.txt
su nobody -c 'sampler stat --format json -o accounts.json -- /steps' 2> /dev/null
su nobody -c 'sampler record -F 2000 -o timer.data -- /steps' 2> timer.txt
for mode in waits transfers signals; do su nobody -c "sampler record -F 2000 -o $mode.data -- /touchy $mode 250" > $mode.txt 2> $mode.log; done
su nobody -c 'sampler record -q -F 2000 -o dd.data -- dd if=/dev/zero of=/dev/null bs=4M count=100' 2> dd.txt
su nobody -c 'sampler record -q -F 2000 --wall -o marked.data -- /marked'
echo 1 > /proc/sys/kernel/yama/ptrace_scope
su nobody -c 'sleep 5 & (sampler record -o refused --pid $!); kill $!' 2> yama.txt
su nobody -c 'sampler record -q -F 2000 -o daemon.data -- sh -c "( (/chain; touch done) &); until [ -e done ]; do sleep 0.1; done"'
sampler record -e cache-misses -o refused -- /steps 2> cache-misses.txt
sampler events --format json > events.json
sampler record -q -o default.data -- /steps
sampler record -q -o period.data -e cycles:u,instructions:u -c 1000000 -- /steps
sampler record -q -o shared.data -e cycles,$(seq -s, 8 | sed 's/[0-9]/instructions/g') -F 200 -- /steps
sampler stat --format json -o stat.json -e '{cycles:u,instructions:u}' -- /steps
sampler stat --format json -o shared.json -e $(seq -s, 12 | sed 's/[0-9]\+/instructions:u/g') -- /steps
sampler stat -e "{$(seq -s, 12 | sed 's/[0-9]\+/instructions/g')}" -- /steps 2> group.txt
sampler record -q -o group.data -e '{cycles,instructions}' -- /steps
sampler annotate half --asm -i default.data > annotate.txt
sampler record -q -o chain.data -- /chain
for mode in signal vdso plt; do sampler record -q -o $mode.data -- /tricky $mode; done
echo 2 > /proc/sys/kernel/perf_event_paranoid
su nobody -c 'sampler record -q -o user.data -- /steps'
echo BEGIN; tar cz . | base64; echo END
poweroff -f
"#;

const BOOT: &str = r#"
mkdir -p root/{bin,dev,etc,lib,out,proc,sys,tmp}; mv init root; chmod +x root/init
cp "$SAMPLER_GUEST"/{busybox,sampler} root/bin
cp -L /usr/aarch64-linux-gnu/lib/{ld-linux-aarch64.so.1,libc.so.6,libm.so.6,libgcc_s.so.1} root/lib
for program in steps chain tricky touchy marked; do CC=aarch64-linux-gnu-gcc build $program.c -mbranch-protection=standard; mv $program root; done
chmod -R a+rX root; (cd root; find . | cpio --quiet -o -H newc) > initrd
timeout 600 qemu-system-aarch64 -M virt -cpu max,pauth-impdef=on,sve=off -icount shift=0 -m 1024 -nographic -nic none \
    -no-reboot -kernel "$SAMPLER_GUEST/vmlinuz" -initrd initrd -append 'console=ttyAMA0 quiet panic=-1' | tr -d '\r' | tee console >&2
sed '1,/BEGIN$/d; /^END$/,$d' console | base64 -d | tar xz
"#;

/// The guest starts at paranoid level 3, and has Yama.
fn check_timer(scratch: &Scratch) {
    let text = |name| std::fs::read_to_string(scratch.path(name)).unwrap();
    assert!(
        text("timer.txt").contains("perf_event_paranoid is 3")
            && scratch.report("-i timer.data")["engine"] == "timer"
    );
    scratch.shares("-i timer.data").expect(&SPLIT, 3.0);
    scratch
        .stacks("-i timer.data")
        .expect(&[";_start;", ";main;"]);
    assert_eq!([text("waits.txt"), text("signals.txt")], ["fine\n"; 2]);
    assert!(
        text("dd.txt").contains("100+0 records in"),
        "{}",
        text("dd.txt")
    );
    assert!(scratch.report("-i dd.data")["samples"].as_u64() > Some(20));
    // Only some kernels tell which buffer or which of several descriptors a call had.
    assert_ne!(
        text("transfers.txt") == "fine\n",
        text("transfers.log").contains("couldn't be resumed")
    );
    scratch
        .column("-i marked.data --view spans", "span", "count")
        .expect(&[("parse", 10.0), ("query", 10.0)], 0.0);
    // The first marker also sleeps, until the recorder has noticed it.
    let sleeps = scratch.rows("-i marked.data --view waits");
    let own = sleeps
        .iter()
        .find(|row| row["kind"] == "sleep" && row["function"] == "main");
    assert!(
        (145e6..175e6).contains(&own.unwrap().number("weight")),
        "{sleeps:?}"
    );
    assert!(
        text("yama.txt").contains("ptrace_scope=1")
            && text("yama.txt").contains("sampler record -- COMMAND"),
        "{}",
        text("yama.txt")
    );
    scratch
        .stacks("-i daemon.data --process chain")
        .expect(&[CHAIN]);
}

/// `instructions` is what a recording counted of the same program in user code.
fn check_stat(scratch: &Scratch, instructions: f64) {
    let rows = |name: &str| {
        scratch.json(&format!("cat {name}.json"))["rows"]
            .as_array()
            .unwrap()
            .clone()
    };
    let pair = rows("stat");
    assert!(
        (pair[1].number("count") / instructions - 1.0).abs() < 1e-3,
        "{pair:?}"
    );
    assert!(
        (0.95..1.05).contains(&pair[1].number("ratio")) && pair[1]["running_percent"] == 100.0,
        "{pair:?}"
    );
    for row in rows("shared") {
        let scaled = row.number("count") / instructions;
        assert!(
            row.number("running_percent") < 80.0 && (0.9..1.1).contains(&scaled),
            "{row}"
        );
    }
    assert!(
        scratch
            .ok("cat group.txt")
            .stdout
            .contains("make the group smaller")
    );
    assert!(rows("accounts")[0].number("count") > 1e8);
}

#[test]
#[ignore = "needs the emulated machine that .ci/guest prepares"]
fn hardware_events_on_aarch64() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("init"), INIT).unwrap();
    scratch.ok(BOOT);
    let text = |name| std::fs::read_to_string(scratch.path(name)).unwrap();
    assert!(
        text("paranoid.txt").contains("is 3")
            && text("paranoid.txt").contains("kernel.perf_event_paranoid=2")
    );
    check_timer(&scratch);
    assert!(
        text("cache-misses.txt").contains("cache-misses is not supported")
            && !scratch.path("refused").exists()
    );
    assert!(text("events.json").contains(r#"{"event":"instructions","supported":true"#));
    assert!(
        text("annotate.txt").contains("eor x") && text("annotate.txt").contains("  loop"),
        "{}",
        text("annotate.txt")
    );

    for input in [
        "-i default.data",
        "-i user.data",
        "-i period.data",
        "-i group.data",
    ] {
        let report = scratch.report(&format!("--view hotspot {input}"));
        let (shares, top) = (scratch.shares(input), &report["rows"][0]);
        let cpi = top
            .as_object()
            .unwrap()
            .iter()
            .find(|(field, _)| field.starts_with("cpi"))
            .unwrap()
            .1
            .as_f64()
            .unwrap();
        println!(
            "{input}: {:?}, CPI {cpi:.3}, {}",
            SPLIT.map(|(name, _)| shares.of(name)),
            report["quality"]["stacks"]
        );
        shares.expect(&SPLIT, 2.0);
        assert!(
            (0.95..1.05).contains(&cpi) && report["quality"]["stacks"]["cut"] == 0,
            "{report}"
        );
        assert_eq!(top["line"].to_string(), line_of("steps.c", "void half"));
    }
    let exact = scratch.report("-i period.data")["events"][1].clone();
    println!("{exact}");
    check_stat(&scratch, exact.number("count"));
    assert_eq!(
        exact.number("samples"),
        (exact.number("count") / 1e6).floor()
    );
    assert!(
        scratch
            .ok("sampler report -i default.data --by line")
            .stderr
            .contains("skid")
    );

    let shared = scratch.report("-i shared.data")["events"][4].clone();
    println!("{shared}");
    let scaled = shared["count"].as_f64().unwrap() / exact["count"].as_f64().unwrap();
    assert!(
        shared["multiplexed"] == true && (0.9..1.15).contains(&scaled),
        "{shared}"
    );
    assert!(
        scratch
            .ok("sampler report -i shared.data")
            .stderr
            .contains("multiplexed")
    );

    scratch.stacks("-i chain.data").expect(&[";_start;", CHAIN]);
    scratch
        .stacks("-i signal.data")
        .expect(&[";main;mode_signal;", ";handler;leaf;"]);
    scratch.stacks("-i vdso.data").expect(&[";main;mode_vdso;"]);
    scratch.stacks("-i plt.data").expect(&[";main;mode_plt;"]);
    assert!(scratch.shares("-i plt.data").of("labs@plt") > 0.0);
}
