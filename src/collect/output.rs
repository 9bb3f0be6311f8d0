//! Gives out ids and buffers what goes into the file. One thread names the frames and another compresses and writes.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};

use rustc_hash::{FxHashMap, FxHashSet};

use super::Settings;
use crate::profile::*;
use crate::records::Marker;
use crate::symbolize::{Binary, RecordedKernel, Search, Symbolizer};
use crate::text::Text;

/// The buffer is written out at this size at the latest, which keeps every chunk within the format's limit.
const LARGEST_BUFFER: u64 = 16 << 20;

/// How many frames are named between two chunks of names.
const FRAMES_A_CHUNK: usize = 16_384;

/// What other threads may want to know while a recording is made.
#[derive(Default)]
pub struct Gauges {
    pub samples: AtomicU64,
    pub lost: AtomicU64,
    pub bytes: AtomicU64,
    pub is_paused: AtomicBool,
    /// A limit was reached, or the file can't be written.
    pub wants_stop: AtomicBool,
    /// About how many bytes are on their way to the file.
    promised: AtomicU64,
}

enum Job {
    Module(ModuleId, Module, Result<Arc<Binary>, String>),
    Kernel(ModuleId, Box<RecordedKernel>),
    Frames(ModuleId, Vec<(FrameId, u64)>),
    Generated(ModuleId, Vec<(FrameId, Option<Text>)>),
    /// The jobs so far belong together.
    Flush,
    Finish(Progress),
}

/// Upper estimates of what an entry takes in the file, for `--max-size`. A frame's includes its names.
const SAMPLE_BYTES: u64 = 6;
const NODE_BYTES: u64 = 3;
const FRAME_BYTES: u64 = 40;

pub struct Output {
    pub progress: Progress,
    pub calls: Calls,
    pub marks: Marks,
    caveats: FxHashSet<Text>,
    tables: Tables,
    samples: Samples,
    jobs: Vec<Job>,
    unnamed: FxHashMap<ModuleId, Vec<(FrameId, u64)>>,
    module_ids: FxHashMap<Module, ModuleId>,
    /// How many processes, threads, frames and nodes have been given ids.
    counts: [usize; 4],
    samples_left: u64,
    buffer_size: u64,
    max_size: u64,
    gauges: Arc<Gauges>,
    /// Each with the bytes that were promised for it.
    chunks: mpsc::SyncSender<(Chunk, u64)>,
    namer: mpsc::Sender<Job>,
}

/// Gives the file back when it is complete, or the first error in writing it.
pub type Written<W> = JoinHandle<io::Result<Writer<W>>>;

impl Output {
    pub fn start<W: Write + Send + 'static>(
        mut writer: Writer<W>,
        settings: &Settings,
        gauges: Arc<Gauges>,
    ) -> io::Result<(Self, Written<W>)> {
        let (chunks, to_write) = mpsc::sync_channel::<(Chunk, u64)>(16);
        let (namer, to_name) = mpsc::channel();
        let (shared, named) = (gauges.clone(), chunks.clone());
        Builder::new().name("name".into()).stack_size(64 << 20).spawn(move || name(to_name, &named))?;
        let written = Builder::new().name("write".into()).spawn(move || {
            for (chunk, promised) in to_write {
                writer.write(&chunk).inspect_err(|_| shared.wants_stop.store(true, Relaxed))?;
                shared.bytes.store(writer.written(), Relaxed);
                shared.promised.fetch_sub(promised, Relaxed);
                if matches!(chunk, Chunk::Progress(Progress { finished: true, .. })) {
                    break;
                }
            }
            Ok(writer)
        })?;
        let (progress, tables, samples, jobs, unnamed, module_ids, counts) = Default::default();
        let max_size = settings.max_size.unwrap_or(u64::MAX);
        // Small steps let the estimate of the file's size be corrected before it reaches the limit.
        let buffer_size = settings.buffer_size.min(LARGEST_BUFFER).min(max_size);
        let samples_left = settings.max_samples.unwrap_or(u64::MAX);
        let output = Self {
            progress,
            calls: Calls::default(),
            marks: Marks::default(),
            caveats: FxHashSet::default(),
            tables,
            samples,
            jobs,
            unnamed,
            module_ids,
            counts,
            samples_left,
            buffer_size,
            max_size,
            gauges,
            chunks,
            namer,
        };
        Ok((output, written))
    }

    fn next_id(&mut self, kind: usize) -> usize {
        self.counts[kind] += 1;
        self.counts[kind] - 1
    }

    pub fn module(&mut self, module: &Module, binary: Result<Arc<Binary>, String>) -> ModuleId {
        let next = ModuleId::new(self.module_ids.len());
        *self.module_ids.entry(module.clone()).or_insert_with(|| {
            self.tables.modules.push(module.clone());
            self.jobs.push(Job::Module(next, module.clone(), binary));
            next
        })
    }

    /// Names the module's frames from this, and not from the running kernel.
    pub fn use_kernel(&mut self, module: ModuleId, kernel: RecordedKernel) {
        self.jobs.push(Job::Kernel(module, Box::new(kernel)));
    }

    pub fn process(&mut self, process: Process) -> ProcessId {
        self.tables.processes.push(process);
        ProcessId::new(self.next_id(0))
    }

    pub fn thread(&mut self, thread: Thread) -> ThreadId {
        self.tables.threads.push(thread);
        ThreadId::new(self.next_id(1))
    }

    pub fn rename_process(&mut self, process: ProcessId, name: Text) {
        self.tables.process_names.push((process, name));
    }

    pub fn rename_thread(&mut self, thread: ThreadId, name: Text) {
        self.tables.thread_names.push((thread, name));
    }

    pub fn frame(&mut self, module: ModuleId, address: u64) -> FrameId {
        let frame = self.frame_named_later(module, address);
        self.unnamed.entry(module).or_default().push((frame, address));
        frame
    }

    /// A frame for [`Self::name_generated`] to name.
    pub fn frame_named_later(&mut self, module: ModuleId, address: u64) -> FrameId {
        self.tables.frames.push(Frame { module, address });
        FrameId::new(self.next_id(2))
    }

    pub fn name_generated(&mut self, module: ModuleId, names: Vec<(FrameId, Option<Text>)>) {
        self.jobs.extend(names.chunks(FRAMES_A_CHUNK).map(|names| Job::Generated(module, names.to_vec())));
    }

    pub fn node(&mut self, node: Node) -> StackId {
        self.tables.nodes.push(node);
        StackId::new(Ending::ROOTS + self.next_id(3))
    }

    pub fn join(&mut self, anchor: StackId, callers: StackId) {
        self.tables.joins.push((anchor, callers));
        self.flush_if_full();
    }

    pub fn cause(&mut self, cause: Cause) {
        self.tables.causes.push(cause);
    }

    /// Each is kept once, however many runs have it.
    pub fn caveat(&mut self, text: Text) {
        if self.caveats.insert(text.clone()) {
            self.send(Chunk::Caveat(text), 0);
        }
    }

    pub fn add_calls(&mut self, time: u64, edges: Vec<Edge>) {
        self.calls.readings.push((time, edges));
        if self.calls.readings.iter().map(|(_, edges)| edges.len()).sum::<usize>() > 50_000 {
            self.flush();
        }
    }

    pub fn mark(&mut self, time: u64, thread: ThreadId, marker: Marker) {
        self.marks.push(time, thread, marker);
        self.watch_limits();
    }

    /// Time that was measured belongs to the recording even if no more samples do.
    pub fn measured(&mut self, sample: Sample) {
        self.samples.0.push(sample);
        self.flush_if_full();
    }

    pub fn lose_samples(&mut self, count: u64) {
        if !self.is_full() {
            self.progress.lost = self.progress.lost.saturating_add(count);
            self.gauges.lost.store(self.progress.lost, Relaxed);
        }
    }

    /// Whether a limit has been reached, so that no more samples are wanted.
    pub fn is_full(&self) -> bool {
        self.samples_left == 0
    }

    pub fn sample(&mut self, sample: Sample) {
        self.samples.0.push(sample);
        self.samples_left -= u64::from(sample.event == 0);
        self.gauges.samples.store(self.gauges.samples.load(Relaxed) + 1, Relaxed);
        self.watch_limits();
    }

    fn watch_limits(&mut self) {
        let expected =
            self.gauges.bytes.load(Relaxed) + self.gauges.promised.load(Relaxed) + self.estimates().iter().sum::<u64>();
        if self.is_full() || expected >= self.max_size {
            self.samples_left = 0;
            self.gauges.wants_stop.store(true, Relaxed);
        }
        self.flush_if_full();
    }

    /// For the buffered nodes, samples and frames.
    fn estimates(&self) -> [u64; 3] {
        [
            (self.tables.nodes.len(), NODE_BYTES),
            (self.samples.0.len() + self.marks.size() / 64, SAMPLE_BYTES),
            (self.tables.frames.len(), FRAME_BYTES),
        ]
        .map(|(count, each)| count as u64 * each)
    }

    fn flush_if_full(&mut self) {
        let Tables { frames, nodes, joins, .. } = &self.tables;
        let used = size_of_val(&self.samples.0[..])
            + size_of_val(&frames[..])
            + size_of_val(&nodes[..])
            + size_of_val(&joins[..]);
        if (used + self.marks.size()) as u64 >= self.buffer_size {
            self.flush();
        }
    }

    /// This waits when the disk does. After an error the writer is gone, and what is sent is dropped.
    fn send(&self, chunk: Chunk, promised: u64) {
        self.gauges.promised.fetch_add(promised, Relaxed);
        let _ = self.chunks.send((chunk, promised));
    }

    fn flush(&mut self) {
        let [nodes, samples, _] = self.estimates();
        if !self.tables.is_empty() {
            let tables = std::mem::take(&mut self.tables);
            self.send(Chunk::Tables(tables), nodes);
        }
        if !self.samples.0.is_empty() {
            let buffer = std::mem::take(&mut self.samples);
            self.send(Chunk::Samples(buffer), samples);
        }
        if !self.marks.is_empty() {
            let marks = std::mem::take(&mut self.marks);
            self.send(Chunk::Marks(marks), 0);
        }
        if !self.calls.is_empty() {
            let calls = std::mem::take(&mut self.calls);
            self.send(Chunk::Calls(calls), 0);
        }
        // The frames' chunk is on its way, so their names can't get ahead of it.
        for (module, frames) in self.unnamed.drain() {
            self.gauges.promised.fetch_add(FRAME_BYTES * frames.len() as u64, Relaxed);
            self.jobs.extend(frames.chunks(FRAMES_A_CHUNK).map(|frames| Job::Frames(module, frames.to_vec())));
        }
        if !self.jobs.is_empty() {
            self.jobs.drain(..).chain([Job::Flush]).for_each(|job| drop(self.namer.send(job)));
        }
    }

    pub fn flush_with_progress(&mut self) {
        self.flush();
        self.send(Chunk::Progress(self.progress.clone()), 0);
    }

    /// The last word goes by way of the naming thread, so that a finished file has all its names.
    pub fn finish(mut self, counts: Vec<Count>) {
        self.flush_with_progress();
        let _ = self.namer.send(Job::Finish(Progress { finished: true, counts, ..self.progress }));
    }
}

/// The queue of jobs needs no bound of its own: each distinct address passes through it once.
fn name(jobs: mpsc::Receiver<Job>, chunks: &mpsc::SyncSender<(Chunk, u64)>) {
    let mut symbolizer = Symbolizer::new(Search::default());
    let (mut count, mut promised) = (0, 0);
    for job in jobs {
        match job {
            Job::Module(id, module, binary) => symbolizer.add_module(id, module, binary),
            Job::Kernel(id, kernel) => symbolizer.use_kernel(id, *kernel),
            Job::Frames(id, frames) => {
                symbolizer.name_frames(id, &frames, |_| false);
                (count, promised) = (count + frames.len(), promised + FRAME_BYTES * frames.len() as u64);
            }
            Job::Generated(id, names) => {
                symbolizer.name_generated(id, &names);
                count += names.len();
            }
            Job::Flush => count = FRAMES_A_CHUNK,
            Job::Finish(progress) => {
                let _ = chunks.send((Chunk::Progress(progress), 0));
                // The process is about to end, and taking parsed DWARF apart would only delay that.
                return if cfg!(fuzzing) { drop(symbolizer) } else { std::mem::forget(symbolizer) };
            }
        }
        if count >= FRAMES_A_CHUNK {
            let names = symbolizer.take();
            if !names.is_empty() && chunks.send((Chunk::Names(names), promised)).is_err() {
                return;
            }
            (count, promised) = (0, 0);
        }
    }
}
