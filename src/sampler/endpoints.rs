//! Names the files that a thread waits for, and finds the processes at their other ends.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use super::holdings;
use super::sockets::{self, Socket};
use crate::machine;
use crate::records::File;
use crate::text::{Text, os_text};

/// In nanoseconds: for how long what was found is taken to hold.
const LIFETIME: u64 = 250_000_000;
/// A search is followed by a pause this many times as long.
const PAUSE: u64 = 30;
const MOST_NAMED: usize = 3;
/// A server meets new sockets without end.
const MOST_KEPT: usize = 50_000;
/// The descriptors of more processes than this aren't gone through.
const MOST_PROCESSES: usize = 300;

const EPOLL: &[u8] = b"anon_inode:[eventpoll]";

#[derive(Clone)]
pub struct Ends {
    pub name: Text,
    /// The only processes that can end the wait. `None` if something else can.
    pub peers: Option<Vec<i32>>,
}

/// Keeps something slow to a small share of the time.
#[derive(Default)]
struct Pace {
    last: u64,
    next: u64,
}

impl Pace {
    fn run<T>(&mut self, work: impl FnOnce() -> T) -> Option<T> {
        let start = machine::monotonic_now();
        let result = (start >= self.next).then(work)?;
        self.last = machine::monotonic_now();
        // A few may come close together, as when a program starts.
        self.next = self.next.max(start.saturating_sub(2 * LIFETIME)) + (self.last - start) * PAUSE;
        Some(result)
    }
}

#[derive(Default)]
pub struct Endpoints {
    /// By pid and files, with when each was found.
    known: FxHashMap<(i32, Vec<File>), (u64, Ends)>,
    sockets: FxHashMap<u64, Socket>,
    listing: Pace,
    /// By the link of a pipe or socket: who has it, and the permissions that say which end.
    holders: FxHashMap<Text, Vec<(i32, u32)>>,
    scanning: Pace,
}

fn link_of(pid: i32, descriptor: i32) -> PathBuf {
    format!("/proc/{pid}/fd/{descriptor}").into()
}

fn mode_of(link: &std::path::Path) -> Option<u32> {
    Some(fs::symlink_metadata(link).ok()?.mode())
}

/// With whether it has more than are named.
fn watched_by(pid: i32, epoll: i32) -> Option<(Vec<File>, bool)> {
    let info = fs::read_to_string(format!("/proc/{pid}/fdinfo/{epoll}")).ok()?;
    let numbers = info.lines().filter_map(|line| {
        line.strip_prefix("tfd:")?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    });
    let mut numbers: Vec<i32> = numbers.collect();
    numbers.sort_unstable();
    let file = |&descriptor: &i32| {
        Some(File {
            descriptor,
            link: os_text(fs::read_link(link_of(pid, descriptor)).ok()?),
        })
    };
    let files: Vec<_> = numbers.iter().take(MOST_NAMED).filter_map(file).collect();
    let has_more = files.len() < numbers.len();
    Some((files, has_more)).filter(|(files, _)| !files.is_empty())
}

impl Endpoints {
    /// `family` gives the recorded processes.
    pub fn describe(
        &mut self,
        pid: i32,
        files: &[File],
        has_more: bool,
        family: &dyn Fn() -> Vec<i32>,
    ) -> Ends {
        let (now, key) = (machine::monotonic_now(), (pid, files.to_vec()));
        let earlier = self.known.get(&key);
        if let Some((_, known)) = earlier.filter(|(time, _)| now < time + LIFETIME) {
            return known.clone();
        }
        let awaited = match files {
            [only] if only.link.bytes() == EPOLL => match watched_by(pid, only.descriptor) {
                Some((files, has_more)) => {
                    let inner = self.describe_each(pid, &files, has_more, family);
                    Ends {
                        name: [b"epoll of ", inner.name.bytes()].concat().into(),
                        ..inner
                    }
                }
                None => earlier.map_or(
                    Ends {
                        name: "epoll".into(),
                        peers: None,
                    },
                    |(_, known)| known.clone(),
                ),
            },
            _ => self.describe_each(pid, files, has_more, family),
        };
        if self.known.len() + self.sockets.len() > MOST_KEPT {
            *self = Self::default();
        }
        self.known.insert(key, (now, awaited.clone()));
        awaited
    }

    fn describe_each(
        &mut self,
        pid: i32,
        files: &[File],
        has_more: bool,
        family: &dyn Fn() -> Vec<i32>,
    ) -> Ends {
        let each: Vec<_> = files
            .iter()
            .map(|file| self.describe_one(pid, file, family))
            .collect();
        let mut names: Vec<_> = each.iter().map(|it| it.name.bytes()).collect();
        names.extend(has_more.then_some(&b"and more"[..]));
        let peers = each
            .iter()
            .map(|it| it.peers.clone())
            .collect::<Option<Vec<_>>>();
        Ends {
            name: names.join(&b", "[..]).into(),
            peers: peers.filter(|_| !has_more).map(|lists| lists.concat()),
        }
    }

    fn describe_one(
        &mut self,
        pid: i32,
        File { descriptor, link }: &File,
        family: &dyn Fn() -> Vec<i32>,
    ) -> Ends {
        let (text, path) = (link.decoded(), link_of(pid, *descriptor));
        let inside = |prefix| text.strip_prefix(prefix)?.strip_suffix(']');
        if let Some(inode) = inside("socket:[").and_then(|inode| inode.parse().ok()) {
            // A descriptor that has been closed, or reused, says nothing of this socket.
            if !self.sockets.contains_key(&inode)
                && fs::read_link(&path).is_ok_and(|now| os_text(now) == *link)
            {
                self.sockets.extend(
                    self.listing
                        .run(|| sockets::like(pid, &path, inode))
                        .flatten()
                        .unwrap_or_default(),
                );
            }
            if let Some(Socket { name, peer }) = self.sockets.get(&inode).cloned() {
                let peers = peer.and_then(|peer| {
                    self.holders_of(&format!("socket:[{peer}]").into(), None, family)
                });
                return Ends { name, peers };
            }
        }
        let peers = match inside("anon_inode:[") {
            Some("eventfd") => Some(vec![pid]),
            _ => {
                inside("pipe:[").and_then(|_| self.holders_of(link, Some(mode_of(&path)?), family))
            }
        };
        Ends {
            name: inside("anon_inode:[").map_or_else(|| link.clone(), Text::from),
            peers,
        }
    }

    /// `our_mode` is that of a pipe's end, whose holders don't count.
    fn holders_of(
        &mut self,
        link: &Text,
        our_mode: Option<u32>,
        family: &dyn Fn() -> Vec<i32>,
    ) -> Option<Vec<i32>> {
        let is_stale = machine::monotonic_now() > self.scanning.last + LIFETIME;
        if is_stale || !self.holders.contains_key(link) {
            self.holders = self
                .scanning
                .run(|| scan(&family()))
                .unwrap_or_else(|| std::mem::take(&mut self.holders));
        }
        let others = self
            .holders
            .get(link)?
            .iter()
            .filter(|(_, mode)| Some(*mode) != our_mode);
        Some(Vec::from_iter(others.map(|&(pid, _)| pid))).filter(|pids| !pids.is_empty())
    }
}

fn scan(pids: &[i32]) -> FxHashMap<Text, Vec<(i32, u32)>> {
    let mut holders = FxHashMap::<_, Vec<_>>::default();
    for &pid in pids.iter().filter(|_| pids.len() <= MOST_PROCESSES) {
        for holdings::Descriptor { link, target } in
            holdings::descriptors(pid).into_iter().flatten()
        {
            let mode = match target.bytes() {
                name if name.starts_with(b"pipe:[") => mode_of(&link),
                name => name.starts_with(b"socket:[").then_some(0),
            };
            mode.into_iter()
                .for_each(|mode| holders.entry(target.clone()).or_default().push((pid, mode)));
        }
    }
    holders
}
