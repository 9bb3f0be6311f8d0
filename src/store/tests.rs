//! Files with several segments, with data from a later version, and with nonsense in them.

use std::io::Write;

use proptest::prelude::*;

use super::testing::{Draft, file_of};
use super::*;
use crate::analyses::samples::SampleRow;
use crate::format::chunk::{Chunk, MUST_UNDERSTAND};
use crate::format::{Columns, Content, Row};
use crate::profile::*;

fn draft(number: u32, leaf: &str) -> Draft {
    let mut draft = Draft::new(&["cpu-clock"]);
    let start = u64::from(number) * 10_000_000;
    (
        draft.header.number,
        draft.progress.start,
        draft.progress.elapsed,
    ) = (number, start, start);
    draft.progress.lost = 1;
    draft.add("main", 0, None, &["main:2", leaf], 3);
    draft
}

fn three_segments() -> File {
    let segments = [draft(0, "work:5"), draft(1, "rest:7"), draft(2, "work:5")];
    file_of(
        &segments
            .map(|draft| draft.segment(Content::default()))
            .concat(),
    )
}

fn count_samples(profile: &Profile) -> usize {
    let mut count = 0;
    profile.for_each_sample(0, 1, |_| count += 1).unwrap();
    count
}

#[test]
fn what_several_segments_have_becomes_one_entry() {
    let profile = read(Path::new("data"), three_segments()).unwrap();
    assert_eq!(
        (
            profile.recordings.len(),
            profile.processes.len(),
            profile.threads.len()
        ),
        (1, 1, 1)
    );
    assert_eq!(
        (
            profile.frames.len(),
            profile.stack_count() - Ending::ROOTS,
            profile.functions.len()
        ),
        (3, 3, 3)
    );
    assert_eq!(
        (
            count_samples(&profile),
            profile.recordings[0].progress.lost,
            profile.elapsed()
        ),
        (9, 3, 23_000_000)
    );
}

#[test]
fn a_file_that_is_given_twice_is_two_runs() {
    let files = [(); 2].map(|()| open(Path::new("data"), three_segments()).unwrap());
    let profile = load(files.into(), |_, _| Vec::new()).unwrap();
    assert_eq!(
        (
            profile.recordings.len(),
            profile.threads.len(),
            count_samples(&profile)
        ),
        (2, 2, 18)
    );
}

#[test]
fn a_stretch_of_time_needs_only_its_segments() {
    let within = |time: Range<u64>| {
        let profile = load(
            vec![open(Path::new("data"), three_segments()).unwrap()],
            |_, _| vec![time],
        )
        .unwrap();
        assert!(profile.recordings[0].is_whole() && profile.elapsed() == 23_000_000);
        (count_samples(&profile), profile.functions.len())
    };
    assert_eq!(within(11_000_000..12_000_000), (3, 2));
    assert_eq!(within(12_000_000..u64::MAX), (6, 3));
    // The warning that it matches nothing says where the samples are.
    assert_eq!(within(50_000_000..u64::MAX), (9, 3));
}

#[test]
fn a_thread_has_its_last_name_whichever_stretch_is_read() {
    let mut rename = Content::default();
    rename.push(ThreadName {
        thread: ThreadId(0),
        name: "later".into(),
    });
    let segments = [
        draft(0, "work:5").segment(Content::default()),
        draft(1, "work:5").segment(rename),
    ];
    let file = open(Path::new("data"), file_of(&segments.concat())).unwrap();
    let profile = load(vec![file], |_, _| Vec::from_iter(Some(0..1))).unwrap();
    assert_eq!(
        (count_samples(&profile), profile.threads[0].name.to_string()),
        (3, "later".to_owned())
    );
}

#[test]
fn more_rows_or_events_than_any_recorder_writes_are_refused() {
    let mut empty = Content::default();
    empty.extend(vec![Function::default(); 100_000]);
    let profile = read(
        Path::new("data"),
        file_of(&draft(0, "work:5").segment(empty)),
    )
    .unwrap();
    assert!(profile.recordings[0].damaged_at.is_some() && count_samples(&profile) == 3);
    let run = |number| Draft::new(&[&format!("event{number}")]).segment(Content::default());
    let error = read(
        Path::new("data"),
        file_of(&Vec::from_iter((0..=MOST_EVENTS).flat_map(run))),
    )
    .err()
    .unwrap();
    assert!(
        error.to_string().contains("more than 1024 events"),
        "{error}"
    );
}

#[test]
fn every_prefix_opens_with_what_it_has() {
    let whole = three_segments();
    let mut counts = Vec::new();
    for length in (0..=whole.metadata().unwrap().len()).rev() {
        whole.set_len(length).unwrap();
        match read(Path::new("data"), whole.try_clone().unwrap()) {
            Ok(profile) => counts.push((count_samples(&profile), profile.recordings[0].damaged_at)),
            Err(error) => assert!(
                length < 400 && format!("{error:#}").contains("hint:"),
                "{length}: {error:#}"
            ),
        }
    }
    counts.dedup();
    assert_eq!(counts, [(9, None), (6, None), (3, None), (0, None)]);
}

#[derive(Clone, Default)]
struct FromTheFuture(u64);

impl Row for FromTheFuture {
    const STREAM: &'static str = "thoughts";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("depth", |row| &mut row.0);
    }
}

#[test]
fn an_unknown_stream_is_skipped_and_every_report_says_so() {
    let mut more = Content::default();
    more.push(FromTheFuture(7));
    let profile = read(
        Path::new("data"),
        file_of(&draft(0, "work:5").segment(more)),
    )
    .unwrap();
    assert!(profile.recordings[0].is_whole() && count_samples(&profile) == 3);
    let selection =
        crate::query::Selection::new(&profile, &Default::default(), crate::query::Apart::Nothing)
            .unwrap();
    let advice = format!(
        "{:?}",
        crate::views::advise(&selection, crate::views::Shows::OVERVIEW)
    );
    assert!(
        advice.contains("doesn't know, and leaves out: the stream thoughts"),
        "{advice}"
    );
}

#[test]
fn an_unknown_chunk_is_skipped_unless_it_must_be_understood() {
    let with = |kind| {
        let mut file = three_segments();
        file.write_all(
            &Chunk {
                kind,
                offset: 0,
                unpacked_size: 0,
                stored: b"new".into(),
            }
            .framed()
            .unwrap(),
        )
        .unwrap();
        read(Path::new("data"), file)
    };
    assert_eq!(
        Vec::from_iter(with(99).unwrap().skipped_in(0)),
        ["the chunks of type 99"]
    );
    assert!(format!("{:#}", with(MUST_UNDERSTAND | 99).err().unwrap()).contains("kind (99)"));
}

#[test]
fn names_that_are_appended_replace_those_of_every_segment() {
    let file = three_segments();
    let profile = read(Path::new("data"), file.try_clone().unwrap()).unwrap();
    let mut names = Names {
        functions: vec![Function {
            name: "better".into(),
            ..Function::default()
        }],
        ..Names::default()
    };
    names.push(FrameId(1), &[Location::default()]);
    append_names(&file, &profile, names).unwrap();
    let profile = read(Path::new("data"), file).unwrap();
    let name = |frame| {
        profile
            .function(profile.locations(FrameId(frame))[0].function)
            .name
            .to_string()
    };
    assert_eq!([0, 1, 2].map(name), ["main", "better", "rest"]);
    assert!(profile.recordings[0].is_whole() && profile.frames.len() == 3);
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn whatever_rows_refer_to_every_id_that_is_read_is_valid(rows in prop::collection::vec(
        (0..6_u8, 0..4_u32, 0..40_u32),
        0..4,
    )) {
        let mut more = Content::default();
        for (stream, small, large) in rows {
            match stream {
                0 => more.push(Frame {
                    module: ModuleId(small),
                    address: 9,
                    version: 0,
                }),
                1 => more.push(Node {
                    parent: StackId(large),
                    frame: small.checked_sub(1).map(FrameId),
                }),
                2 => more.push(Join {
                    anchor: StackId(large),
                    callers: StackId(31 + small),
                }),
                3 => {
                    let mut names = Names::default();
                    names.push(FrameId(small), &[]);
                    names.write(&mut more);
                }
                4 => more.push(ThreadRow {
                    serial: 1,
                    thread: Thread {
                        process: ProcessId(small),
                        ..Thread::default()
                    },
                }),
                _ => more.push(SampleRow {
                    thread: ThreadId(small),
                    stack: StackId(large),
                    ..SampleRow::default()
                }),
            }
        }
        let profile = read(
            Path::new("data"),
            file_of(&draft(0, "work:5").segment(more)),
        )
        .unwrap();
        let mut count = 0;
        let _ = profile.for_each_sample(0, 1, |sample| {
            count += 1;
            profile.process_of(sample.thread);
            profile.verdict(sample.stack, true);
            for location in profile
                .frames_of(sample.stack, true)
                .flat_map(|frame| profile.locations(frame))
            {
                assert!(profile.function(location.function).module.index() < profile.modules.len());
            }
        });
        prop_assert!(count >= 3);
    }
}
