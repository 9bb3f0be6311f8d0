//! Reads files that the tests build byte by byte.

use std::io::Write;

use perf_event_open_sys::bindings as sys;
use proptest::prelude::*;

use super::*;
use crate::profile::Imported;
use crate::records::{ByteOrder, Record};

const FIELDS: u32 = sys::PERF_SAMPLE_IDENTIFIER
    | sys::PERF_SAMPLE_IP
    | sys::PERF_SAMPLE_TID
    | sys::PERF_SAMPLE_TIME
    | sys::PERF_SAMPLE_PERIOD;

/// A recording of `cpu-clock` with the id 1 and `page-faults` with the id 2.
#[derive(Clone, Copy, Default)]
struct Maker {
    order: ByteOrder,
    is_group: bool,
}

impl Maker {
    /// Each number comes with its size.
    fn bytes(self, numbers: &[(u64, usize)]) -> Vec<u8> {
        let encode = |&(value, size): &(u64, usize)| match self.order {
            ByteOrder::Little => value.to_le_bytes()[..size].to_vec(),
            ByteOrder::Big => value.to_be_bytes()[8 - size..].to_vec(),
        };
        numbers.iter().flat_map(encode).collect()
    }

    fn words(self, words: &[u64]) -> Vec<u8> {
        words
            .iter()
            .flat_map(|&word| self.bytes(&[(word, 8)]))
            .collect()
    }

    fn record(self, kind: u32, body: &[u8]) -> Vec<u8> {
        [
            &self.bytes(&[(kind.into(), 4), (2, 2), (8 + body.len() as u64, 2)]),
            body,
        ]
        .concat()
    }

    /// Larger than any kernel's, as a later perf's will be.
    fn attributes(self, config: u64) -> Vec<u8> {
        let fields = FIELDS
            | if self.is_group {
                sys::PERF_SAMPLE_READ
            } else {
                0
            };
        let format =
            sys::PERF_FORMAT_GROUP | sys::PERF_FORMAT_ID | sys::PERF_FORMAT_TOTAL_TIME_ENABLED;
        let mut bytes = [
            self.bytes(&[(1, 4), (256, 4)]),
            self.words(&[config, 1, fields.into(), format.into()]),
        ]
        .concat();
        bytes.resize(256, 0);
        bytes
    }

    /// `rest` starts with the period.
    fn sample(self, id: u64, time: u64, rest: &[u64]) -> Vec<u8> {
        let body = [
            self.words(&[id, 0x1000]),
            self.bytes(&[(7, 4), (8, 4)]),
            self.words(&[time]),
            self.words(rest),
        ];
        self.record(sys::PERF_RECORD_SAMPLE, &body.concat())
    }

    fn three_samples(self) -> Vec<u8> {
        let round = self.record(kind::FINISHED_ROUND, &[]);
        [
            self.sample(1, 30, &[3]),
            round.clone(),
            self.sample(2, 10, &[1]),
            round,
            self.sample(1, 40, &[4]),
        ]
        .concat()
    }

    fn pipe(self, records: &[u8]) -> Vec<u8> {
        let event = |config, id| {
            self.record(
                kind::ATTRIBUTES,
                &[self.attributes(config), self.words(&[id])].concat(),
            )
        };
        [
            &self.words(&[u64::from_le_bytes(*b"PERFILE2"), 16]),
            &event(0, 1),
            &event(2, 2),
            records,
        ]
        .concat()
    }

    fn file(self, records: &[u8], stated_size: usize) -> Vec<u8> {
        let header = [
            u64::from_le_bytes(*b"PERFILE2"),
            104,
            272,
            120,
            544,
            664,
            stated_size as u64,
            0,
            0,
            0,
            0,
            0,
            0,
            1,
            2,
        ];
        let event = |config, ids| [self.attributes(config), self.words(&[ids, 8])].concat();
        [
            &self.words(&header),
            &event(0, 104),
            &event(2, 112),
            records,
        ]
        .concat()
    }

    /// One stream, cut into records of `piece` bytes wherever that falls.
    fn compressed(self, kind: u32, records: &[u8], piece: usize) -> Vec<u8> {
        let wrap = |part: &[u8]| match kind {
            kind::COMPRESSED => self.record(kind, part),
            _ => self.record(
                kind,
                &[
                    &self.words(&[part.len() as u64]),
                    part,
                    &[0; 8][part.len() % 8..],
                ]
                .concat(),
            ),
        };
        zstd::encode_all(records, 1)
            .unwrap()
            .chunks(piece)
            .flat_map(wrap)
            .collect()
    }
}

/// A file, a pipe and a compressed pipe, each with a process that maps code, forks and exits.
pub fn seeds() -> Vec<Vec<u8>> {
    let maker = Maker::default();
    let task = maker.bytes(&[(7, 4), (8, 4)]);
    let record = |kind, parts: &[&[u8]]| maker.record(kind, &parts.concat());
    let records = [
        record(sys::PERF_RECORD_COMM, &[&task, b"app\0\0\0\0\0"]),
        record(
            sys::PERF_RECORD_MMAP,
            &[&task, &maker.words(&[0x1000, 0x1000, 0]), b"/no/app\0"],
        ),
        record(
            sys::PERF_RECORD_FORK,
            &[&maker.bytes(&[(9, 4), (7, 4), (9, 4), (8, 4), (20, 8)])],
        ),
        maker.three_samples(),
        record(
            sys::PERF_RECORD_EXIT,
            &[&maker.bytes(&[(7, 4), (1, 4), (8, 4), (1, 4), (50, 8)])],
        ),
    ]
    .concat();
    let packed = maker.compressed(kind::COMPRESSED, &records, 40);
    vec![
        maker.file(&records, records.len()),
        maker.pipe(&records),
        maker.pipe(&packed),
    ]
}

/// Each sample as `EVENT@TIME=PERIOD`.
fn read(bytes: &[u8]) -> anyhow::Result<(Vec<String>, Imported)> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    let ((mut reader, Description { run, .. }), mut samples) =
        (Reader::open(Source::File(file, Vec::new()), 0)?, Vec::new());
    while reader.advance(|input| {
        if let Record::Sample(sample) = input.record {
            samples.push(format!(
                "{}@{}={}",
                run.events[usize::from(sample.event)].name,
                input.stamp.time,
                sample.period
            ));
        }
    })? {}
    Ok((samples, reader.finish()))
}

const THREE: [&str; 3] = ["page-faults@10=1", "cpu-clock@30=3", "cpu-clock@40=4"];

#[test]
fn every_mode_and_byte_order_gives_the_same_samples_in_time_order() {
    for maker in [ByteOrder::Little, ByteOrder::Big].map(|order| Maker {
        order,
        is_group: false,
    }) {
        let packed = |kind| maker.compressed(kind, &maker.three_samples(), 11);
        for records in [
            maker.three_samples(),
            packed(kind::COMPRESSED),
            packed(kind::COMPRESSED_ALIGNED),
        ] {
            for bytes in [maker.pipe(&records), maker.file(&records, records.len())] {
                let (samples, outcome) = read(&bytes).unwrap();
                assert_eq!(
                    (samples, outcome.is_whole, outcome.skipped),
                    (THREE.map(String::from).into(), true, vec![])
                );
            }
        }
    }
}

#[test]
fn each_member_of_a_group_is_weighed_by_how_far_it_moved() {
    let maker = Maker {
        is_group: true,
        ..Maker::default()
    };
    let sample = |time, clock, faults| maker.sample(1, time, &[999, 2, 555, clock, 1, faults, 2]);
    let (samples, _) =
        read(&maker.pipe(&[sample(1, 100, 5), sample(2, 250, 5), sample(3, 300, 7)].concat()))
            .unwrap();
    assert_eq!(
        samples,
        [
            "cpu-clock@1=100",
            "page-faults@1=5",
            "cpu-clock@2=150",
            "cpu-clock@3=50",
            "page-faults@3=2"
        ]
    );
}

#[test]
fn a_short_or_unfinished_file_reads_up_to_its_last_whole_record() {
    let (maker, records) = (Maker::default(), Maker::default().three_samples());
    let short = &records[..records.len() - 1];
    for (bytes, count) in [
        (maker.file(&records, 0), 3),
        (maker.file(short, records.len()), 2),
        (maker.pipe(short), 2),
    ] {
        let (samples, outcome) = read(&bytes).unwrap();
        assert!(
            samples == THREE[..count] && !outcome.is_whole,
            "{samples:?}"
        );
    }
}

#[test]
fn what_is_unknown_is_skipped_by_its_size_and_reported() {
    let maker = Maker::default();
    let trace = [
        maker.record(kind::AUX_TRACE, &maker.words(&[24])),
        vec![0xff; 24],
    ]
    .concat();
    let records = [
        maker.record(200, &[1; 40]),
        trace,
        maker.sample(9, 5, &[1]),
        maker.three_samples(),
    ]
    .concat();
    let (samples, outcome) = read(&maker.pipe(&records)).unwrap();
    assert_eq!(samples, THREE);
    assert_eq!(
        outcome.skipped,
        [
            "1 record of hardware traces",
            "1 record of the unknown type 200",
            "1 sample of undeclared events"
        ]
    );
}

#[test]
fn a_decompression_bomb_is_refused() {
    let maker = Maker::default();
    let bomb = maker.compressed(
        kind::COMPRESSED,
        &maker.record(200, &[]).repeat(2 << 20),
        60_000,
    );
    assert!(
        read(&maker.pipe(&bomb))
            .unwrap_err()
            .to_string()
            .contains("decompression bomb")
    );
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn damage_anywhere_invents_no_samples(
        is_pipe: bool,
        flaws in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..6),
    ) {
        let (maker, records) = (Maker::default(), Maker::default().three_samples());
        let mut bytes = if is_pipe {
            maker.pipe(&records)
        } else {
            maker.file(&records, records.len())
        };
        flaws
            .into_iter()
            .for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        match read(&bytes) {
            Ok((samples, _)) => prop_assert!(samples.len() <= THREE.len()),
            Err(error) => prop_assert!(format!("{error:#}").contains("hint: "), "{error:#}"),
        }
    }
}
