//! Pairs markers into spans. A marker that makes no sense where it stands is ignored.

use anyhow::Result;
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::load::{Mark, MarkFacts, for_each_mark};
use crate::cursor::Cursor;
use crate::profile::{ProcessId, Profile, ThreadId};
use crate::records::MarkKind;
use crate::text::Text;

/// Texts and spans are known by their positions in the trace.
pub struct Span {
    /// A request that isn't from `tracing` has only its id.
    pub name: Option<u32>,
    pub request: Option<u32>,
    pub failure: Option<u32>,
    /// It always comes earlier.
    pub parent: Option<u32>,
    /// Where it began.
    pub thread: ThreadId,
    pub start: u64,
    pub end: u64,
    /// False if its end was never seen. `end` is then as far as it is known to have lasted.
    pub is_finished: bool,
}

impl Span {
    pub fn duration(&self) -> u64 {
        self.end.saturating_sub(self.start)
    }
}

pub struct Point {
    pub kind: MarkKind,
    pub name: u32,
    pub thread: ThreadId,
    pub time: u64,
}

struct Field {
    span: u32,
    key: u32,
    value: u32,
}

/// It lasts until its thread's next.
#[derive(Clone)]
pub struct Stretch {
    start: u64,
    innermost: Option<u32>,
}

#[derive(Default)]
pub struct Trace {
    pub texts: IndexSet<Text, FxBuildHasher>,
    pub spans: Vec<Span>,
    /// Sorted by span.
    fields: Vec<Field>,
    /// With the gaps between them.
    pub points: Vec<Point>,
    /// By thread: each change of its innermost span.
    pub stretches: Vec<Vec<Stretch>>,
}

/// An entry of a thread's stack.
#[derive(Clone, Copy, PartialEq)]
enum Open {
    Own(u32),
    /// A span of `tracing`, which outlasts its visits.
    Visiting(u32),
    /// This many that began while markers were dropped, or before we came.
    Unseen(u32),
}

struct Builder {
    trace: Trace,
    stacks: Vec<Vec<Open>>,
    roaming: FxHashMap<(ProcessId, u64), u32>,
}

impl Trace {
    pub fn read(profile: &Profile) -> Result<Self> {
        let trace = Self {
            stretches: vec![Vec::new(); profile.threads.len()],
            ..Self::default()
        };
        let mut builder = Builder {
            trace,
            stacks: vec![Vec::new(); profile.threads.len()],
            roaming: FxHashMap::default(),
        };
        for_each_mark(profile, |mark| {
            builder.add(mark, profile.threads[mark.thread.index()].process)
        })?;
        let Builder {
            mut trace,
            stacks,
            roaming,
        } = builder;
        // Where markers were dropped, a span that seems to be open may have closed unseen.
        let still_open = stacks.into_iter().flatten().filter_map(Open::span).chain(
            roaming
                .into_values()
                .filter(|_| MarkFacts::of(profile).dropped == 0),
        );
        still_open.for_each(|span| trace.spans[span as usize].end = profile.elapsed());
        trace.fields.sort_by_key(|field| field.span);
        trace.points.sort_by_key(|point| point.time);
        Ok(trace)
    }

    pub fn text(&self, id: u32) -> &Text {
        &self.texts[id as usize]
    }

    /// Its name, or else its id.
    pub fn label(&self, span: &Span) -> &Text {
        self.text(span.name.or(span.request).unwrap_or(0))
    }

    /// Of a key that is set twice, the last value holds.
    pub fn fields(&self, span: usize) -> indexmap::IndexMap<&Text, &Text> {
        let own = self.fields[self
            .fields
            .partition_point(|field| (field.span as usize) < span)..]
            .iter();
        own.take_while(|field| field.span as usize == span)
            .map(|field| (self.text(field.key), self.text(field.value)))
            .collect()
    }

    /// The innermost.
    pub fn span_at(&self, thread: ThreadId, time: u64) -> Option<usize> {
        let stretches = &self.stretches[thread.index()];
        Some(
            stretches[..stretches.partition_point(|stretch| stretch.start <= time)]
                .last()?
                .innermost? as usize,
        )
    }

    /// Adds each span's value to those of all that it lies in.
    pub fn accumulate<T: Copy + std::ops::AddAssign>(&self, values: &mut [T]) {
        for (index, parent) in self
            .spans
            .iter()
            .enumerate()
            .rev()
            .filter_map(|(index, span)| Some((index, span.parent?)))
        {
            let value = values[index];
            values[parent as usize] += value;
        }
    }

    /// Every span with its depth, each before those inside it and otherwise in time order.
    pub fn preorder(&self) -> Vec<(usize, usize)> {
        let mut sizes = vec![1; self.spans.len()];
        self.accumulate(&mut sizes);
        // By span: the next free place below it, and its depth.
        let (mut order, mut places, mut next_root) =
            (vec![(0, 0); sizes.len()], Vec::<(usize, usize)>::new(), 0);
        for (index, span) in self.spans.iter().enumerate() {
            let (free, depth) = span.parent.map_or((&mut next_root, 0), |parent| {
                let (free, depth) = &mut places[parent as usize];
                (free, *depth + 1)
            });
            let place = std::mem::replace(free, *free + sizes[index]);
            order[place] = (index, depth);
            places.push((place + 1, depth));
        }
        order
    }

    /// By span: the time in which none of its children was open. Those of an async span may
    /// overlap.
    pub fn self_times(&self) -> Vec<u64> {
        let mut left: Vec<_> = self
            .spans
            .iter()
            .map(|span| (span.duration(), span.start))
            .collect();
        for (span, parent) in self
            .spans
            .iter()
            .filter_map(|span| Some((span, span.parent? as usize)))
        {
            let ((own, covered), end) = (&mut left[parent], span.end.min(self.spans[parent].end));
            *own = own.saturating_sub(end.saturating_sub(span.start.max(*covered)));
            *covered = end.max(*covered);
        }
        left.into_iter().map(|(own, _)| own).collect()
    }
}

impl Open {
    fn span(self) -> Option<u32> {
        if let Self::Own(span) | Self::Visiting(span) = self {
            Some(span)
        } else {
            None
        }
    }
}

impl Builder {
    fn intern(&mut self, text: &Text) -> u32 {
        self.trace
            .texts
            .get_index_of(text)
            .unwrap_or_else(|| self.trace.texts.insert_full(text.clone()).0) as u32
    }

    fn begin(
        &mut self,
        &Mark {
            time,
            thread,
            kind,
            texts,
            ..
        }: &Mark<'_>,
        parent: Option<u32>,
    ) -> u32 {
        let text = Some(self.intern(texts[0]));
        let (name, request) = if kind == MarkKind::RequestBegin {
            (None, text)
        } else {
            (text, None)
        };
        self.trace.spans.push(Span {
            name,
            request,
            failure: None,
            parent,
            thread,
            start: time,
            end: time,
            is_finished: false,
        });
        self.trace.spans.len() as u32 - 1
    }

    fn pop(&mut self, thread: ThreadId, time: u64, is_finished: bool) {
        let stack = &mut self.stacks[thread.index()];
        match stack.pop() {
            Some(Open::Own(span)) => {
                (
                    self.trace.spans[span as usize].end,
                    self.trace.spans[span as usize].is_finished,
                ) = (time, is_finished)
            }
            Some(Open::Unseen(count @ 2..)) => stack.push(Open::Unseen(count - 1)),
            _ => {}
        }
    }

    fn add(&mut self, mark: Mark<'_>, process: ProcessId) {
        let Mark {
            thread,
            kind,
            number,
            texts,
            ..
        } = mark;
        let last_change = self.trace.stretches[thread.index()]
            .last()
            .map_or(0, |stretch| stretch.start);
        let (time, top) = (
            mark.time.max(last_change),
            self.stacks[thread.index()].last().copied(),
        );
        let subject = if number == 0 {
            top.and_then(Open::span)
        } else {
            self.roaming.get(&(process, number)).copied()
        };
        let is_request = |open: &Open| match *open {
            Open::Own(span) => self.trace.spans[span as usize].request.is_some(),
            _ => false,
        };
        let is_unseen = matches!(top, Some(Open::Unseen(_)));
        match (kind, subject.map(|span| span as usize)) {
            (MarkKind::Begin | MarkKind::RequestBegin, _) => {
                let span = self.begin(&mark, self.innermost(thread));
                self.stacks[thread.index()].push(Open::Own(span));
            }
            (MarkKind::End, _)
                if is_unseen
                    || top.is_some_and(|top| matches!(top, Open::Own(_)) && !is_request(&top)) =>
            {
                self.pop(thread, time, true)
            }
            (MarkKind::RequestEnd | MarkKind::Exit, _) if is_unseen => self.pop(thread, time, true),
            // A request takes the spans that were left open in it along.
            (MarkKind::RequestEnd, _) => {
                let above = self.stacks[thread.index()]
                    .iter()
                    .rev()
                    .take(1000)
                    .position(is_request);
                above
                    .into_iter()
                    .flat_map(|above| (0..=above).rev())
                    .for_each(|left| self.pop(thread, time, left == 0));
            }
            (MarkKind::Field, Some(span)) => {
                let field = Field {
                    span: span as u32,
                    key: self.intern(texts[0]),
                    value: self.intern(texts[1]),
                };
                self.trace.fields.push(field);
            }
            (MarkKind::Fail, Some(span)) => {
                self.trace.spans[span].failure = Some(self.intern(texts[0]))
            }
            (MarkKind::Identify, Some(span)) => {
                self.trace.spans[span].request = Some(self.intern(texts[0]))
            }
            (MarkKind::Section | MarkKind::Point | MarkKind::Wait | MarkKind::Gap, _) => {
                let name = self.intern(texts[0]);
                self.trace.points.push(Point {
                    kind,
                    name,
                    thread,
                    time,
                });
            }
            (MarkKind::Open, _) => {
                let parent = Cursor(texts[1].bytes())
                    .u64()
                    .and_then(|id| self.roaming.get(&(process, id)).copied());
                let span = self.begin(&mark, parent);
                self.roaming.insert((process, number), span);
            }
            (MarkKind::Enter, span) => self.stacks[thread.index()]
                .push(span.map_or(Open::Unseen(1), |span| Open::Visiting(span as u32))),
            (MarkKind::Exit, Some(span)) => {
                let stack = &mut self.stacks[thread.index()];
                let above = stack
                    .iter()
                    .rev()
                    .take(1000)
                    .position(|&open| open == Open::Visiting(span as u32));
                above.map(|above| stack.remove(stack.len() - 1 - above));
                self.trace.spans[span].end = time;
            }
            (MarkKind::Close, Some(span)) => {
                self.roaming.remove(&(process, number));
                (
                    self.trace.spans[span].end,
                    self.trace.spans[span].is_finished,
                ) = (time, true);
            }
            _ => {}
        }
        if kind == MarkKind::Gap {
            self.gap(
                thread,
                number,
                if number >> 32 == u64::from(u32::MAX) {
                    time
                } else {
                    last_change
                },
                time,
            );
        }
        self.note_innermost(thread, time);
    }

    /// What the thread did from `start` to `end` is unknown, but for the spans that stayed open
    /// throughout.
    fn gap(&mut self, thread: ThreadId, number: u64, start: u64, end: u64) {
        let (mut pops, pushes) = ((number >> 32) as u32, number as u32);
        while let (1.., Some(top)) = (pops, self.stacks[thread.index()].last_mut()) {
            if let Open::Unseen(count) = top {
                let extra = (*count).min(pops) - 1;
                (*count, pops) = (*count - extra, pops - extra);
            }
            self.pop(thread, start, false);
            pops -= 1;
        }
        self.note_innermost(thread, start.min(end));
        self.stacks[thread.index()].extend((pushes > 0).then_some(Open::Unseen(pushes)));
    }

    fn innermost(&self, thread: ThreadId) -> Option<u32> {
        self.stacks[thread.index()]
            .iter()
            .rev()
            .take(1000)
            .find_map(|open| open.span())
    }

    fn note_innermost(&mut self, thread: ThreadId, time: u64) {
        let (innermost, stretches) = (
            self.innermost(thread),
            &mut self.trace.stretches[thread.index()],
        );
        if stretches.last().and_then(|stretch| stretch.innermost) != innermost {
            stretches.push(Stretch {
                start: time,
                innermost,
            });
        }
    }
}
