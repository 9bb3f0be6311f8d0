//! Fetches files by build id from debuginfod servers, into the cache that GDB and elfutils use.
//!
//! The variables are those of `debuginfod-client-config(7)`, with elfutils' defaults.

use std::cell::RefCell;
use std::env;
use std::fs::{self, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::download::{Failure, Request};
use super::notice::{Announce, Notice};
use crate::elf::Image;
use crate::text::{Text, hex, os_text};
use crate::units::show_size;

const TIMEOUT_SECONDS: i64 = 90;
const RETRIES: i64 = 2;
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// An empty file in the cache means that no server had the file. It is believed for this long.
const MISS_LIFETIME: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub enum Artifact {
    DebugInfo,
    Executable,
}

pub struct Client {
    /// A server that fails is dropped, so that it costs one timeout and not one for each module.
    servers: RefCell<Vec<String>>,
    /// What is wrong with the settings. It is said when a file is first wanted.
    complaints: RefCell<Vec<String>>,
    cache: PathBuf,
    request: Request,
    retries: i64,
    announce: Announce,
}

fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn number_variable(name: &str) -> Option<i64> {
    env::var(name).ok()?.trim().parse().ok()
}

fn cache_folder() -> Option<PathBuf> {
    let in_home = |name| Some(path_variable("HOME")?.join(name));
    let old = || in_home(".debuginfod_client_cache").filter(|folder| folder.is_dir());
    let standard = || {
        Some(
            path_variable("XDG_CACHE_HOME")
                .or_else(|| in_home(".cache"))?
                .join("debuginfod_client"),
        )
    };
    path_variable("DEBUGINFOD_CACHE_PATH")
        .or_else(old)
        .or_else(standard)
}

/// A word like `ima:enforcing` sets the policy for the servers after it.
fn servers(urls: &str, complaints: &mut Vec<String>) -> Vec<String> {
    let (mut servers, mut needs_signatures) = (Vec::new(), false);
    for word in urls
        .split_whitespace()
        .map(|word| word.trim_end_matches('/'))
    {
        match word.strip_prefix("ima:") {
            Some(policy) => needs_signatures = policy != "ignore",
            None if needs_signatures => complaints.push(format!(
                "the debuginfod server {word} isn't used: ima:enforcing wants signatures checked, \
                 which sampler can't do; put ima:ignore before it in DEBUGINFOD_URLS, or fetch \
                 the files with debuginfod-find"
            )),
            None if word.contains("://") => servers.push(word.to_owned()),
            None => servers.push(format!("http://{word}")),
        }
    }
    servers
}

/// They often hold credentials, so a line is never shown.
fn headers(complaints: &mut Vec<String>) -> Vec<(String, String)> {
    let Some(path) = path_variable("DEBUGINFOD_HEADERS_FILE") else {
        return Vec::new();
    };
    let mut complain = |problem| {
        complaints.push(format!(
            "DEBUGINFOD_HEADERS_FILE {}: {problem}",
            os_text(&path)
        ))
    };
    let text = fs::read_to_string(&path)
        .map_err(|error| complain(error.to_string()))
        .unwrap_or_default();
    let mut headers = Vec::new();
    for (line, number) in text
        .trim_start_matches('\u{feff}')
        .lines()
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty())
    {
        match line
            .split_once(':')
            .map(|(name, value)| (name.trim(), value.trim()))
        {
            Some((name, value)) if Request::is_header(name, value) => {
                headers.push((name.to_owned(), value.to_owned()))
            }
            _ => complain(format!(
                "line {number} is left out; write it as `Name: value`"
            )),
        }
    }
    headers
}

impl Client {
    pub fn from_environment(announce: Announce) -> Option<Self> {
        let urls = env::var("DEBUGINFOD_URLS")
            .ok()
            .filter(|urls| !urls.trim().is_empty())?;
        let mut complaints = Vec::new();
        let positive = |number: i64| u64::try_from(number).ok().filter(|&number| number > 0);
        let seconds = |name, default| {
            positive(number_variable(name).unwrap_or(default)).map(Duration::from_secs)
        };
        let request = Request {
            headers: headers(&mut complaints),
            longest_silence: seconds("DEBUGINFOD_TIMEOUT", TIMEOUT_SECONDS),
            longest_time: seconds("DEBUGINFOD_MAXTIME", 0),
            largest_size: number_variable("DEBUGINFOD_MAXSIZE").and_then(positive),
        };
        Some(Self {
            servers: servers(&urls, &mut complaints).into(),
            complaints: complaints.into(),
            cache: cache_folder()?,
            request,
            retries: number_variable("DEBUGINFOD_RETRY_LIMIT").unwrap_or(RETRIES),
            announce,
        })
    }

    fn warn(&self, text: &str) {
        (self.announce)(Notice::Warning(text));
    }

    /// `name` is only for the user's benefit.
    pub fn get(&self, build_id: &[u8], artifact: Artifact, name: &Text) -> Option<Image> {
        build_id.first()?;
        let leaf = match artifact {
            Artifact::DebugInfo => "debuginfo",
            Artifact::Executable => "executable",
        };
        let path = self.cache.join(hex(build_id)).join(leaf);
        let open = |path: &Path| {
            Image::open(path)
                .ok()
                .filter(|image| image.build_id() == build_id)
        };
        let age = |found: &fs::Metadata| found.modified().ok()?.elapsed().ok();
        if fs::metadata(&path).is_ok_and(|found| {
            found.len() == 0 && age(&found).is_some_and(|age| age < MISS_LIFETIME)
        }) {
            return None;
        }
        if let Some(cached) = open(&path) {
            return Some(cached);
        }
        self.complaints
            .take()
            .iter()
            .for_each(|complaint| self.warn(complaint));
        let partial = path.with_added_extension(std::process::id().to_string());
        let servers = self.servers.borrow().clone();
        let mut misses = 0;
        for server in &servers {
            let url = format!("{server}/buildid/{}/{leaf}", hex(build_id));
            let outcome = self.download(
                &url,
                &partial,
                &format!("fetching {leaf} for {name} from {server}"),
            );
            if outcome.is_ok() && open(&partial).is_some() && fs::rename(&partial, &path).is_ok() {
                return open(&path);
            }
            let _ = fs::remove_file(&partial);
            match outcome {
                Ok(()) => self.warn(&format!(
                    "{server} sent a file that is not {name}'s; it was discarded"
                )),
                Err(Failure::NotFound) => misses += 1,
                Err(Failure::OverLimit(limit)) => {
                    self.warn(&format!("the {leaf} for {name} wasn't fetched: {limit}"))
                }
                Err(Failure::Passing(reason) | Failure::Lasting(reason)) => {
                    self.warn(&format!(
                        "giving up on the debuginfod server {server}: {reason}"
                    ));
                    self.servers.borrow_mut().retain(|other| other != server);
                }
            }
        }
        if misses > 0 && misses == servers.len() {
            let _ = File::create(&path);
        }
        None
    }

    fn download(&self, url: &str, path: &Path, activity: &str) -> Result<(), Failure> {
        let folder = path.parent().unwrap_or(path);
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .map_err(Failure::of_cache)?;
        let show = |size| {
            (self.announce)(Notice::Progress(&format!(
                "{activity}: {}",
                show_size(size)
            )))
        };
        let mut outcome = self.request.download(url, path, show);
        for _ in 0..self.retries {
            let Err(Failure::Passing(_)) = outcome else {
                break;
            };
            std::thread::sleep(RETRY_PAUSE);
            outcome = self.request.download(url, path, show);
        }
        (self.announce)(Notice::Progress(""));
        outcome
    }
}
