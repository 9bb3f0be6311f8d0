//! The model of a recording, the streams that store it, and the merging of segments into a profile.

mod callees;
mod climb;
mod header;
mod ids;
mod lives;
mod load;
mod merged;
mod model;
mod names;
mod namesakes;
mod periods;
mod placeholders;
mod read;
mod samples;
mod segment;
mod stacks;
mod tables;
mod waits;

pub use header::{HEADER_STREAMS, STATUS_STREAM};
pub use header::{SegmentHeader, read_progress, write_progress};
pub use ids::SegmentIds;
pub use lives::{Life, LifeRow};
pub use load::Loader;
pub use merged::{Profile, Recording, SampleStream};
pub use model::*;
pub use names::{
    Callee, Chain, Fingerprint, Function, FunctionKind, Label, Location, NameSource, Names,
    Particulars, SourceFile,
};
pub use namesakes::{Namesake, details, grouped, path_tail, without_region_number};
pub use placeholders::{Overhead, Placeholder};
pub use samples::{Sample, SampleBuffer};
pub use segment::{ChunkSource, StoredFile, StoredSegment};
pub use stacks::{Children, Cut, Ending, Join, Node, Verdict};
pub use tables::{
    Caveat, NamesRestart, ProcessName, ProcessRow, TABLE_STREAMS, ThreadName, ThreadRow,
};
pub use waits::{Blame, Cause, Doing, Wait, WaitKind};
