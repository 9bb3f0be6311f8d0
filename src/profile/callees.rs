//! Gives code that several functions share to the one that was called.
//!
//! A frame is named by its address alone, so only a stack can tell: where the caller's frame has a
//! [`Callee`], a copy of the frame with that name takes its place.

use super::{Callee, FrameId, Function, Location, Profile};
use crate::merge_mark::unmarked;

impl Profile {
    /// A parent comes before its children, so each caller has been settled before its callees.
    pub(super) fn follow_callees(&mut self) {
        if self.callees.is_empty() {
            return;
        }
        let mut is_shared = vec![false; self.functions.len()];
        self.callees
            .values()
            .for_each(|callee| is_shared[callee.code.index()] = true);
        let may_change: Vec<_> = (0..self.frames.len())
            .map(|frame| self.physical_function(FrameId::new(frame)))
            .map(|function| function.is_some_and(|it| is_shared[it.index()]))
            .collect();
        for index in 0..self.nodes.len() {
            let node = self.nodes[index];
            if !node.frame.is_some_and(|frame| may_change[frame.index()]) {
                continue;
            }
            let caller = self.climb(node.parent).next();
            if let Some(((_, caller), frame)) = caller.zip(node.frame) {
                self.nodes[index].frame = Some(self.as_called_from(caller, frame));
            }
        }
    }

    /// `frame`, or a copy that has the name which `caller` called it by.
    pub fn as_called_from(&mut self, caller: FrameId, frame: FrameId) -> FrameId {
        // The calls in shared code are described for only one of its functions.
        let applies = |callee: &&Callee| {
            let is_marked = |id| unmarked(&self.function(id).name).is_some();
            self.physical_function(frame) == Some(callee.code)
                && !self.physical_function(caller).is_some_and(is_marked)
        };
        let Some(&callee) = self.callees.get(&caller).filter(applies) else {
            return frame;
        };
        if let Some(&copy) = self.copies.get(&(frame, callee)) {
            return copy;
        }
        let copy = self.add_frame(self.frames[frame.index()]);
        let mut chain = self.locations(frame).to_vec();
        if callee.has_its_lines {
            for location in &mut chain {
                let function = self.function(location.function).clone();
                let name = unmarked(&function.name).unwrap_or(function.name);
                location.function = self.function_id(Function { name, ..function });
            }
            let inner = self.callees.get(&frame).copied();
            self.callees.extend(inner.map(|inner| (copy, inner)));
        } else {
            chain = vec![Location {
                function: callee.called,
                file: self.function(callee.called).file,
                line: 0,
            }];
        }
        self.set_chain(copy, &chain);
        self.copies.insert((frame, callee), copy);
        copy
    }
}
