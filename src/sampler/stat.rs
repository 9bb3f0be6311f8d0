//! Counts a target's events exactly, with perf's counters where there are any and otherwise from
//! the kernel's accounts.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use perf_event_open_sys::bindings as sys;

use super::accounting::Accounting;
use super::event::EventSpec;
use super::launch::Child;
use super::options::{Options, Target};
use super::perf::{Counters, Opener, Unusable};
use super::proc;
use super::refusal::{self, Facts, Reach};
use super::signals::{Asked, Signals};
use crate::profile::{Count, Usage};
use crate::units::show_list;

/// How often attached tasks are looked for. Their accounts go when they do.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

type Figure = fn(&Usage) -> Option<u64>;

enum Origin {
    Counters(Counters),
    Accounts(Figure),
    Nowhere,
}

/// What has been counted so far.
#[derive(Clone, Default)]
pub struct Totals {
    pub elapsed: u64,
    /// By event. `None` if it can't be counted here.
    pub counts: Vec<Option<Count>>,
    pub usage: Usage,
}

impl Totals {
    pub fn since(&self, earlier: &Self) -> Self {
        let counts = std::iter::zip(&self.counts, &earlier.counts);
        Self {
            elapsed: self.elapsed - earlier.elapsed,
            counts: counts
                .map(|(&now, &then)| Some(now?.minus(then?)))
                .collect(),
            usage: self.usage.zip(earlier.usage, u64::saturating_sub),
        }
    }
}

pub struct Stat<'a> {
    origins: Vec<Origin>,
    accounting: Accounting<'a>,
    /// Whether counters leave out what happens in the kernel, although the user didn't ask them to.
    pub is_user_only: bool,
    /// Why events are missing or incomplete.
    pub notes: Vec<String>,
}

/// When counting ends, besides at a signal or with the command.
#[derive(Clone, Copy, Default)]
pub struct Until<'a> {
    pub duration: Option<Duration>,
    /// These tasks have all ended.
    pub attached: &'a [i32],
}

fn figure_of(event: &EventSpec) -> Option<Figure> {
    Some(
        match event.software_number().filter(|_| event.modes.is_none())? {
            sys::PERF_COUNT_SW_CPU_CLOCK | sys::PERF_COUNT_SW_TASK_CLOCK => |usage| usage.clock,
            sys::PERF_COUNT_SW_PAGE_FAULTS => Usage::faults,
            sys::PERF_COUNT_SW_PAGE_FAULTS_MIN => |usage| usage.minor_faults,
            sys::PERF_COUNT_SW_PAGE_FAULTS_MAJ => |usage| usage.major_faults,
            sys::PERF_COUNT_SW_CONTEXT_SWITCHES => |usage| usage.switches,
            _ => return None,
        },
    )
}

impl<'a> Stat<'a> {
    /// It fails for a tracepoint that can't be counted, and if no event can.
    pub fn open(target: &'a Target, options: &'a Options, are_named: bool) -> Result<Self> {
        if !matches!(target, Target::Launched(_)) {
            proc::check_is_ours()?;
        }
        let (opener, mut notes) = (Opener::new(target)?, Vec::new());
        let reach = if target.follows_tasks() {
            Reach::OwnProcesses
        } else {
            Reach::Machine
        };
        let (mut origins, mut first_refusal, mut is_user_only) = (Vec::new(), None, false);
        for event in &options.events {
            let prepared = match &opener {
                Ok(opener) => opener
                    .prepare(event, options)
                    .map(|it| (opener, it))
                    .map_err(Ok),
                Err(errno) => Err(Err(*errno)),
            };
            origins.push(match (prepared, figure_of(event)) {
                (Ok((opener, counters)), _) => {
                    let lacking = opener.lacking(&counters);
                    if !lacking.is_empty() && event.is_of_cores() {
                        notes.push(format!(
                            "{} isn't counted on CPU {}",
                            event.name,
                            show_list(&lacking)
                        ));
                    }
                    is_user_only |=
                        !opener.counts_kernel() && event.modes.is_none() && event.is_hardware();
                    Origin::Counters(counters)
                }
                (Err(_), Some(figure)) => Origin::Accounts(figure),
                (Err(reason), None) => {
                    let text = explain(reason, event, reach, options);
                    if event.is_tracepoint() {
                        bail!(text);
                    }
                    if are_named && reason.is_ok() {
                        notes.push(text.replace("\nhint: ", "; "));
                    }
                    first_refusal.get_or_insert(text);
                    Origin::Nowhere
                }
            });
        }
        if origins
            .iter()
            .all(|origin| matches!(origin, Origin::Nowhere))
        {
            return Err(anyhow!(first_refusal.unwrap_or_default()));
        }
        match &opener {
            Ok(opener) => {
                let restore = proc::allow_most_descriptors();
                opener.open(&mut counters_among(&mut origins), options)?;
                if matches!(target, Target::Launched(_)) {
                    restore();
                }
            }
            Err(errno) => notes.push(format!(
                "perf events are refused ({}), so this is only what the kernel accounts for \
                 anyway; `sampler doctor` says how to get the rest",
                refusal::diagnose(*errno, reach, &Facts::gather()).cause
            )),
        }
        Ok(Self {
            origins,
            accounting: Accounting::start(target, &options.threads),
            is_user_only,
            notes,
        })
    }

    fn read(&mut self, began: Instant) -> Totals {
        let elapsed = began.elapsed().as_nanos() as u64;
        let of_counters = |origin: &Origin| match origin {
            Origin::Counters(counters) => Some(counters.read()),
            Origin::Accounts(_) | Origin::Nowhere => None,
        };
        let mut counts: Vec<_> = self.origins.iter().map(of_counters).collect();
        let usage = self.accounting.read();
        for (count, origin) in std::iter::zip(&mut counts, &self.origins) {
            if let Origin::Accounts(figure) = origin {
                *count = figure(&usage).map(|value| Count {
                    value,
                    ..Count::default()
                });
            }
        }
        Totals {
            elapsed,
            counts,
            usage,
        }
    }

    /// Starts the command, and counts until there is a reason to stop. With an `interval`, `tell`
    /// hears the time and what each one added. Also says whether a signal came.
    pub fn run(
        mut self,
        mut child: Option<&mut Child>,
        Until { duration, attached }: Until<'_>,
        signals: &Signals,
        interval: Option<Duration>,
        mut tell: impl FnMut(u64, Totals),
    ) -> Result<(Totals, bool)> {
        let is_launched = self.accounting.is_of_launch();
        if !is_launched {
            let events = counters_among(&mut self.origins);
            events.iter().rev().for_each(|counters| counters.enable());
        }
        let (began, mut is_interrupted) = (Instant::now(), false);
        child.as_deref_mut().map(Child::release).transpose()?;
        let zero = |origin: &Origin| (!matches!(origin, Origin::Nowhere)).then(Count::default);
        let mut told = Totals {
            elapsed: 0,
            counts: self.origins.iter().map(zero).collect(),
            usage: Usage::ZERO,
        };
        let mut next_interval = interval;
        loop {
            let deadline = [duration, next_interval].into_iter().flatten().min();
            let left = deadline.map(|at| at.saturating_sub(began.elapsed()));
            let timeout = left
                .into_iter()
                .chain((!attached.is_empty()).then_some(LOOK_INTERVAL));
            let descriptor = PollFd::new(signals.as_fd(), PollFlags::POLLIN);
            let _ = ppoll(&mut [descriptor], timeout.min().map(Into::into), None);
            let asked = signals.handle(child.as_deref().map(Child::pid));
            is_interrupted |= asked != Asked::Nothing;
            let is_over = asked == Asked::End
                || child
                    .as_deref_mut()
                    .is_some_and(|child| child.poll().is_some())
                || duration.is_some_and(|limit| began.elapsed() >= limit)
                || (!attached.is_empty() && !attached.iter().any(|&id| proc::is_alive(id)));
            let is_due = next_interval.is_some_and(|at| began.elapsed() >= at);
            if !is_over && !is_due && attached.is_empty() {
                continue;
            }
            let totals = self.read(began);
            if let Some(interval) = interval.filter(|_| is_due || is_over) {
                tell(totals.elapsed, totals.since(&told));
                let done = u128::from(totals.elapsed) / interval.as_nanos();
                (told, next_interval) = (totals.clone(), Some(interval * (done as u32 + 1)));
            }
            if is_over {
                return Ok((totals, is_interrupted));
            }
        }
    }
}

fn counters_among(origins: &mut [Origin]) -> Vec<&mut Counters> {
    let origins = origins.iter_mut();
    origins
        .filter_map(|origin| match origin {
            Origin::Counters(counters) => Some(counters),
            Origin::Accounts(_) | Origin::Nowhere => None,
        })
        .collect()
}

/// `reason` is an errno if all perf events are refused.
fn explain(
    reason: Result<Unusable, Errno>,
    event: &EventSpec,
    reach: Reach,
    options: &Options,
) -> String {
    match reason {
        Ok(unusable) => unusable.explain("count", event, options),
        Err(errno) => refusal::diagnose(errno, reach, &Facts::gather())
            .after(&format!("can't count {}", event.name)),
    }
}
