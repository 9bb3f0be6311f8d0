//! Copies one file from a debuginfod server, within the user's limits.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use ureq::http::{HeaderName, HeaderValue};

use crate::text::Text;
use crate::units::show_size;
use crate::untrusted;

const LARGEST_DOWNLOAD: u64 = 8 << 30;

#[derive(Clone)]
pub struct Request {
    pub headers: Vec<(String, String)>,
    pub longest_silence: Option<Duration>,
    pub longest_time: Option<Duration>,
    pub largest_size: Option<u64>,
}

pub enum Failure {
    NotFound,
    /// Of this file alone.
    OverLimit(String),
    /// Another try may work.
    Passing(String),
    Lasting(String),
}

impl Failure {
    pub fn of_cache(error: io::Error) -> Self {
        Self::Lasting(format!("can't write to its cache: {error}"))
    }
}

impl Request {
    pub fn is_header(name: &str, value: &str) -> bool {
        HeaderName::try_from(name).is_ok() && HeaderValue::try_from(value).is_ok()
    }

    fn check_size(&self, size: u64) -> Result<(), Failure> {
        match self.largest_size {
            Some(limit) if size > limit => Err(Failure::OverLimit(
                "it is larger than DEBUGINFOD_MAXSIZE".to_owned(),
            )),
            _ if size > LARGEST_DOWNLOAD => Err(Failure::OverLimit(format!(
                "it is over {}",
                show_size(LARGEST_DOWNLOAD)
            ))),
            _ => Ok(()),
        }
    }

    /// `progress` hears the size so far.
    pub fn download(&self, url: &str, path: &Path, progress: impl Fn(u64)) -> Result<(), Failure> {
        let mut file = File::create(path).map_err(Failure::of_cache)?;
        // The client can only limit a whole transfer, and a large one takes long. A thread lets us
        // limit each silence.
        let ((sender, pieces), request, url) =
            (mpsc::sync_channel(16), self.clone(), url.to_owned());
        std::thread::spawn(move || {
            request
                .read(&url, &sender)
                .or_else(|failure| sender.send(Err(failure)).map_err(drop))
        });
        let (mut size, start) = (0, Instant::now());
        loop {
            progress(size);
            let left = self
                .longest_time
                .map(|limit| limit.saturating_sub(start.elapsed()));
            let patience = left
                .into_iter()
                .chain(self.longest_silence)
                .min()
                .unwrap_or(Duration::MAX);
            let piece = match pieces.recv_timeout(patience) {
                Ok(piece) if !patience.is_zero() => piece?,
                _ if Some(patience) == left => {
                    return Err(Failure::OverLimit(
                        "it takes longer than DEBUGINFOD_MAXTIME".to_owned(),
                    ));
                }
                _ => {
                    return Err(Failure::Lasting(format!(
                        "no answer in {} s (DEBUGINFOD_TIMEOUT sets that)",
                        patience.as_secs()
                    )));
                }
            };
            if piece.is_empty() {
                return Ok(());
            }
            size += piece.len() as u64;
            self.check_size(size)?;
            file.write_all(&piece).map_err(Failure::of_cache)?;
        }
    }

    /// An empty piece is the end.
    fn read(
        &self,
        url: &str,
        pieces: &mpsc::SyncSender<Result<Vec<u8>, Failure>>,
    ) -> Result<(), Failure> {
        let mut body = match url.strip_prefix("file://") {
            Some(path) => self.open_file(path)?,
            None => self.open_http(url)?,
        };
        loop {
            let mut bytes = vec![0; 256 << 10];
            let length = body
                .read(&mut bytes)
                .map_err(|error| Failure::Passing(error.to_string()))?;
            bytes.truncate(length);
            if pieces.send(Ok(bytes)).is_err() || length == 0 {
                return Ok(());
            }
        }
    }

    fn open_file(&self, path: &str) -> Result<Box<dyn Read>, Failure> {
        let path =
            percent_encoding::percent_decode_str(path.strip_prefix("localhost").unwrap_or(path));
        match untrusted::open_regular(Text::from(path.collect::<Vec<_>>()).as_path()) {
            Ok(file) => Ok(Box::new(file)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Failure::NotFound),
            Err(error) => Err(Failure::Lasting(error.to_string())),
        }
    }

    fn open_http(&self, url: &str) -> Result<Box<dyn Read>, Failure> {
        #[expect(
            deprecated,
            reason = "the other provider takes minutes to build, for key exchange that public \
                      files can do without"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let tls = ureq::tls::TlsConfig::builder()
            .root_certs(ureq::tls::RootCerts::PlatformVerifier)
            .build();
        let config = ureq::Agent::config_builder()
            .tls_config(tls)
            .user_agent(concat!("sampler/", env!("CARGO_PKG_VERSION")));
        let limit = self
            .largest_size
            .map(|size| ("X-DEBUGINFOD-MAXSIZE".to_owned(), size.to_string()));
        let get = config.build().new_agent().get(url);
        let get = self
            .headers
            .iter()
            .chain(&limit)
            .fold(get, |get, (name, value)| get.header(name, value));
        let body = match get.call() {
            Ok(response) => response.into_body(),
            Err(ureq::Error::StatusCode(404)) => return Err(Failure::NotFound),
            // That is how a server refuses a file for the size in our header.
            Err(ureq::Error::StatusCode(406)) if limit.is_some() => {
                return self
                    .check_size(u64::MAX)
                    .map(|()| Box::new(io::empty()) as _);
            }
            Err(error @ ureq::Error::StatusCode(400..=407)) => {
                return Err(Failure::Lasting(error.to_string()));
            }
            Err(error) => return Err(Failure::Passing(error.to_string())),
        };
        self.check_size(body.content_length().unwrap_or(0))?;
        Ok(Box::new(body.into_reader()))
    }
}
