//! Finds the loops of a control-flow graph. A backward jump alone is no loop: cold code jumps back
//! too.

/// For each block, given the blocks that it leads to: how many loops it is in, and whether it heads
/// one.
pub fn find(successors: &[Vec<usize>]) -> Vec<(u32, bool)> {
    let count = successors.len();
    let mut predecessors = vec![Vec::new(); count];
    successors
        .iter()
        .enumerate()
        .for_each(|(from, targets)| targets.iter().for_each(|&to| predecessors[to].push(from)));
    // A depth-first search numbers each block on entering and on leaving it. The cases of a switch
    // are roots of their own.
    let (mut entered, mut left, mut clock) = (vec![0; count], vec![0; count], 0);
    for root in 0..count {
        let mut open = if entered[root] == 0 {
            vec![(root, 0)]
        } else {
            Vec::new()
        };
        while let Some((block, next)) = open.pop() {
            clock += 1;
            if next == 0 {
                entered[block] = clock;
            }
            left[block] = clock;
            if let Some(&target) = successors[block].get(next) {
                open.push((block, next + 1));
                open.extend((entered[target] == 0).then_some((target, 0)));
            }
        }
    }
    let mut loops = vec![(0, false); count];
    let mut claimed_by = vec![usize::MAX; count];
    for head in 0..count {
        // The body is what lies below the head in the search, and leads back to it.
        let is_below =
            |&block: &usize| entered[head] <= entered[block] && left[block] <= left[head];
        let mut pending: Vec<_> = predecessors[head]
            .iter()
            .copied()
            .filter(is_below)
            .collect();
        if !pending.is_empty() {
            (claimed_by[head], loops[head]) = (head, (loops[head].0 + 1, true));
        }
        while let Some(block) = pending.pop() {
            if std::mem::replace(&mut claimed_by[block], head) != head {
                loops[block].0 += 1;
                pending.extend(predecessors[block].iter().copied().filter(is_below));
            }
        }
    }
    loops
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loops_nest_and_a_jump_back_from_cold_code_is_none() {
        // 0 may detour through the cold block 5. 1 to 3 is a loop, and 2 loops on itself.
        let graph = [vec![1, 5], vec![2], vec![2, 3], vec![1, 4], vec![], vec![4]];
        assert_eq!(
            find(&graph),
            [
                (0, false),
                (1, true),
                (2, true),
                (1, false),
                (0, false),
                (0, false)
            ]
        );
    }
}
