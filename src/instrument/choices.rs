//! Decides for every function of a module how its calls are caught, trying the least intrusive way
//! first.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::coverage::Obstacle;
use super::detour::{self, Detour, Islands, Subject};
use super::functions::Functions;
use super::routines::Routine;
use super::survey::Survey;
use super::system_calls::{SIGRETURN, Sigaction, Site, SystemCalls};
use crate::address::LinkAddress;
use crate::elf::Image;

pub struct Choices {
    /// These three are sorted.
    pub detours: Vec<Detour>,
    pub counted: Vec<LinkAddress>,
    pub skipped: Vec<(LinkAddress, Obstacle)>,
    /// The functions that stay as they are, while every call of them is redirected.
    pub bypassed: BTreeSet<LinkAddress>,
    /// The instructions before which a routine is called.
    pub hooks: BTreeMap<LinkAddress, Routine>,
    /// By the end of a detour: the system call that its stub goes on to.
    pub onward: BTreeMap<LinkAddress, LinkAddress>,
    /// The one that signal handlers return through, if it has a detour.
    pub trampoline: Option<LinkAddress>,
    pub islands: Islands,
}

struct Context<'a> {
    image: &'a Image,
    survey: &'a Survey,
    functions: &'a Functions,
}

impl Context<'_> {
    fn with_subject<T>(
        &self,
        entry: LinkAddress,
        act: impl FnOnce(Subject<'_>) -> Result<T, Obstacle>,
    ) -> Result<T, Obstacle> {
        let Self {
            image,
            survey,
            functions,
        } = *self;
        let span = survey
            .span_at(entry)
            .map(|index| &survey.spans[index])
            .filter(|span| span.range.start == entry);
        act(Subject {
            image,
            survey,
            span: span.ok_or(Obstacle::JumpedInto)?,
            is_own: &|address| functions.holds(survey, entry, address),
        })
    }
}

impl Choices {
    pub fn make(
        image: &Image,
        survey: &Survey,
        functions: &Functions,
        loader_hook: Option<LinkAddress>,
    ) -> Self {
        let (context, (detours, counted, skipped, bypassed, hooks)) = (
            Context {
                image,
                survey,
                functions,
            },
            Default::default(),
        );
        let mut choices = Self {
            detours,
            counted,
            skipped,
            bypassed,
            hooks,
            onward: BTreeMap::new(),
            trampoline: None,
            islands: Islands::new(image, survey),
        };
        for &entry in functions.entries.union(&loader_hook.into_iter().collect()) {
            match context.with_subject(entry, |subject| subject.detour(&mut choices.islands)) {
                Ok(detour) => choices.detours.push(detour),
                Err(obstacle) => choices.skipped.push((entry, obstacle)),
            }
        }
        choices.borrow_islands(&context);
        choices.bypass(&context);
        choices.counted = choices
            .detours
            .iter()
            .map(|detour| detour.entry)
            .chain(choices.bypassed.iter().copied())
            .collect();
        choices
            .counted
            .retain(|entry| functions.entries.contains(entry));
        choices.counted.sort_unstable();

        choices
            .hooks
            .extend(loader_hook.map(|entry| (detour::head(image, entry), Routine::Loading)));
        choices.hook_system_calls(SystemCalls::of(image, survey));
        choices
    }

    fn hook_system_calls(&mut self, calls: SystemCalls) {
        for site in &calls.watched {
            self.hook(site, Routine::Calling);
        }
        // All but its `syscall`.
        let loading = |start: LinkAddress| start..start.plus(SIGRETURN.len() as i64 - 2);
        self.trampoline = calls
            .trampoline
            .filter(|&start| self.add_detour(&loading(start)));
        for Sigaction { site, after } in &calls.sigactions {
            if self.trampoline.is_some() && self.add_detour(after) {
                self.hooks.insert(after.start, Routine::Unwrapping);
                self.hook(site, Routine::Wrapping);
            }
        }
    }

    /// A function's own detour may have taken the room, and then its stub gets the hook.
    fn hook(&mut self, site: &Site, routine: Routine) {
        let own = site.room.iter().find(|room| self.add_detour(room));
        let ends_a_detour = |end: &LinkAddress| {
            let detour = self.detour_at(end.plus(-1));
            detour.is_some_and(|detour| detour.moved.end == *end)
        };
        let end = own.map(|room| room.end);
        if let Some(end) = end.or_else(|| site.run.iter().copied().rfind(ends_a_detour)) {
            self.onward.insert(end, site.address);
            self.hooks.insert(site.address, routine);
        }
    }

    /// One that nothing jumps into the middle of. Says whether its bytes were free.
    fn add_detour(&mut self, moved: &Range<LinkAddress>) -> bool {
        let index = self
            .detours
            .partition_point(|known| known.moved.end <= moved.start);
        let is_free = self
            .detours
            .get(index)
            .is_none_or(|next| moved.end <= next.entry);
        if is_free {
            let detour = Detour {
                entry: moved.start,
                moved: moved.clone(),
                island: None,
                jumps: Default::default(),
            };
            self.detours.insert(index, detour);
        }
        is_free
    }

    /// The detour whose entry or moved instructions hold `address`.
    pub fn detour_at(&self, address: LinkAddress) -> Option<&Detour> {
        self.detours
            .get(
                self.detours
                    .partition_point(|detour| detour.moved.end <= address),
            )
            .filter(|detour| detour.entry <= address)
    }

    /// Widens the patches around each skipped function, until it has the islands that it lacked.
    fn borrow_islands(&mut self, context: &Context<'_>) {
        let (mut widened, mut rescued) = (BTreeSet::new(), Vec::new());
        self.skipped.retain(|&(entry, _)| {
            let first = self
                .detours
                .partition_point(|detour| detour.entry.0 + 128 < entry.0);
            let mut neighbours = self.detours[first..]
                .iter_mut()
                .take_while(|detour| detour.entry <= entry.plus(120));
            loop {
                if let Ok(detour) =
                    context.with_subject(entry, |subject| subject.detour(&mut self.islands))
                {
                    rescued.push(detour);
                    return false;
                }
                let Some(neighbour) = neighbours.find(|neighbour| widened.insert(neighbour.entry))
                else {
                    return true;
                };
                if let Ok(Some(wider)) = context.with_subject(neighbour.entry, |subject| {
                    Ok(subject.widened(&mut self.islands))
                }) {
                    *neighbour = wider;
                }
            }
        });
        self.detours.extend(rescued);
        self.detours.sort_by_key(|detour| detour.entry);
    }

    /// A function that no pointer can lead to needs no patch, if all its calls can be rewritten.
    fn bypass(
        &mut self,
        &Context {
            image,
            survey,
            functions,
        }: &Context<'_>,
    ) {
        let is_direct = |&entry: &LinkAddress| {
            let mut jumps = survey
                .jumps_into(&(entry..entry.plus(1)))
                .iter()
                .filter(|jump| !functions.holds(survey, entry, jump.from));
            !survey.is_taken(entry)
                && survey
                    .calls_of(entry)
                    .iter()
                    .all(|call| survey.can_rewrite(call))
                && jumps.all(|jump| {
                    self.detour_at(jump.from).is_some()
                        || (!jump.is_short && survey.can_rewrite(jump))
                })
        };
        let mut bypassed: BTreeSet<_> = self
            .skipped
            .iter()
            .map(|&(entry, _)| entry)
            .filter(is_direct)
            .collect();
        if !bypassed.is_empty() {
            image
                .data_words()
                .for_each(|word| _ = bypassed.remove(&LinkAddress(word)));
        }
        self.skipped.retain(|(entry, _)| !bypassed.contains(entry));
        self.bypassed = bypassed;
    }
}
