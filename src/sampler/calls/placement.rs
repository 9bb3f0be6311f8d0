//! Finds room for a module's stubs, within a 32-bit jump of it.

use std::ops::Range;

const REACH: u64 = (2 << 30) - (1 << 20);
/// The usual `vm.mmap_min_addr`.
const LOWEST: u64 = 64 << 10;

/// `used` is sorted. Below the module is best, because a heap grows into the room above. Failing
/// that, as far above as can be.
pub fn find(used: &[Range<u64>], module: &Range<u64>, size: u64) -> Option<u64> {
    let (lowest, highest) = (
        module.end.saturating_sub(REACH).max(LOWEST),
        module.start.saturating_add(REACH),
    );
    let starts = [0].into_iter().chain(used.iter().map(|range| range.end));
    let place = |(start, next): (u64, &Range<u64>)| {
        Some(next.start.min(highest).checked_sub(size)? & !0xfff)
            .filter(|&place| place >= start.max(lowest))
    };
    starts
        .zip(used)
        .filter_map(place)
        .max_by_key(|&place| (place < module.start, place))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stubs_go_right_below_and_otherwise_far_above() {
        let used = [
            0x40_0000..0x90_0000,
            0x200_0000..0x300_0000,
            0x7f00_0000_0000..0x7f00_0001_0000,
        ];
        assert_eq!(
            find(&used, &(0x40_1000..0x80_0000), 0x1800),
            Some(0x3f_e000)
        );
        assert_eq!(
            find(&used, &(0x40_1000..0x80_0000), 4 << 20),
            Some(0x1000 + REACH)
        );
        assert_eq!(find(&used, &(0x40_1000..0x80_0000), 3 << 30), None);
    }
}
