//! Narrows down which descriptor a call was made on, from the kinds of those that are open.

use std::fs;

use nix::libc;

use super::Subject;
use crate::sampler::proc;
use crate::text::{Text, os_text};

/// A server with more than this has several of each kind.
const MOST_DESCRIPTORS: usize = 256;

fn target(tid: i32, descriptor: u64) -> Option<Text> {
    fs::read_link(format!("/proc/{tid}/fd/{}", descriptor as i32))
        .ok()
        .map(os_text)
}

pub fn fits(tid: i32, descriptor: u64, subject: Subject) -> bool {
    let is_named = |start: &str| {
        target(tid, descriptor).is_some_and(|name| name.bytes().starts_with(start.as_bytes()))
    };
    let is_not = |mode| {
        proc::descriptor_flags(tid, descriptor as i32)
            .is_some_and(|flags| flags & libc::O_ACCMODE != mode)
    };
    let is_stream =
        || fs::metadata(format!("/proc/{tid}/fd/{descriptor}")).is_ok_and(|found| !found.is_file());
    match subject {
        Subject::Epoll => is_named("anon_inode:[eventpoll]"),
        Subject::IoRing => is_named("anon_inode:[io_uring]"),
        Subject::Socket => is_named("socket:"),
        Subject::Readable => is_not(libc::O_WRONLY),
        Subject::ReadableInPages => {
            is_not(libc::O_WRONLY)
                && !["/dev/pts/", "/dev/tty", "/dev/console"]
                    .into_iter()
                    .any(is_named)
        }
        Subject::Writable => is_not(libc::O_RDONLY),
        Subject::WritableStream => {
            is_not(libc::O_RDONLY)
                && is_stream()
                && !is_named("anon_inode:")
                && !is_named("/dev/null")
        }
        Subject::Unknown => true,
    }
}

/// One descriptor for each thing that the call could have been made on. Empty if that can't be
/// told.
pub fn suspects(tid: i32, subject: Subject) -> Vec<u64> {
    let entries = fs::read_dir(format!("/proc/{tid}/fd"))
        .into_iter()
        .flatten()
        .flatten()
        .take(MOST_DESCRIPTORS);
    let open: Vec<u64> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    if subject == Subject::Unknown || open.len() == MOST_DESCRIPTORS {
        return Vec::new();
    }
    let mut suspects: Vec<_> = open
        .into_iter()
        .filter(|&descriptor| fits(tid, descriptor, subject))
        .collect();
    // The name of a pipe, a socket or a terminal says which it is. Files have offsets, and queues
    // share one name.
    if matches!(subject, Subject::Socket | Subject::WritableStream) {
        suspects.sort_by_cached_key(|&descriptor| target(tid, descriptor));
        suspects.dedup_by_key(|descriptor| target(tid, *descriptor));
    }
    suspects
}
