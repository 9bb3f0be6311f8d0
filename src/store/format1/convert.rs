//! Turns the values of format 1 into today's rows. `None` is a value that makes no sense.

use super::disk;
use crate::analyses::calls::streams::*;
use crate::analyses::marks::streams::*;
use crate::analyses::samples::SampleRow;
use crate::analyses::waits::{WaitRow, Waited};
use crate::format::Content;
use crate::profile::*;

/// The values whose differences these are.
fn sums<T: Into<i64>>(deltas: Vec<T>) -> impl Iterator<Item = u64> {
    deltas.into_iter().scan(0_u64, |sum, delta| {
        *sum = sum.wrapping_add_signed(delta.into());
        Some(*sum)
    })
}

fn same_length(lengths: &[usize]) -> Option<()> {
    lengths
        .iter()
        .all(|length| *length == lengths[0])
        .then_some(())
}

pub fn run(run: disk::Run) -> Run {
    let event = |disk::Event {
                     name,
                     unit,
                     rate,
                     precision,
                 }| {
        let rate = match rate {
            disk::Rate::Hertz(frequency) => Rate::Hertz(frequency),
            disk::Rate::Period(period) => Rate::Period(period),
            disk::Rate::Measured => Rate::Measured,
        };
        Event {
            name,
            unit: unit.into(),
            rate,
            precision,
        }
    };
    Run {
        recorder: run.recorder,
        target: run.target.into(),
        host: run.host.into(),
        kernel: run.kernel.into(),
        started: run.started,
        engine: Engine::Perf,
        stacks: run.stacks.into(),
        kernel_refused: run.kernel_refused,
        follows_tasks: run.follows_tasks,
        events: run.events.into_iter().map(event).collect(),
    }
}

pub fn progress(progress: disk::Progress) -> Progress {
    let disk::Progress {
        elapsed,
        lost,
        lost_task_records,
        throttled,
        finished,
        later_runs,
        counts,
        imported,
    } = progress;
    let count = |disk::Count {
                     value,
                     wanted,
                     running,
                     skipped,
                 }| Count {
        value,
        wanted,
        running,
        skipped,
    };
    let counts = counts.into_iter().map(count).collect();
    let imported =
        imported.map(|disk::Imported { is_whole, skipped }| Imported { is_whole, skipped });
    Progress {
        elapsed,
        lost,
        lost_task_records,
        throttled,
        finished,
        later_runs,
        counts,
        imported,
        ..Progress::default()
    }
}

pub fn tables(tables: disk::Tables, content: &mut Content) -> Option<()> {
    same_length(&[tables.frame_modules.len(), tables.frame_addresses.len()])?;
    same_length(&[tables.node_parents.len(), tables.node_frames.len()])?;
    let module = |disk::Module {
                      kind,
                      path,
                      build_id,
                      size,
                      modified,
                  }| Module {
        kind: kind.into(),
        path: path.into(),
        build_id,
        size,
        modified,
        checksum: 0,
        is_copy: false,
    };
    let process = |disk::Process { pid, name }| ProcessRow {
        serial: 0,
        process: Process {
            pid,
            name: name.into(),
        },
    };
    let thread = |disk::Thread { process, tid, name }| ThreadRow {
        serial: 0,
        thread: Thread {
            process: ProcessId(process),
            tid,
            name: name.into(),
        },
    };
    let process_name = |(id, name): (u32, disk::Bytes)| ProcessName {
        process: ProcessId(id),
        name: name.into(),
    };
    let thread_name = |(id, name): (u32, disk::Bytes)| ThreadName {
        thread: ThreadId(id),
        name: name.into(),
    };
    let frame = |(module, address)| Frame {
        module: ModuleId(module),
        address,
        version: 0,
    };
    let mut last = 0_u32;
    let node = |(code, frame): (i32, u32)| {
        let guess = last.wrapping_add(1);
        let parent = guess.wrapping_sub(code as u32);
        last = parent.max(guess);
        Node {
            parent: StackId(parent),
            frame: frame.checked_sub(1).map(FrameId),
        }
    };
    let join = |(anchor, callers)| Join {
        anchor: StackId(anchor),
        callers: StackId(callers),
    };
    let cause = |(kind, object): (disk::WaitKind, Option<disk::Bytes>)| Cause {
        kind: kind.into(),
        object: object.map(Into::into),
    };
    content.extend(tables.modules.into_iter().map(module));
    content.extend(tables.processes.into_iter().map(process));
    content.extend(tables.threads.into_iter().map(thread));
    content.extend(tables.process_names.into_iter().map(process_name));
    content.extend(tables.thread_names.into_iter().map(thread_name));
    content.extend(
        tables
            .frame_modules
            .into_iter()
            .zip(sums(tables.frame_addresses))
            .map(frame),
    );
    content.extend(
        tables
            .node_parents
            .into_iter()
            .zip(tables.node_frames)
            .map(node),
    );
    content.extend(tables.joins.into_iter().map(join));
    content.extend(tables.causes.into_iter().map(cause));
    Some(())
}

pub fn samples(samples: disk::Samples, content: &mut Content) -> Option<()> {
    let disk::Samples {
        times,
        weights,
        threads,
        stacks,
        cpus,
        events,
        waits,
    } = samples;
    same_length(&[
        times.len(),
        weights.len(),
        threads.len(),
        stacks.len(),
        cpus.len(),
        events.len(),
    ])?;
    let (mut highest, mut sample_rows, mut wait_rows) =
        (0_u32, Vec::with_capacity(times.len()), Vec::new());
    for (index, (time, weight)) in sums(times).zip(sums(weights)).enumerate() {
        let (half, is_new) = (stacks[index].div_ceil(2) as u32, stacks[index] % 2 == 1);
        highest = highest.wrapping_add(if is_new { half } else { 0 });
        let (stack, thread, cpu) = (
            StackId(if is_new { highest } else { half }),
            ThreadId(threads[index]),
            cpus[index],
        );
        match waits.get(index).copied().flatten() {
            None => sample_rows.push(SampleRow {
                time,
                weight,
                thread,
                stack,
                cpu,
                event: events[index],
            }),
            Some(disk::Wait {
                cause,
                count,
                longest,
            }) => {
                let wait = Wait {
                    cause: CauseId(cause),
                    count,
                    longest,
                    // A long wait came in parts, each with its length so far.
                    began: if count == 0 {
                        time.saturating_add(weight).saturating_sub(longest)
                    } else {
                        time
                    },
                    blame: None,
                };
                wait_rows.push(WaitRow::from(Waited {
                    start: time,
                    length: weight,
                    thread,
                    stack,
                    cpu,
                    wait,
                }));
            }
        }
    }
    content.extend(sample_rows);
    content.extend(wait_rows);
    Some(())
}

pub fn names(names: disk::Names, content: &mut Content) {
    let file = |disk::SourceFile { path, fingerprint }| SourceFile {
        path: path.into(),
        fingerprint: fingerprint.map(|(size, checksum)| Fingerprint { size, checksum }),
    };
    let function = |disk::Function {
                        module,
                        name,
                        file,
                        line,
                        variant,
                        named,
                    }| Function {
        module: ModuleId(module),
        name: name.into(),
        file: file.map(FileId),
        line,
        variant,
        named,
        particulars: Particulars {
            kind: FunctionKind::Unexamined,
            ..Particulars::default()
        },
    };
    let source = |disk::NameSource {
                      module,
                      description,
                      has_lines,
                      problems,
                  }| {
        (
            ModuleId(module),
            NameSource {
                description,
                has_lines,
                problems,
            },
        )
    };
    let chain = |(frame, depth)| Chain {
        frame: FrameId(frame),
        depth,
        callee: None,
    };
    let location = |((function, file), line): ((u64, u32), u64)| Location {
        function: FunctionId(function as u32),
        file: file.checked_sub(1).map(FileId),
        line: line as u32,
    };
    let locations = sums(names.location_functions)
        .zip(names.location_files)
        .zip(sums(names.location_lines));
    content.extend(names.restarts.then_some(NamesRestart));
    let converted = Names {
        files: names.files.into_iter().map(file).collect(),
        functions: names.functions.into_iter().map(function).collect(),
        sources: names.sources.into_iter().map(source).collect(),
        chains: names
            .frames
            .into_iter()
            .zip(names.depths)
            .map(chain)
            .collect(),
        locations: locations.map(location).collect(),
    };
    converted.write(content);
}

pub fn calls(calls: disk::Calls, content: &mut Content) {
    content.extend(
        calls
            .processes
            .into_iter()
            .map(|process| CountedProcess(ProcessId(process))),
    );
    for disk::Coverage {
        module,
        level,
        counted,
        skipped,
    } in calls.modules
    {
        let (module, level) = (ModuleId(module), level.into());
        content.push(CountedModule {
            module,
            level,
            counted: counted.len() as u32,
            skipped: skipped.len() as u32,
        });
        content.extend(sums(counted).map(CountedFunction));
        let function = |(frame, obstacle): (u32, disk::Obstacle)| SkippedFunction {
            frame: FrameId(frame),
            obstacle: obstacle.into(),
        };
        content.extend(skipped.into_iter().map(function));
    }
    for (time, edges) in calls.readings {
        content.extend(edges.into_iter().map(
            |disk::Edge {
                 process,
                 caller,
                 callee,
                 is_tail,
                 count,
             }| Edge {
                time,
                process: ProcessId(process),
                caller: FrameId(caller),
                callee: FrameId(callee),
                is_tail,
                count,
            },
        ));
    }
    content.push(CallLoss {
        missed: calls.missed,
        problem: None,
    });
    content.extend(calls.problems.into_iter().map(|text| CallLoss {
        missed: 0,
        problem: Some(text),
    }));
}

pub fn marks(marks: disk::Marks, content: &mut Content) -> Option<()> {
    let disk::Marks {
        dropped,
        costs,
        problems,
        texts,
        times,
        threads,
        kinds,
        numbers,
        firsts,
        seconds,
    } = marks;
    same_length(&[
        times.len(),
        threads.len(),
        kinds.len(),
        numbers.len(),
        firsts.len(),
        seconds.len(),
    ])?;
    content.push(MarkLoss {
        dropped,
        problem: None,
    });
    content.extend(problems.into_iter().map(|text| MarkLoss {
        dropped: 0,
        problem: Some(text.into()),
    }));
    content.extend(costs.into_iter().map(MarkCost));
    content.extend(texts.into_iter().map(|text| MarkText(text.into())));
    content.extend(sums(times).enumerate().map(|(at, time)| MarkRow {
        time,
        thread: ThreadId(threads[at]),
        kind: kinds[at].into(),
        number: numbers[at],
        texts: [firsts[at], seconds[at]],
    }));
    Some(())
}
