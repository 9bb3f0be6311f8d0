//! The start of a perf.data file, and the sections that it points to.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail};

use super::attributes::{self, Attributes};
use super::features::{self, Features};
use crate::records::{ByteOrder, Fields};

/// A pipe's header is only the magic and this size.
const PIPE_HEADER: u64 = 16;
/// The most that is read of the attributes with their ids, and of each feature.
const LARGEST_SECTION: u64 = 64 << 20;

const DAMAGED: &str =
    "its header is damaged or cut short\nhint: record again, or use an intact copy";

/// Where the bytes come from.
pub enum Source {
    /// With the files that `perf record --threads` put beside it.
    File(File, Vec<File>),
    /// Only a recording in pipe mode can be read without seeking.
    Pipe(Box<dyn Read>),
}

fn byte_order(start: &[u8]) -> Option<ByteOrder> {
    match start.first_chunk()? {
        b"PERFILE2" => Some(ByteOrder::Little),
        b"2ELIFREP" => Some(ByteOrder::Big),
        _ => None,
    }
}

pub fn is_perf_data(start: &[u8]) -> bool {
    byte_order(start).is_some() || start.starts_with(b"PERFFILE")
}

/// Needs the first 16 bytes.
pub fn is_pipe_mode(start: &[u8]) -> bool {
    byte_order(start).and_then(|order| order.read(&start[8..]).u64()) == Some(PIPE_HEADER)
}

#[derive(Default)]
pub struct Header {
    pub order: ByteOrder,
    pub attributes: Vec<Attributes>,
    pub features: Features,
    /// The records: one stream for each file.
    pub data: Vec<Box<dyn Read>>,
    /// The size of them all, where that is known.
    pub size: Option<u64>,
    /// perf never came back to complete the header, or the file has lost its end.
    pub is_unfinished: bool,
}

/// A stretch of the file.
#[derive(Clone, Copy)]
struct Section {
    offset: u64,
    size: u64,
}

impl Header {
    pub fn read(source: Source) -> Result<Self> {
        let mut start = Vec::new();
        match source {
            Source::Pipe(mut pipe) => {
                pipe.by_ref().take(PIPE_HEADER).read_to_end(&mut start)?;
                let order = byte_order(&start)
                    .filter(|_| is_pipe_mode(&start))
                    .context(DAMAGED)?;
                Ok(Self {
                    order,
                    data: vec![pipe],
                    ..Self::default()
                })
            }
            Source::File(mut file, parts) => {
                file.rewind()?;
                (&file).take(104).read_to_end(&mut start)?;
                let Some(order) = byte_order(&start) else {
                    bail!(
                        "it has the format of perf before Linux 3.2\nhint: convert it with `perf \
                         inject -i OLD -o NEW`"
                    );
                };
                let (mut header, length) = (
                    Self {
                        order,
                        ..Self::default()
                    },
                    file.metadata()?.len(),
                );
                let Section { offset, size } = match is_pipe_mode(&start) {
                    true => Section {
                        offset: PIPE_HEADER,
                        size: length.saturating_sub(PIPE_HEADER),
                    },
                    false => header
                        .read_sections(&file, length, order.read(&start[8..]))
                        .context(DAMAGED)?,
                };
                file.seek(SeekFrom::Start(offset))?;
                header.size = Some(
                    parts
                        .iter()
                        .flat_map(File::metadata)
                        .fold(size, |sum, part| sum + part.len()),
                );
                header.data.push(Box::new(file.take(size)));
                header
                    .data
                    .extend(parts.into_iter().map(|part| Box::new(part) as _));
                Ok(header)
            }
        }
    }

    /// Returns the section of the records.
    fn read_sections(
        &mut self,
        file: &File,
        length: u64,
        mut fields: Fields<'_>,
    ) -> Option<Section> {
        let order = self.order;
        let place = |fields: &mut Fields<'_>| {
            Some(Section {
                offset: fields.u64()?,
                size: fields.u64()?,
            })
        };
        let load = |Section { offset, size }, limit: u64| {
            let mut bytes = vec![0; (size <= limit.min(length)).then_some(size)? as usize];
            file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
        };
        let (header_size, entry_size) = (fields.u64()?, fields.u64().filter(|&size| size > 16)?);
        let (entries, Section { offset, size }, _event_types) = (
            place(&mut fields)?,
            place(&mut fields)?,
            place(&mut fields)?,
        );
        let mut room = LARGEST_SECTION;
        for entry in load(entries, LARGEST_SECTION)?.chunks_exact(entry_size as usize) {
            let (own, ids) = entry.split_at(entry.len() - 16);
            let (mut attributes, ids) = (
                Attributes::parse(own, order)?.0,
                load(place(&mut order.read(ids))?, room)?,
            );
            room -= ids.len() as u64;
            attributes.ids = attributes::ids(&ids, order);
            self.attributes.push(attributes);
        }
        let present = length.checked_sub(offset)?;
        if size == 0 || size > present {
            self.is_unfinished = true;
            return Some(Section {
                offset,
                size: present,
            });
        }
        // The first headers ended before the bitmap of features. Each that is present has a place
        // after the records.
        let bitmap = fields.u64().filter(|_| header_size >= 104).unwrap_or(0);
        for (index, feature) in (0..64).filter(|bit| bitmap >> bit & 1 == 1).enumerate() {
            let entry = load(
                Section {
                    offset: offset + size + 16 * index as u64,
                    size: 16,
                },
                16,
            )
            .and_then(|entry| place(&mut order.read(&entry)));
            let entry = entry.filter(|entry| entry.offset.saturating_add(entry.size) <= length);
            self.is_unfinished |= entry.is_none();
            if let Some(content) = entry
                .filter(|_| features::USED.contains(&feature))
                .and_then(|at| load(at, LARGEST_SECTION))
            {
                self.features.add(feature, order.read(&content));
            }
        }
        Some(Section { offset, size })
    }
}
