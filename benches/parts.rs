//! Times the recorder's parts and the file, by replaying real records of CPython as if many CPUs
//! had produced them.

mod measure;

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ::sampler::analyses::{self, samples::SampleRow};
use ::sampler::collect::{Collector, Output, Pipeline, Settings, Status};
use ::sampler::format::{Content, Encoder};
use ::sampler::machine;
use ::sampler::profile::{Rate, Run, Sample};
use ::sampler::records::{Batch, Input, Record, Stamp};
use ::sampler::sampler::{
    self, Child, Command, Consumer, Controls, Limits, Options, Session, Signals, Target,
};
use ::sampler::store::{self, FileSink};
use measure::{SAMPLER, interpreter, median, run};

const CPUS: u32 = 128;

/// The records of one run.
#[derive(Default)]
struct Capture {
    tasks: Batch,
    samples: Batch,
    run: Run,
}

impl Consumer for Capture {
    fn accept(&mut self, input: Input<'_>) {
        match input.record {
            Record::Sample(_) => self.samples.push(input),
            Record::Exit => {}
            _ => self.tasks.push(input),
        }
    }

    fn end_round(&mut self) {}

    fn wants_stop(&self) -> bool {
        false
    }

    fn set_paused(&mut self, _: bool) {}

    fn progress(&self) -> String {
        String::new()
    }
}

fn capture() -> Capture {
    let signals = Signals::block(|| {}).unwrap();
    let arguments = interpreter(8).split(' ').map(Into::into).collect();
    let mut child = Child::hold(
        &Command {
            arguments,
            environment: Vec::new(),
            user: None,
            is_recorded: true,
        },
        &signals,
    )
    .unwrap();
    let events = sampler::Catalog::of_this_machine()
        .parse(&["cpu-clock".to_owned()])
        .unwrap();
    let options = Options {
        events,
        rate: Some(Rate::Hertz(10_000)),
        from_exec: true,
        ..Options::default()
    };
    let session = Session::open(&Target::Launched(child.pid()), &options).unwrap();
    let mut capture = Capture {
        run: Run {
            events: session.setup.events.clone(),
            ..Run::default()
        },
        ..Capture::default()
    };
    child.release().unwrap();
    let controls = Controls {
        limits: &Limits::default(),
        signals: &signals,
        server: None,
        counter: None,
        note: |_| {},
    };
    sampler::run(session, Some(&mut child), controls, &mut capture).unwrap();
    signals.unblock();
    capture
}

fn output(
    capture: &Capture,
    file: impl Write + Send + 'static,
    status: Arc<Status>,
) -> (Settings, Output) {
    let run = Run {
        started: machine::calendar_now(),
        ..capture.run.clone()
    };
    let settings = Settings {
        run,
        origin: machine::monotonic_now(),
        ..Settings::default()
    };
    let output = Output::start(Box::new(FileSink::new(file).unwrap()), &settings, status).unwrap();
    (settings, output)
}

fn unwinder(capture: &Capture) {
    let (settings, output) = output(capture, std::io::sink(), Arc::default());
    let mut collector = Collector::new(settings, output, analyses::start);
    capture
        .tasks
        .iter()
        .for_each(|input| collector.accept(&input));
    let (mut frames, count, mut batch) = (0, capture.samples.iter().count(), Batch::default());
    // As in the recorder, each sample has just been copied into a batch.
    let pass = |_| {
        let (mut spent, mut samples) = (Duration::ZERO, capture.samples.iter().peekable());
        frames = 0;
        while samples.peek().is_some() {
            samples
                .by_ref()
                .take(128)
                .for_each(|input| batch.push(input));
            let start = Instant::now();
            batch.drain(|input| {
                if let Record::Sample(sample) = input.record {
                    frames += collector.count_frames(input.stamp, &sample);
                }
            });
            spent += start.elapsed();
        }
        spent.as_nanos() as f64 / frames as f64
    };
    let nanoseconds = median((0..9).map(pass));
    println!(
        "unwinding: {nanoseconds:.1} ns a frame, over {count} samples of {} frames",
        frames / count
    );
}

fn process_cpu() -> Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_PROCESS_CPUTIME_ID)
        .unwrap()
        .into()
}

fn resident_mib() -> f64 {
    sampler::status_field("self", "RssAnon")
        .unwrap()
        .trim_end_matches(" kB")
        .parse::<f64>()
        .unwrap()
        / 1024.0
}

/// Feeds the whole pipeline as fast as it takes them, and copies the file at each number of
/// samples.
fn recorder(capture: &Capture, folder: &Path, sizes: [u64; 2]) {
    let (status, memory) = (Arc::new(Status::default()), resident_mib());
    let (settings, output) = output(
        capture,
        File::create(folder.join("growing")).unwrap(),
        status.clone(),
    );
    let (origin, mut pipeline) = (
        settings.origin,
        Pipeline::start(settings, output, analyses::start).unwrap(),
    );
    capture
        .tasks
        .iter()
        .for_each(|input| pipeline.accept(input));
    let (mut samples, mut sent) = (
        std::iter::repeat_with(|| capture.samples.iter().enumerate()).flatten(),
        0,
    );
    for size in sizes {
        let (start, cpu, count) = (Instant::now(), process_cpu(), (size - sent) as f64);
        while sent < size {
            let (index, Input { stamp, record }) = samples.next().unwrap();
            let cpu = index as u32 % CPUS;
            let stamp = Stamp {
                time: origin + sent * 1_000_000_000 / 997 / u64::from(CPUS),
                tid: stamp.pid + cpu as i32,
                cpu,
                ..stamp
            };
            pipeline.accept(Input { stamp, record });
            sent += 1;
            while sent % 256 == 0 && sent - status.samples.load(Relaxed) > 1024 {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
        let (rate, each) = (
            count / start.elapsed().as_secs_f64(),
            (process_cpu() - cpu).as_secs_f64() * 1e6 / count,
        );
        let (busy, used, lost) = (
            rate / 997.0,
            resident_mib() - memory,
            status.lost.load(Relaxed),
        );
        println!(
            "recorder, up to {size} samples: {each:.2} µs of CPU each, enough for {busy:.0} busy \
             CPUs, {used:.0} MiB, {lost} lost"
        );
        fs::copy(folder.join("growing"), folder.join(size.to_string())).unwrap();
    }
    pipeline
        .finish(machine::monotonic_now(), Default::default())
        .unwrap();
}

fn file(path: &Path) {
    let (profile, mut samples) = (
        store::read(path, File::open(path).unwrap()).unwrap(),
        Vec::with_capacity(2_000_000),
    );
    let row = |&Sample {
                   time,
                   weight,
                   thread,
                   stack,
                   cpu,
                   event,
                   ..
               }: &Sample| SampleRow {
        time,
        weight,
        thread,
        stack,
        cpu,
        event,
    };
    let start = Instant::now();
    profile
        .for_each_sample(0, 1, |sample| samples.push(row(sample)))
        .unwrap();
    let (reading, mut encoder, start) = (start.elapsed(), Encoder::new().unwrap(), Instant::now());
    for rows in samples.chunks(32_768) {
        let mut content = Content::default();
        content.extend(rows.iter().copied());
        encoder.continue_segment(content).unwrap();
    }
    let each = |time: Duration| time.as_nanos() as f64 / samples.len() as f64;
    println!(
        "file: {:.0} ns to write a sample and {:.0} ns to read one",
        each(start.elapsed()),
        each(reading)
    );
}

fn readers(folder: &Path, sizes: [u64; 2]) {
    for command in ["report --view hotspot", "report --view tree", "flamegraph"] {
        let [small, large] = sizes.map(|size| {
            let runs: Vec<_> = (0..3)
                .map(|_| {
                    run(
                        folder,
                        &format!("/usr/bin/time -f %M {SAMPLER} {command} -i {size}"),
                    )
                })
                .collect();
            let peak: f64 = runs[0].stderr.lines().last().unwrap().parse().unwrap();
            (median(runs.iter().map(|ran| ran.seconds)), peak / 1024.0)
        });
        let (ratio, [first, second]) = (
            large.0 / small.0,
            [small, large].map(|(time, peak)| format!("{time:.2} s and {peak:.0} MiB")),
        );
        println!(
            "{command}: {first} for {} samples, {second} for {} ({ratio:.1}x the time)",
            sizes[0], sizes[1]
        );
    }
}

fn main() {
    let (capture, folder, sizes) = (
        capture(),
        tempfile::tempdir().unwrap(),
        [1_000_000, 10_000_000],
    );
    unwinder(&capture);
    recorder(&capture, folder.path(), sizes);
    file(&folder.path().join(sizes[0].to_string()));
    readers(folder.path(), sizes);
}
