//! Fetches files by build id from debuginfod servers, into the cache that GDB and elfutils use.

use std::cell::RefCell;
use std::env;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use super::late::{Announce, News};
use crate::elf::Image;
use crate::text::{Text, hex};
use crate::units::show_size;

/// How long a server may stay silent, unless `DEBUGINFOD_TIMEOUT` says otherwise.
const PATIENCE: Duration = Duration::from_secs(20);

/// An empty file in the cache means that no server had the file. elfutils believes it for this long, too.
const MISS_LIFETIME: Duration = Duration::from_secs(600);

const LARGEST_DOWNLOAD: u64 = 8 << 30;

#[derive(Clone, Copy)]
pub enum Artifact {
    DebugInfo,
    Executable,
}

pub struct Client {
    /// A server that fails is dropped, so that it costs one timeout and not one for each module.
    servers: RefCell<Vec<String>>,
    cache: PathBuf,
    patience: Duration,
    announce: Announce,
}

enum Transfer {
    Bytes(Vec<u8>),
    Done,
    NotFound,
    Failed(String),
}

fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let legacy = || variable("HOME").map(|home| home.join(".debuginfod_client")).filter(|folder| folder.is_dir());
    let standard = || {
        Some(variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))?.join("debuginfod_client"))
    };
    variable("DEBUGINFOD_CACHE_PATH").or_else(legacy).or_else(standard)
}

impl Client {
    pub fn from_environment(announce: Announce) -> Option<Self> {
        let urls = env::var("DEBUGINFOD_URLS").ok()?;
        let address = |url: &str| if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        // Words like `ima:enforcing` set a policy for elfutils, and name no server.
        let urls = urls.split_whitespace().filter(|url| !url.starts_with("ima:"));
        let servers: Vec<_> = urls.map(|url| address(url.trim_end_matches('/'))).collect();
        let timeout = env::var("DEBUGINFOD_TIMEOUT").ok().and_then(|seconds| seconds.trim().parse().ok());
        let patience = timeout.filter(|&seconds| seconds > 0).map_or(PATIENCE, Duration::from_secs);
        (!servers.is_empty()).then_some(Self { servers: servers.into(), cache: cache_folder()?, patience, announce })
    }

    /// `name` is only for the user's benefit.
    pub fn get(&self, build_id: &[u8], artifact: Artifact, name: &Text) -> Option<Image> {
        build_id.first()?;
        let leaf = match artifact {
            Artifact::DebugInfo => "debuginfo",
            Artifact::Executable => "executable",
        };
        let path = self.cache.join(hex(build_id)).join(leaf);
        let open = |path: &Path| Image::open(path).ok().filter(|image| image.build_id() == build_id);
        let age = |found: &fs::Metadata| found.modified().ok()?.elapsed().ok();
        if fs::metadata(&path).is_ok_and(|found| found.len() == 0 && age(&found).is_some_and(|age| age < MISS_LIFETIME))
        {
            return None;
        }
        if let Some(cached) = open(&path) {
            return Some(cached);
        }
        let partial = path.with_added_extension(std::process::id().to_string());
        let servers = self.servers.borrow().clone();
        let mut misses = 0;
        for server in &servers {
            let url = format!("{server}/buildid/{}/{leaf}", hex(build_id));
            let outcome = self.download(url, &partial, &format!("fetching {leaf} for {name} from {server}"));
            if outcome == Ok(true) && open(&partial).is_some() && fs::rename(&partial, &path).is_ok() {
                return open(&path);
            }
            let _ = fs::remove_file(&partial);
            match outcome {
                Ok(false) => misses += 1,
                Ok(true) => (self.announce)(News::Warning(&format!(
                    "{server} sent a file that is not {name}'s; it was discarded"
                ))),
                Err(reason) => {
                    (self.announce)(News::Warning(&format!("giving up on the debuginfod server {server}: {reason}")));
                    self.servers.borrow_mut().retain(|other| other != server);
                }
            }
        }
        if misses > 0 && misses == servers.len() {
            let _ = File::create(&path);
        }
        None
    }

    /// `Ok(false)` if the server doesn't have the file.
    fn download(&self, url: String, path: &Path, activity: &str) -> Result<bool, String> {
        let cannot_cache = |error| format!("can't write to its cache: {error}");
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path.parent().unwrap_or(path))
            .map_err(cannot_cache)?;
        let mut file = File::create(path).map_err(cannot_cache)?;
        // The client can only limit a whole transfer, and a large one takes long. A thread lets us limit each silence.
        let (sender, receiver) = mpsc::sync_channel(16);
        std::thread::spawn(move || {
            sender.send(transfer(&url, &sender).unwrap_or_else(|error| Transfer::Failed(error.to_string()))).is_ok()
        });
        let mut size = 0;
        let outcome = loop {
            (self.announce)(News::Progress(&format!("{activity}: {}", show_size(size))));
            match receiver.recv_timeout(self.patience) {
                Ok(Transfer::Bytes(_)) if size > LARGEST_DOWNLOAD => break Err("the file is too large".to_owned()),
                Ok(Transfer::Bytes(bytes)) => match file.write_all(&bytes) {
                    Ok(()) => size += bytes.len() as u64,
                    Err(error) => break Err(cannot_cache(error)),
                },
                Ok(Transfer::Done) => break Ok(true),
                Ok(Transfer::NotFound) => break Ok(false),
                Ok(Transfer::Failed(reason)) => break Err(reason),
                Err(_) => {
                    break Err(format!("no answer in {} s (DEBUGINFOD_TIMEOUT sets that)", self.patience.as_secs()));
                }
            }
        };
        (self.announce)(News::Progress(""));
        outcome
    }
}

fn transfer(url: &str, sender: &mpsc::SyncSender<Transfer>) -> Result<Transfer, ureq::Error> {
    #[expect(
        deprecated,
        reason = "the other provider takes minutes to build, for key exchange that public files can do without"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let tls = ureq::tls::TlsConfig::builder().root_certs(ureq::tls::RootCerts::PlatformVerifier).build();
    let config =
        ureq::Agent::config_builder().tls_config(tls).user_agent(concat!("sampler/", env!("CARGO_PKG_VERSION")));
    let mut body = match config.build().new_agent().get(url).call() {
        Err(ureq::Error::StatusCode(404)) => return Ok(Transfer::NotFound),
        response => response?.into_body().into_reader(),
    };
    loop {
        let mut bytes = vec![0; 256 << 10];
        let length = body.read(&mut bytes)?;
        bytes.truncate(length);
        if length == 0 || sender.send(Transfer::Bytes(bytes)).is_err() {
            return Ok(Transfer::Done);
        }
    }
}
