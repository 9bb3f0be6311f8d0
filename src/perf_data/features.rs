//! What perf noted about the machine and the run. A file has these at its end, and a pipe as
//! records at its start.

use rustc_hash::FxHashMap;

use super::attributes::{self, Attributes};
use crate::arch::Arch;
use crate::records::{ByteOrder, Fields};
use crate::text::Text;

const BUILD_IDS: u64 = 2;
const HOST: u64 = 3;
const RELEASE: u64 = 4;
const MACHINE: u64 = 6;
const COMMAND: u64 = 11;
const EVENTS: u64 = 12;
const SAMPLE_TIMES: u64 = 21;
const CLOCK: u64 = 29;

/// The features that are read.
pub const USED: [u64; 8] = [
    BUILD_IDS,
    HOST,
    RELEASE,
    MACHINE,
    COMMAND,
    EVENTS,
    SAMPLE_TIMES,
    CLOCK,
];

/// Far more than the files that one machine maps.
const MOST_BUILD_IDS: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub struct Features {
    pub host: Option<Text>,
    /// As `uname -r` and `uname -m` print them.
    pub release: Option<Text>,
    pub machine: Option<Text>,
    pub(super) command: Vec<Text>,
    /// By path. `None` where one path had several, as it can with containers or a rebuild.
    pub(super) build_ids: FxHashMap<Text, Option<Vec<u8>>>,
    /// Each event's ids and name, in the order of the attributes.
    event_names: Vec<(Vec<u64>, Text)>,
    pub(super) last_sample_time: Option<u64>,
    pub clock: Option<ClockPair>,
}

fn string(fields: &mut Fields<'_>) -> Option<Text> {
    let length = fields.u32()?;
    Some(
        fields
            .order
            .read(fields.take(length.into())?)
            .c_string()
            .into(),
    )
}

impl Features {
    /// `None` if it is malformed. What was read until then is kept.
    pub(super) fn add(&mut self, feature: u64, mut fields: Fields<'_>) -> Option<()> {
        let fields = &mut fields;
        match feature {
            BUILD_IDS => {
                while !fields.rest().is_empty() {
                    let size = fields.order.read(fields.rest().get(6..)?).u16()?;
                    self.add_build_id(fields.order, fields.take(size.into())?)?;
                }
            }
            HOST => self.host = Some(string(fields)?),
            RELEASE => self.release = Some(string(fields)?),
            MACHINE => self.machine = Some(string(fields)?),
            COMMAND => {
                self.command = (0..fields.u32()?.min(4096))
                    .map(|_| string(fields))
                    .collect::<Option<_>>()?
            }
            EVENTS => {
                self.event_names.clear();
                let (count, size) = (fields.u32()?, fields.u32()?);
                for _ in 0..count.min(u16::MAX.into()) {
                    let (_attributes, id_count, name) =
                        (fields.take(size.into())?, fields.u32()?, string(fields)?);
                    self.event_names.push((
                        attributes::ids(fields.take(8 * u64::from(id_count))?, fields.order),
                        name,
                    ));
                }
            }
            SAMPLE_TIMES => {
                let (_first, last) = (fields.u64()?, fields.u64()?);
                self.last_sample_time = Some(last);
            }
            CLOCK => {
                let (_version, _clock) = (fields.u32()?, fields.u32()?);
                self.clock = Some(ClockPair {
                    calendar: fields.u64()?,
                    clock: fields.u64()?,
                });
            }
            _ => {}
        }
        Some(())
    }

    pub(super) fn add_build_id(&mut self, order: ByteOrder, record: &[u8]) -> Option<()> {
        const HAS_SIZE: u16 = 1 << 15;
        let mut fields = order.read(record);
        let (_kind, misc, _size, _pid) =
            (fields.u32()?, fields.u16()?, fields.u16()?, fields.u32()?);
        let (id, path) = (fields.take(24)?, Text::from(fields.c_string()));
        // Before perf 5.10 a shorter id was padded with zeros.
        let unpadded = [8, 16]
            .into_iter()
            .find(|&size| id[size..20].iter().all(|&byte| byte == 0))
            .unwrap_or(20);
        let id = id.get(
            ..if misc & HAS_SIZE != 0 {
                id[20].into()
            } else {
                unpadded
            },
        )?;
        if id.iter().any(|&byte| byte != 0) && self.build_ids.len() < MOST_BUILD_IDS {
            let known = self
                .build_ids
                .entry(path)
                .or_insert_with(|| Some(id.to_vec()));
            known.take_if(|known| known != id);
        }
        Some(())
    }

    pub fn build_id(&self, path: &Text) -> Option<&[u8]> {
        self.build_ids.get(path)?.as_deref()
    }

    pub(super) fn name_events(&self, all: &mut [Attributes]) {
        for (index, (ids, name)) in self.event_names.iter().enumerate() {
            let by_id = ids.first().and_then(|id| {
                all.iter()
                    .position(|attributes| attributes.ids.first() == Some(id))
            });
            if let Some(attributes) = all.get_mut(by_id.unwrap_or(index)) {
                attributes.name.get_or_insert_with(|| name.clone());
            }
        }
    }

    /// `None` for a machine whose stacks we can't unwind. Without the feature, the registers that
    /// were asked for tell.
    pub(super) fn arch(&self, register_mask: u64) -> Option<Arch> {
        match self.machine.as_ref().map(Text::bytes) {
            Some(b"x86_64" | b"amd64" | [b'i', _, b'8', b'6']) => Some(Arch::X86_64),
            Some(b"aarch64" | b"arm64") => Some(Arch::Aarch64),
            Some(_) => None,
            None if register_mask & Arch::Aarch64.perf_mask() == Arch::Aarch64.perf_mask() => {
                Some(Arch::Aarch64)
            }
            None => Some(if register_mask >> 16 == 0xff {
                Arch::X86_64
            } else {
                Arch::HOST
            }),
        }
    }
}

/// One moment, in nanoseconds since 1970 and on the records' clock.
#[derive(Clone, Copy, Debug)]
pub struct ClockPair {
    pub calendar: u64,
    pub clock: u64,
}
