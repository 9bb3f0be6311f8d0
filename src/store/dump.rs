//! Prints what a file holds, chunk by chunk, going only by the names and types that are in it.

use std::io::{self, Write};

use crate::format::{Blocks, StoredBlock, Values};
use crate::profile::{StoredFile, StoredSegment};
use crate::text::{Text, printable};

/// `with_rows` adds the values to the sizes.
pub fn dump(file: &StoredFile, with_rows: bool, output: &mut dyn Write) -> io::Result<()> {
    for segment in &file.segments {
        let header = &segment.header;
        writeln!(
            output,
            "segment {} of run {:016x}, opened at {} ns",
            header.number, header.run_id, header.start
        )?;
        for offset in
            segment.chunks_with(&Vec::from_iter(segment.chunks.keys().map(String::as_str)))
        {
            writeln!(output, "  chunk at {offset}")?;
            dump_chunk(segment, offset, with_rows, output)?;
        }
    }
    file.damaged_at
        .map_or(Ok(()), |offset| writeln!(output, "damaged at {offset}"))
}

fn dump_chunk(
    segment: &StoredSegment,
    offset: u64,
    with_rows: bool,
    output: &mut dyn Write,
) -> io::Result<()> {
    let mut print = |block: StoredBlock<'_>| dump_block(&block, with_rows, output);
    match segment.blocks(offset) {
        Some(Blocks::Packed(packed)) => packed.blocks().try_for_each(print),
        Some(Blocks::Converted(content)) => {
            crate::format::repack(content, |packed| packed.blocks().try_for_each(&mut print))
        }
        None => writeln!(output, "    makes no sense"),
    }
}

fn dump_block(block: &StoredBlock<'_>, with_rows: bool, output: &mut dyn Write) -> io::Result<()> {
    let sizes = block
        .columns
        .iter()
        .map(|column| match column.entry.packed_size {
            0 => format!(" {}={}", printable(column.name), column.entry.unpacked_size),
            packed => format!(
                " {}={}>{packed}",
                printable(column.name),
                column.entry.unpacked_size
            ),
        });
    writeln!(
        output,
        "    {}: {} rows; bytes:{}",
        printable(block.stream),
        block.rows,
        String::from_iter(sizes)
    )?;
    if !with_rows {
        return Ok(());
    }
    let columns: Vec<_> = block
        .columns
        .iter()
        .map(|column| (printable(column.name), cells(column.values())))
        .collect();
    for row in 0..block.rows {
        let fields = columns
            .iter()
            .map(|(name, cells)| format!(" {name}={}", cells.get(row).map_or("?", String::as_str)));
        writeln!(output, "     {}", String::from_iter(fields))?;
    }
    Ok(())
}

fn cells(values: Option<Values<'_>>) -> Vec<String> {
    match values {
        Some(Values::Numbers(numbers)) => numbers
            .into_iter()
            .map(|number| (number as i64).to_string())
            .collect(),
        Some(Values::Texts { lengths, bytes }) => {
            let mut rest = bytes.as_slice();
            let text = |length| {
                Some(format!(
                    "{:?}",
                    Text::from(rest.split_off(..length as usize)?)
                ))
            };
            lengths.into_iter().map_while(text).collect()
        }
        Some(Values::Words {
            positions,
            dictionary,
        }) => positions
            .into_iter()
            .map_while(|position| Some(printable(dictionary.get(position)?).into_owned()))
            .collect(),
        Some(Values::Unknown) | None => Vec::new(),
    }
}
