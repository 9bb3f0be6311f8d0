//! Drives an import: reads records, takes in those that describe the run, and passes the others on
//! in time order.

use anyhow::{Result, bail};
use perf_event_open_sys::bindings as sys;

use super::attributes::{self, Attributes, Flag};
use super::blocks::{Memory, Raw};
use super::header::{Header, Source};
use super::queue::{Queue, Waiting};
use super::stream::{Flaw, Stream};
use super::translate::{self, Lost, Translator};
use super::{Features, events, kind};
use crate::profile::{Imported, MOST_EVENTS, Run, StackMode};
use crate::records::{ByteOrder, Input, Record, Stamp};
use crate::text::Text;

/// The most memory that records take while they wait for their turn.
const MOST_WAITING: usize = 256 << 20;
/// A counter for each of 1,024 events on each of 4,096 CPUs.
const MOST_IDS: usize = 4 << 20;

struct Part {
    stream: Stream,
    /// The time of its latest record, until it has ended.
    latest: Option<u64>,
}

pub struct Reader {
    order: ByteOrder,
    streams: Vec<Part>,
    memory: Memory,
    queue: Queue,
    translator: Translator,
    /// Whether the list of events has been settled.
    has_started: bool,
    size: Option<u64>,
    is_unfinished: bool,
}

pub struct Description {
    pub run: Run,
    /// When the run started, on the records' clock.
    pub origin: u64,
    /// Whether that is perf's default clock.
    pub has_default_clock: bool,
    pub features: Features,
}

impl Reader {
    /// Reads as far as it takes to describe the run. `written` is when the file was, in nanoseconds
    /// since 1970.
    pub fn open(source: Source, written: u64) -> Result<(Self, Description)> {
        let Header {
            order,
            attributes,
            features,
            data,
            size,
            is_unfinished,
        } = Header::read(source)?;
        let memory = Memory::default();
        let streams = data
            .into_iter()
            .map(|input| Part {
                stream: Stream::new(input, order, &memory),
                latest: Some(0),
            })
            .collect();
        let (queue, mut translator) = (Queue::default(), Translator::default());
        translator.features = features;
        let mut reader = Self {
            order,
            streams,
            memory,
            queue,
            translator,
            has_started: false,
            size,
            is_unfinished,
        };
        attributes
            .into_iter()
            .try_for_each(|attributes| reader.add_attributes(attributes))?;
        reader.fill()?;
        reader.has_started = true;
        let description = reader.describe(written)?;
        Ok((reader, description))
    }

    fn describe(&mut self, written: u64) -> Result<Description> {
        let Translator {
            attributes,
            features,
            ..
        } = &mut self.translator;
        if attributes.is_empty() {
            bail!("it ends before it names any event\nhint: record again, or use an intact copy");
        }
        features.name_events(attributes);
        attributes.iter_mut().for_each(|one| {
            one.layout.arch = features.arch(one.layout.register_mask).unwrap_or_default()
        });
        let origin = self.queue.earliest.unwrap_or(0);
        let started = match features.clock {
            Some(pair) => pair.calendar.wrapping_add(origin).wrapping_sub(pair.clock),
            None => written.saturating_sub(
                features
                    .last_sample_time
                    .unwrap_or(self.queue.latest)
                    .saturating_sub(origin),
            ),
        };
        let has = |field| attributes.iter().any(|one| one.layout.has(field));
        let stacks = match (
            has(sys::PERF_SAMPLE_STACK_USER),
            has(sys::PERF_SAMPLE_CALLCHAIN),
        ) {
            (true, _) => StackMode::Dwarf,
            (false, true) => StackMode::FramePointers,
            (false, false) => StackMode::None,
        };
        let words = |words: Vec<Text>| {
            words
                .iter()
                .map(Text::bytes)
                .collect::<Vec<_>>()
                .join(&b' ')
                .into()
        };
        let program = features
            .command
            .first()
            .map_or("perf record".into(), Text::base_name);
        let run = Run {
            recorder: env!("CARGO_PKG_VERSION").to_owned(),
            target: words(
                [program]
                    .into_iter()
                    .chain(features.command.iter().skip(1).cloned())
                    .collect(),
            ),
            host: features.host.clone().unwrap_or_default(),
            kernel: words(
                features
                    .release
                    .iter()
                    .chain(&features.machine)
                    .cloned()
                    .collect(),
            ),
            started,
            stacks,
            events: events::list(attributes, &features.command),
            ..Run::default()
        };
        let has_default_clock = !attributes.iter().any(|one| one.has(Flag::UsesClock));
        Ok(Description {
            run,
            origin,
            has_default_clock,
            features: features.clone(),
        })
    }

    /// Passes on the next few inputs. False once there are no more.
    pub fn advance(&mut self, mut accept: impl FnMut(Input<'_>)) -> Result<bool> {
        self.fill()?;
        let has_more = self.queue.has_released();
        for waiting in std::iter::from_fn(|| self.queue.pop()).take(4096) {
            self.translator.translate(&waiting, &mut accept);
        }
        let Lost { reported, counted } = self.translator.lost;
        if !has_more && counted > reported {
            accept(Input {
                stamp: Stamp::default(),
                record: Record::LostSamples(counted - reported),
            });
        }
        Ok(has_more)
    }

    /// The bytes that have been read, and all of them if that is known.
    pub fn progress(&self) -> (u64, Option<u64>) {
        (
            self.streams.iter().map(|part| part.stream.bytes_read).sum(),
            self.size,
        )
    }

    pub fn finish(self) -> Imported {
        let has = |flaw| {
            self.streams
                .iter()
                .any(|part| part.stream.flaw == Some(flaw))
        };
        let mut skipped = self
            .translator
            .skipped
            .describe(&self.translator.attributes);
        skipped.extend(has(Flaw::Text).then(|| "text after the last record".to_owned()));
        Imported {
            is_whole: !(self.is_unfinished || has(Flaw::CutShort) || has(Flaw::Garbage)),
            skipped,
        }
    }

    /// Reads until some records are ready, or there are no more.
    fn fill(&mut self) -> Result<()> {
        while !self.queue.has_released() {
            if self.queue.len() > 0
                && self.memory.get() + self.queue.len() * size_of::<Waiting>() > MOST_WAITING
            {
                self.queue.release_older_half();
                break;
            }
            let open = self
                .streams
                .iter()
                .enumerate()
                .filter_map(|(index, part)| Some((part.latest?, index)));
            let Some((latest, index)) = open.min() else {
                self.queue.release_all();
                break;
            };
            self.streams[index].latest = match self.streams[index].stream.next()? {
                None => None,
                Some(record) if record.kind < kind::ATTRIBUTES => {
                    Some(self.enqueue(record).unwrap_or(latest))
                }
                Some(record) => self.take_in(&record).map(|()| Some(latest))?,
            };
        }
        Ok(())
    }

    /// Returns the record's time.
    fn enqueue(&mut self, record: Raw) -> Option<u64> {
        let Translator {
            attributes,
            ids,
            skipped,
            ..
        } = &mut self.translator;
        if !translate::is_used(record.kind) {
            skipped.record(record.kind);
            return None;
        }
        // perf makes sure that all events have their id in the same place. The records that it
        // makes up have none.
        let index = match attributes
            .first()
            .map(|first| first.layout.event_id(record.bytes()))
        {
            Some(Some(id @ 1..)) if attributes.len() > 1 => ids.get(&id).copied(),
            first => first.map(|_| 0),
        };
        let is_sample = record.kind == sys::PERF_RECORD_SAMPLE;
        let Some(index) = index.or((!is_sample && !attributes.is_empty()).then_some(0)) else {
            skipped.of_unknown_events += u64::from(is_sample);
            return None;
        };
        let time = attributes[index as usize]
            .layout
            .time(record.bytes())
            .unwrap_or(self.queue.latest);
        let time = if time == u64::MAX { 0 } else { time };
        self.queue.push(Waiting {
            time,
            attributes: index,
            record,
        });
        Some(time)
    }

    fn take_in(&mut self, record: &Raw) -> Result<()> {
        const NAME_UPDATE: u64 = 2;
        let (
            mut fields,
            Translator {
                attributes,
                ids,
                features,
                skipped,
                ..
            },
        ) = (self.order.read(record.body()), &mut self.translator);
        match record.kind {
            // The files of a folder have rounds of their own, which promise nothing about each
            // other.
            kind::FINISHED_ROUND if self.streams.len() == 1 => self.queue.end_round(),
            kind::ATTRIBUTES if !self.has_started => {
                match Attributes::parse(record.body(), self.order) {
                    Some((mut attributes, ids)) => {
                        attributes.ids = attributes::ids(ids, self.order);
                        self.add_attributes(attributes)?;
                    }
                    None => skipped.malformed += 1,
                }
            }
            kind::FEATURE => {
                _ = fields
                    .u64()
                    .and_then(|feature| features.add(feature, fields))
            }
            kind::BUILD_ID => _ = features.add_build_id(self.order, record.bytes()),
            kind::EVENT_UPDATE => {
                if let Some((NAME_UPDATE, id)) = fields.u64().zip(fields.u64())
                    && let Some(&index) = ids.get(&id)
                {
                    attributes[index as usize].name = Some(fields.c_string().into());
                }
            }
            // It gives only the `config`, which means something else for each type of event.
            kind::EVENT_TYPE => {
                let config = fields.u64();
                let is_its = |one: &&mut Attributes| {
                    one.kind == sys::PERF_TYPE_TRACEPOINT && Some(one.config) == config
                };
                attributes
                    .iter_mut()
                    .find(is_its)
                    .map(|one| one.name.get_or_insert(fields.c_string().into()));
            }
            other => skipped.record(other),
        }
        Ok(())
    }

    fn add_attributes(&mut self, new: Attributes) -> Result<()> {
        let Translator {
            attributes, ids, ..
        } = &mut self.translator;
        if attributes.len() >= MOST_EVENTS || ids.len() + new.ids.len() > MOST_IDS {
            bail!(
                "it has more than {MOST_EVENTS} events or {MOST_IDS} counters\nhint: record fewer \
                 events at once"
            );
        }
        ids.extend(new.ids.iter().map(|&id| (id, attributes.len() as u32)));
        attributes.push(new);
        Ok(())
    }
}
