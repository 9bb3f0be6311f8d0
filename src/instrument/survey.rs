//! Decodes a whole module, to learn every way into its code before any of it is replaced.

use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

use crate::address::LinkAddress;
use crate::elf::{CodeSymbol, Image};

/// No patch moves more of a function than this, so a jump inside one only matters if it lands
/// before.
pub const REACH: i64 = 160;

/// From one known start of code to the next.
#[derive(Default)]
pub struct Span {
    pub range: Range<LinkAddress>,
    /// Where a symbol or an unwind table says that its function ends.
    pub stated_end: Option<LinkAddress>,
    /// It is a function that decodes cleanly and holds no data, so its jumps really are jumps.
    pub is_plain: bool,
    /// It starts inside an instruction of the function before it.
    pub is_misaligned: bool,
    /// It has a jump whose targets are unknown: perhaps a tail call through a pointer.
    pub jumps_blindly: bool,
    pub jumps_to_plt: bool,
    pub switches_to_start: bool,
    pub calls_the_system: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Jump {
    pub to: LinkAddress,
    pub from: LinkAddress,
    pub end: LinkAddress,
    /// Its distance is the last byte, and not the last four.
    pub is_short: bool,
}

#[derive(Default)]
pub struct Survey {
    /// All but the last are sorted.
    pub spans: Vec<Span>,
    pub jumps: Vec<Jump>,
    pub calls: Vec<Jump>,
    /// The addresses that code or relocations take, and all those that control may reach other than
    /// by a plain jump.
    taken: Vec<LinkAddress>,
    pinned: Vec<LinkAddress>,
    /// Filler between functions, which never runs.
    pub padding: Vec<Range<LinkAddress>>,
    plt: Vec<Range<LinkAddress>>,
}

pub fn decoder(image: &Image, address: LinkAddress) -> Decoder<'_> {
    Decoder::with_ip(
        64,
        image.bytes_at(address).unwrap_or_default(),
        address.0,
        DecoderOptions::NONE,
    )
}

pub fn is_filler(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

pub fn never_goes_on(instruction: &Instruction) -> bool {
    use FlowControl::*;
    matches!(
        instruction.flow_control(),
        UnconditionalBranch | IndirectBranch | Return | Exception
    ) || instruction.mnemonic() == Mnemonic::Hlt
}

impl Survey {
    pub fn of(image: &Image, symbols: &[CodeSymbol<'_>]) -> Self {
        let plt = image
            .code_ranges()
            .into_iter()
            .filter(|range| image.stub(range.start).is_some())
            .collect();
        let mut survey = Self {
            spans: spans(image, symbols),
            plt,
            ..Self::default()
        };
        let code = survey
            .spans
            .first()
            .zip(survey.spans.last())
            .map(|(first, last)| first.range.start..last.range.end);
        let code = code.unwrap_or_default();
        survey.taken = image
            .relocated_addresses()
            .into_iter()
            .filter(|address| code.contains(address))
            .collect();
        survey
            .pinned
            .extend(symbols.iter().map(|symbol| symbol.start));
        survey.taken.extend(
            symbols
                .iter()
                .filter(|symbol| symbol.is_exported)
                .map(|symbol| symbol.start),
        );
        let mut read_as_data = Vec::new();
        for index in 0..survey.spans.len() {
            survey.decode(image, index, &code, &mut read_as_data);
        }
        for address in read_as_data {
            let index = survey
                .span_at(address)
                .filter(|&index| survey.spans[index].range.start != address);
            index
                .into_iter()
                .for_each(|index| survey.spans[index].is_plain = false);
        }
        survey.jumps.sort_unstable();
        survey.calls.sort_unstable();
        survey.taken.sort_unstable();
        survey.pinned.extend(
            survey
                .calls
                .iter()
                .map(|call| call.to)
                .chain(survey.taken.iter().copied()),
        );
        survey.pinned.sort_unstable();
        survey.pinned.dedup();
        let mut padding = std::mem::take(&mut survey.padding);
        padding.retain(|range| survey.jumps_into(range).is_empty() && !survey.is_pinned(range));
        Self { padding, ..survey }
    }

    pub fn span_at(&self, address: LinkAddress) -> Option<usize> {
        let index = self.spans.partition_point(|span| span.range.end <= address);
        self.spans
            .get(index)
            .filter(|span| span.range.start <= address)
            .map(|_| index)
    }

    pub fn jumps_into(&self, range: &Range<LinkAddress>) -> &[Jump] {
        leading_into(&self.jumps, range)
    }

    pub fn calls_of(&self, entry: LinkAddress) -> &[Jump] {
        leading_into(&self.calls, &(entry..entry.plus(1)))
    }

    /// Whether code or a relocation could make a pointer to `entry`.
    pub fn is_taken(&self, entry: LinkAddress) -> bool {
        self.taken.binary_search(&entry).is_ok()
    }

    pub fn is_pinned(&self, range: &Range<LinkAddress>) -> bool {
        self.pinned
            .get(
                self.pinned
                    .partition_point(|&address| address < range.start),
            )
            .is_some_and(|&first| first < range.end)
    }

    pub fn can_rewrite(&self, jump: &Jump) -> bool {
        let span = self.span_at(jump.from).map(|index| &self.spans[index]);
        span.is_some_and(|span| span.is_plain && span.stated_end.is_none_or(|end| jump.end <= end))
    }

    fn decode(
        &mut self,
        image: &Image,
        index: usize,
        code: &Range<LinkAddress>,
        read_as_data: &mut Vec<LinkAddress>,
    ) {
        let (range, stated_end) = (
            self.spans[index].range.clone(),
            self.spans[index].stated_end,
        );
        let (mut decoder, mut instruction, is_fixed) = (
            decoder(image, range.start),
            Instruction::default(),
            image.is_fixed(),
        );
        let (mut tables, mut blind_jumps, mut padding, mut is_clean) = (Vec::new(), 0, None, true);
        while decoder.can_decode() && decoder.ip() < range.end.0 {
            decoder.decode_out(&mut instruction);
            let (from, end) = (
                LinkAddress(instruction.ip()),
                LinkAddress(instruction.next_ip()),
            );
            let is_inside = stated_end.is_some_and(|stated| from < stated);
            is_clean &= !(instruction.is_invalid() && (is_inside || stated_end.is_none()));
            is_clean &= !(is_inside && Some(end) > stated_end);
            if !is_filler(&instruction) {
                padding = never_goes_on(&instruction)
                    .then_some(end)
                    .filter(|_| is_inside || stated_end.is_none());
            }
            if instruction.op0_kind() == OpKind::NearBranch64 {
                let to = LinkAddress(instruction.near_branch_target());
                let is_short = instruction.is_jmp_short() || instruction.is_jcc_short();
                if instruction.is_call_near() {
                    self.calls.push(Jump {
                        to,
                        from,
                        end,
                        is_short,
                    });
                } else if !is_short && !instruction.is_jmp_near() && !instruction.is_jcc_near() {
                    self.spans[index].switches_to_start |= to == range.start;
                    self.taken.push(to);
                } else if to < range.start.plus(REACH)
                    || to >= stated_end.unwrap_or(range.start).min(range.end)
                {
                    self.spans[index].jumps_to_plt |= self.plt.iter().any(|plt| plt.contains(&to));
                    self.jumps.push(Jump {
                        to,
                        from,
                        end,
                        is_short,
                    });
                }
                continue;
            }
            // Only in a program that is linked to a fixed place can a plain number be an address.
            let is_operand = instruction.is_ip_rel_memory_operand() || is_fixed;
            let operand = LinkAddress(instruction.memory_displacement64());
            let number = instruction
                .try_immediate(instruction.op_count().saturating_sub(1))
                .ok()
                .filter(|_| is_fixed);
            for address in is_operand
                .then_some(operand)
                .into_iter()
                .chain(number.map(LinkAddress))
            {
                if code.contains(&address) {
                    self.taken.push(address);
                    read_as_data.extend(instruction.is_ip_rel_memory_operand().then_some(address));
                }
                // A table is indexed where it is, or through a register that holds its address.
                let is_load = instruction.is_ip_rel_memory_operand()
                    && instruction.mnemonic() != Mnemonic::Lea;
                tables.extend((address.0 != 0 && !is_load).then_some(address));
            }
            blind_jumps += usize::from(instruction.flow_control() == FlowControl::IndirectBranch);
            self.spans[index].calls_the_system |= instruction.code() == Code::Syscall;
        }
        let is_overrun = decoder.ip() != range.end.0;
        if let Some(next) = self.spans.get_mut(index + 1) {
            next.is_misaligned = is_overrun && stated_end > Some(range.end);
        }
        self.spans[index].is_plain &= is_clean;
        let padding = padding.map(|start| start.max(stated_end.unwrap_or(start))..range.end);
        self.padding
            .extend(padding.filter(|padding| {
                !padding.is_empty() && !is_overrun && self.spans[index].is_plain
            }));
        if blind_jumps > 0 {
            tables.sort_unstable();
            tables.dedup();
            let found = tables
                .into_iter()
                .filter(|&table| self.pin_cases(image, index, table, code))
                .count();
            self.spans[index].jumps_blindly = found < blind_jumps;
        }
    }

    /// Reads `table` as each kind of jump table, and says whether it leads into the function. Too
    /// many targets do no harm.
    fn pin_cases(
        &mut self,
        image: &Image,
        index: usize,
        table: LinkAddress,
        code: &Range<LinkAddress>,
    ) -> bool {
        let (bytes, span) = (
            image.bytes_at(table).unwrap_or_default(),
            &mut self.spans[index],
        );
        let relative = bytes
            .as_chunks()
            .0
            .iter()
            .map(|entry| table.plus(i32::from_le_bytes(*entry).into()));
        let absolute = bytes
            .as_chunks()
            .0
            .iter()
            .map(|entry| LinkAddress(u64::from_le_bytes(*entry)));
        let cases: Vec<_> = cases(relative, &span.range, code)
            .chain(cases(absolute, &span.range, code))
            .collect();
        // A table of function pointers may hold the function itself.
        let is_table = cases.iter().any(|&case| case != span.range.start);
        span.switches_to_start |= is_table && cases.contains(&span.range.start);
        self.pinned.extend(
            cases
                .into_iter()
                .filter(|&case| case < span.range.start.plus(REACH)),
        );
        is_table
    }
}

/// Nothing says how long a table is. It is taken to end where it leaves the code, or has long left
/// the function.
fn cases(
    entries: impl Iterator<Item = LinkAddress>,
    function: &Range<LinkAddress>,
    code: &Range<LinkAddress>,
) -> impl Iterator<Item = LinkAddress> {
    const MOST_STRAYS: u32 = 300;
    let mut strays = 0;
    let goes_on = move |target: &LinkAddress| {
        strays = if function.contains(target) {
            0
        } else {
            strays + 1
        };
        strays < MOST_STRAYS && code.contains(target)
    };
    entries
        .take_while(goes_on)
        .filter(|target| function.contains(target))
}

fn leading_into<'a>(sorted: &'a [Jump], range: &Range<LinkAddress>) -> &'a [Jump] {
    let rest = &sorted[sorted.partition_point(|jump| jump.to < range.start)..];
    &rest[..rest.partition_point(|jump| jump.to < range.end)]
}

fn spans(image: &Image, symbols: &[CodeSymbol<'_>]) -> Vec<Span> {
    // Of several claims to one start, the first in this order is kept: sized symbols, unwind
    // entries, bare starts.
    let functions = || symbols.iter().filter(|symbol| symbol.is_function);
    let mut starts: Vec<_> = functions()
        .filter_map(|symbol| Some((symbol.start, Some(symbol.end?), true)))
        .collect();
    starts.extend(
        image
            .unwind_ranges()
            .into_iter()
            .map(|range| (range.start, Some(range.end), true)),
    );
    starts.extend(functions().map(|symbol| (symbol.start, None, true)));
    let sections = image.code_ranges();
    starts.extend(sections.iter().map(|section| (section.start, None, false)));
    starts.sort_by_key(|&(start, ..)| start);
    starts.dedup_by_key(|&mut (start, ..)| start);
    let span = |(index, &(start, stated_end, is_plain)): (
        usize,
        &(LinkAddress, Option<LinkAddress>, bool),
    )| {
        let section = sections.iter().find(|section| section.contains(&start))?;
        let end = starts
            .get(index + 1)
            .map_or(section.end, |&(next, ..)| next.min(section.end));
        Some(Span {
            range: start..end,
            stated_end,
            is_plain,
            ..Span::default()
        })
    };
    starts.iter().enumerate().filter_map(span).collect()
}
