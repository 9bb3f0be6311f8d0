//! Compares sampler with whichever of perf and samply are installed, in turns on the same work.

mod measure;

use std::fs;
use std::path::Path;

use measure::{FIXTURES, Ran, SAMPLER, interpreter, median, median_and_error, row, run, try_run};

struct Tool {
    name: &'static str,
    /// With `HZ` for the rate. The command follows.
    record: String,
    file: &'static str,
    report: Option<String>,
}

impl Tool {
    fn record(&self, folder: &Path, rate: u32, command: &str) -> Option<Ran> {
        let _ = fs::remove_file(folder.join(self.file));
        try_run(
            folder,
            &format!("{} {command}", self.record.replace("HZ", &rate.to_string())),
        )
    }

    /// The samples that its file holds, and those that it lost.
    fn counts(&self, folder: &Path, recorded: &Ran) -> (f64, Option<f64>) {
        let number_after = |text: &str, label: &str| {
            text.rsplit_once(label)?
                .1
                .trim_start()
                .split(|c: char| !c.is_ascii_digit())
                .next()?
                .parse::<f64>()
                .ok()
        };
        match self.name {
            "sampler" => {
                let report: serde_json::Value = serde_json::from_str(
                    &run(folder, &format!("{SAMPLER} report --format json")).stdout,
                )
                .unwrap();
                (
                    report["samples"].as_f64().unwrap(),
                    report["quality"]["lost"].as_f64(),
                )
            }
            "perf" => {
                let totals = run(folder, "perf report -i perf.data --stats").stdout;
                (
                    number_after(&totals, " SAMPLE events:").unwrap(),
                    number_after(&totals, "LOST_SAMPLES events:").or(Some(0.0)),
                )
            }
            _ => {
                let mut profile =
                    flate2::read::GzDecoder::new(fs::File::open(folder.join(self.file)).unwrap());
                let profile: serde_json::Value =
                    serde_json::from_reader(std::io::BufReader::new(&mut profile)).unwrap();
                let samples = profile["threads"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter_map(|thread| thread["samples"]["length"].as_f64());
                (
                    samples.sum(),
                    number_after(&recorded.stderr, "Lost").or(Some(0.0)),
                )
            }
        }
    }
}

/// The number that the program printed last. A profiler may print around it.
fn own_figure(ran: &Ran) -> f64 {
    ran.stdout
        .split_whitespace()
        .rfind(|word| word.contains('.') && word.parse::<f64>().is_ok())
        .unwrap()
        .parse()
        .unwrap()
}

/// A row of medians, each after the first with sampler's ratio to it.
fn compare(label: &str, unit: &str, rounds: &[Vec<Option<f64>>]) {
    let cell = |tool: usize| {
        let value = median(
            rounds
                .iter()
                .map(|round| round[tool])
                .collect::<Option<Vec<_>>>()?,
        );
        let ratio = median(
            rounds
                .iter()
                .map(|round| Some(round[0]? / round[tool]?))
                .collect::<Option<Vec<_>>>()?,
        );
        Some(if tool == 0 || !ratio.is_finite() {
            format!("{value:.1}{unit}")
        } else {
            format!("{value:.1}{unit} ({ratio:.3}x)")
        })
    };
    row(
        label,
        (0..rounds[0].len()).map(|tool| cell(tool).unwrap_or_else(|| "-".to_owned())),
    );
}

fn in_turns<T>(rounds: usize, tools: &[Tool], measure: impl Fn(&Tool) -> T) -> Vec<Vec<T>> {
    (0..rounds)
        .map(|_| tools.iter().map(&measure).collect())
        .collect()
}

fn costs(folder: &Path, tools: &[Tool]) {
    let work = interpreter(8);
    let rounds = in_turns(5, tools, |tool| {
        let recorded = tool.record(folder, 10_000, &work).unwrap();
        let own: f64 = own_figure(&recorded);
        let (size, (samples, _)) = (
            fs::metadata(folder.join(tool.file)).unwrap().len() as f64,
            tool.counts(folder, &recorded),
        );
        let report = tool
            .report
            .as_ref()
            .map(|report| 1e3 * run(folder, report).seconds);
        [
            Some(100.0 * (recorded.cpu_seconds - own) / own),
            Some(size / samples),
            Some(size / 1024.0),
            report,
        ]
    });
    let labels = [
        ("recorder's CPU, as a share of the program's", "%"),
        ("bytes a sample", ""),
        ("file size", " KiB"),
        ("time to a call tree", " ms"),
    ];
    for (index, (label, unit)) in labels.into_iter().enumerate() {
        compare(
            label,
            unit,
            &rounds
                .iter()
                .map(|round| round.iter().map(|figures| figures[index]).collect())
                .collect::<Vec<_>>(),
        );
    }
    compare(
        "recording an empty program",
        " ms",
        &in_turns(9, tools, |tool| {
            Some(1e3 * tool.record(folder, 997, "true")?.seconds)
        }),
    );
    let busy = 2 * std::thread::available_parallelism().unwrap().get();
    fs::write(
        folder.join("busy.sh"),
        format!("{} &\n", interpreter(2)).repeat(busy) + "wait",
    )
    .unwrap();
    let lost = |tool: &Tool| {
        tool.counts(folder, &tool.record(folder, 10_000, "sh busy.sh")?)
            .1
    };
    compare(
        "samples lost with every CPU busy",
        "",
        &in_turns(3, tools, lost),
    );
}

/// At the default rate. perf without stacks is the floor.
fn slowdown(folder: &Path, mut tools: Vec<Tool>) {
    tools
        .iter_mut()
        .for_each(|tool| tool.record = tool.record.replace("--call-graph dwarf", ""));
    run(folder, &format!("cc -O2 {FIXTURES}/gaps.c -o gaps"));
    let work = interpreter(1);
    for (label, command, rounds) in [
        ("time taken from a spinning program", "./gaps", 15),
        ("slowdown of CPython", &*work, 41),
    ] {
        let figure = |ran: Ran| own_figure(&ran);
        let round = |_| {
            let alone = figure(run(folder, command));
            let excess = |sampled| {
                if command == "./gaps" {
                    sampled - alone
                } else {
                    100.0 * (sampled / alone - 1.0)
                }
            };
            tools
                .iter()
                .map(|tool| excess(figure(tool.record(folder, 997, command).unwrap())))
                .collect::<Vec<_>>()
        };
        let rounds: Vec<_> = (0..rounds).map(round).collect();
        let cell = |tool: usize| median_and_error(rounds.iter().map(|round| round[tool]).collect());
        row(label, (0..tools.len()).map(cell));
    }
}

/// At each engine's default rate, with a CPU to spare for the recorder and without.
fn engines(folder: &Path) {
    run(folder, &format!("cc -O2 {FIXTURES}/gaps.c -o gaps"));
    row(
        "time taken from a spinning program",
        ["perf engine", "timer engine"].map(str::to_owned),
    );
    for (label, confinement, command) in [
        ("  as it is", "", "./gaps"),
        ("  making system calls", "", "./gaps calls"),
        (
            "  sharing one CPU with the recorder",
            "taskset -c 0",
            "./gaps",
        ),
    ] {
        let figure = |recorder: &str| {
            own_figure(&run(folder, &format!("{confinement} {recorder} {command}")))
        };
        let round = |_| {
            let alone = figure("");
            ["perf", "timer"]
                .map(|engine| figure(&format!("{SAMPLER} record -q --engine {engine} --")) - alone)
        };
        let rounds: Vec<_> = (0..21).map(round).collect();
        row(
            label,
            [0, 1]
                .map(|engine| median_and_error(rounds.iter().map(|round| round[engine]).collect())),
        );
    }
}

/// sampler names inlined functions too, as `perf script` does unless it is told not to.
fn import(folder: &Path, perf: &Tool) {
    perf.record(folder, 10_000, &interpreter(8));
    for theirs in ["perf script", "perf script --no-inline"] {
        let commands = [
            &format!("{SAMPLER} import -q perf.data -o imported"),
            &format!("{theirs} -i perf.data"),
        ];
        let round = |_| {
            commands
                .iter()
                .map(|command| Some(1e3 * run(folder, command).seconds))
                .collect()
        };
        compare(
            &format!("import, against {theirs}"),
            " ms",
            &(0..3).map(round).collect::<Vec<_>>(),
        );
    }
}

/// What is added to one call, and what one marker takes.
fn instrumentation(folder: &Path) {
    let nanoseconds = |command: &str| try_run(folder, command).map(|ran| own_figure(&ran));
    if cfg!(target_arch = "x86_64") {
        run(
            folder,
            &format!("cc -O2 {FIXTURES}/call_cost.c -o call_cost"),
        );
        let round = |_| {
            let tools = [
                &format!("{SAMPLER} record -q --calls --"),
                "uftrace record -P step --no-libcall",
            ];
            let alone = nanoseconds("./call_cost").unwrap();
            tools
                .iter()
                .map(|tool| Some(nanoseconds(&format!("{tool} ./call_cost"))? - alone))
                .collect()
        };
        compare(
            "added to a call, against uftrace",
            " ns",
            &(0..5).map(round).collect::<Vec<_>>(),
        );
    }
    run(
        folder,
        &format!("cc -O2 -I{FIXTURES}/../../include {FIXTURES}/marker_cost.c -o marker_cost"),
    );
    run(
        folder,
        &format!(
            "rustc -O --edition 2021 --crate-type lib --crate-name sampler_markers \
             {FIXTURES}/../../markers/src/lib.rs"
        ),
    );
    run(
        folder,
        &format!(
            "rustc -O --edition 2021 --extern sampler_markers=libsampler_markers.rlib \
             {FIXTURES}/marked.rs"
        ),
    );
    for (language, command) in [("C", "./marker_cost"), ("Rust", "./marked cost")] {
        let [alone, recorded] = [command, &format!("{SAMPLER} record -q -- {command}")]
            .map(|line| median((0..3).flat_map(|_| nanoseconds(line))));
        println!("a marker in {language}: {alone:.2} ns alone, {recorded:.1} ns while recorded");
    }
}

/// The same program, with and without 600 more units of debug information that no sample falls in.
fn large_dwarf(folder: &Path) {
    let types: String = (0..6000)
        .map(|n| format!("struct s{n} {{ int a, b, c, d, e, f; }};\n"))
        .collect();
    fs::write(
        folder.join("filler.c"),
        types + "__attribute__((used)) static void filler(void) {}",
    )
    .unwrap();
    run(
        folder,
        "cc -g -fno-eliminate-unused-debug-types -c filler.c",
    );
    for copies in [0, 600] {
        run(
            folder,
            &format!(
                "cc -O2 -g {FIXTURES}/split.c {} -o split",
                "filler.o ".repeat(copies)
            ),
        );
        let recorded = || {
            run(
                folder,
                &format!("{SAMPLER} record -F 10000 -- ./split 1000"),
            )
        };
        let (cpu, said) = (
            median((0..3).map(|_| recorded().cpu_seconds - 1.0)),
            recorded().stderr,
        );
        let (size, lost) = (
            fs::metadata(folder.join("split")).unwrap().len() >> 20,
            said.lines().find(|line| line.ends_with(" lost")).unwrap(),
        );
        println!(
            "a binary of {size} MiB: {:.0} ms of recorder CPU; {lost}",
            1e3 * cpu
        );
    }
}

fn main() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    engines(folder);
    if std::env::args().any(|word| word == "engines") {
        return;
    }
    let mut tools = vec![
        Tool {
            name: "sampler",
            record: format!("{SAMPLER} record -F HZ --"),
            file: "sampler.data",
            report: Some(format!("{SAMPLER} report --view tree")),
        },
        Tool {
            name: "perf",
            record: "perf record --no-bpf-event --no-buildid-cache -o perf.data -F HZ \
                     --call-graph dwarf"
                .to_owned(),
            file: "perf.data",
            report: Some("perf report -i perf.data --stdio --no-inline".to_owned()),
        },
        Tool {
            name: "samply",
            record: "samply record --rate HZ --save-only -o samply.json.gz".to_owned(),
            file: "samply.json.gz",
            report: None,
        },
    ];
    tools.retain(|tool| {
        let works = tool.record(folder, 997, "true").is_some();
        assert!(works || tool.name != "sampler", "sampler can't record here");
        if !works {
            println!(
                "{} is left out: it isn't installed, or can't record (samply needs \
                 kernel.perf_event_paranoid=1)",
                tool.name
            );
        }
        works
    });
    row(
        "(in brackets: sampler's figure over theirs)",
        tools.iter().map(|tool| tool.name.to_owned()),
    );
    costs(folder, &tools);
    tools
        .iter()
        .filter(|tool| tool.name == "perf")
        .for_each(|perf| import(folder, perf));
    slowdown(folder, tools);
    instrumentation(folder);
    large_dwarf(folder);
}
