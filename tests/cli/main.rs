//! Runs the real binary on the programs of `tests/fixtures/`, whose right answers are known.

mod annotate;
mod calls;
mod containers;
mod control;
mod counters;
mod debuginfod;
mod diff;
mod events;
mod faults;
mod files;
mod guest;
mod marker_layout;
mod markers;
mod names;
mod perf_data;
mod races;
mod record;
mod report;
mod runtimes;
mod scratch;
mod stacks;
mod targets;
mod terminal;
mod timer;
mod waits;
