//! Disassembles a function into basic blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{loops, switches};
use crate::address::LinkAddress;
use crate::elf::instructions::{self, Flow};
use crate::query::Cost;
use crate::symbolize::Listing;
use crate::text::Text;

/// The most of one function that is decoded.
const LARGEST_FUNCTION: u64 = 4 << 20;

/// How far to read from a sample in code that nothing gives an extent.
const BLIND_REACH: i64 = 64;

pub struct Instruction {
    pub address: LinkAddress,
    pub text: String,
    pub cost: Cost,
    pub source: Option<(Text, u32)>,
}

pub struct Block {
    pub address: LinkAddress,
    pub cost: Cost,
    pub instructions: Vec<Instruction>,
    /// How many loops it is in, and whether one starts here.
    pub loop_depth: u32,
    pub starts_loop: bool,
}

/// Covers each piece of the function that was seen. Where it was inlined, only its blocks of the
/// host are kept.
pub fn disassemble(
    listing: &mut Listing<'_>,
    name: &Text,
    costs: &BTreeMap<LinkAddress, Cost>,
) -> Vec<Block> {
    let mut pieces: Vec<Range<LinkAddress>> = Vec::new();
    for (&address, cost) in costs {
        // A caller's address is inside an instruction, so decoding can't start there.
        let blind = || (cost.samples > 0).then(|| address..address.plus(BLIND_REACH));
        match (listing.extent(address).or_else(blind), pieces.last_mut()) {
            (Some(piece), Some(last)) if piece.start < last.end => {
                last.end = last.end.max(piece.end)
            }
            (piece, _) => pieces.extend(piece),
        }
    }
    let mut blocks = Vec::new();
    for piece in pieces {
        let is_inlined = listing.name(piece.start).as_ref() != Some(name);
        let belongs = |block: &Block| {
            !is_inlined
                || block.cost.samples > 0
                || block.instructions.iter().any(|it| it.source.is_some())
        };
        blocks.extend(
            split(listing, name, &piece, costs)
                .into_iter()
                .filter(belongs),
        );
    }
    blocks
}

fn split(
    listing: &mut Listing<'_>,
    name: &Text,
    piece: &Range<LinkAddress>,
    costs: &BTreeMap<LinkAddress, Cost>,
) -> Vec<Block> {
    let Some((arch, code)) = listing
        .image()
        .arch()
        .zip(listing.image().bytes_at(piece.start))
    else {
        return Vec::new();
    };
    let end = piece.end.min(piece.start.plus(LARGEST_FUNCTION as i64));
    let decoded = instructions::decode_all(arch, code, piece.start)
        .take_while(|(instruction, _)| instruction.address < end);
    let decoded: Vec<_> = decoded
        .map(|(instruction, bytes)| {
            (
                instruction,
                instructions::text(arch, bytes, instruction.address),
            )
        })
        .collect();
    let cases = switches::cases(
        listing.image(),
        &Vec::from_iter(decoded.iter().map(|&(instruction, _)| instruction)),
    );
    let mut leaders: BTreeSet<_> = cases
        .values()
        .flatten()
        .copied()
        .chain([piece.start])
        .collect();
    let mut is_reached = true;
    for (instruction, _) in &decoded {
        // The padding after a jump never runs, and is no part of the block that it aligns.
        leaders.extend(
            (!is_reached && instruction.flow != Flow::Padding).then_some(instruction.address),
        );
        is_reached = match instruction.flow {
            Flow::Padding => is_reached,
            flow => !matches!(flow, Flow::Jump(_) | Flow::Return | Flow::Trap),
        };
        match instruction.flow {
            Flow::Next | Flow::Padding | Flow::Call(_) => {}
            Flow::Jump(Some(target)) | Flow::Branch(target) => {
                leaders.extend([target, instruction.next()])
            }
            Flow::Jump(None) | Flow::Return | Flow::Trap => leaders.extend([instruction.next()]),
        }
    }
    let runs: Vec<_> = decoded
        .chunk_by(|_, (next, _)| !leaders.contains(&next.address))
        .collect();
    let successors = |run: &&[(instructions::Instruction, String)]| {
        let targets = run.last().map_or([None; 2], |(last, _)| match last.flow {
            Flow::Next | Flow::Padding | Flow::Call(_) => [Some(last.next()), None],
            Flow::Branch(target) => [Some(last.next()), Some(target)],
            Flow::Jump(target) => [target, None],
            Flow::Return | Flow::Trap => [None; 2],
        });
        let cases = run.last().and_then(|(last, _)| cases.get(&last.address));
        targets
            .into_iter()
            .flatten()
            .chain(cases.into_iter().flatten().copied())
            .filter_map(|target| {
                runs.binary_search_by_key(&target, |run| run[0].0.address)
                    .ok()
            })
            .collect()
    };
    let loops = loops::find(&runs.iter().map(successors).collect::<Vec<_>>());
    let block = |(run, (loop_depth, starts_loop)): (&&[(instructions::Instruction, String)], _)| {
        let mut block = Block {
            address: run[0].0.address,
            cost: Cost::default(),
            instructions: Vec::new(),
            loop_depth,
            starts_loop,
        };
        for (instruction, text) in *run {
            let mut cost = Cost::default();
            costs
                .range(instruction.address..instruction.next().max(instruction.address))
                .for_each(|(_, part)| cost += *part);
            let target = match instruction.flow {
                Flow::Call(Some(target)) => Some(target),
                Flow::Jump(Some(target)) | Flow::Branch(target) => {
                    Some(target).filter(|target| !piece.contains(target))
                }
                Flow::Call(None) | Flow::Jump(None) => instruction.reference,
                _ => None,
            };
            let text = target
                .and_then(|target| listing.name(target))
                .map_or_else(|| text.clone(), |name| format!("{text} <{name}>"));
            block.cost += cost;
            block.instructions.push(Instruction {
                address: instruction.address,
                text,
                cost,
                source: listing.line(instruction.address, name),
            });
        }
        block
    };
    runs.iter().zip(loops).map(block).collect()
}
