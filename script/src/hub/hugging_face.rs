//! Downloading from the Hugging Face Hub.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use nnscript_core::{Error, ErrorKind, Result};
use sha2::{Digest, Sha256};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use super::cache::Cache;
use super::{Hub, HubFile, is_plain};
use crate::{Host, Progress};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;
const CHUNK_BYTES: usize = 1 << 18;
/// A large file's ETag is its SHA-256, in this many hexadecimal digits.
const SHA256_DIGITS: usize = 64;

/// The Hugging Face Hub, with the cache and the `HF_*` environment variables that its other clients use.
pub struct HuggingFaceHub {
    endpoint: String,
    cache: Option<PathBuf>,
    token: Option<String>,
    is_offline: bool,
    shows_progress: bool,
    agent: OnceCell<Agent>,
    /// By model and revision. A branch is looked up once, so that all the files are of one commit.
    commits: RefCell<BTreeMap<[String; 2], Commit>>,
}

#[derive(Clone)]
struct Commit {
    id: String,
    /// Whether the hub could not be asked, so that there is only the cache.
    is_offline: bool,
}

/// What the hub says of a file.
struct Metadata {
    commit: String,
    etag: String,
    bytes: Option<u64>,
}

enum Failure {
    /// The hub did not answer, or is out of order.
    Unreachable(String),
    Refused(Error),
}

impl HuggingFaceHub {
    /// Reads the environment. Nothing is sent until a script names a model.
    pub fn from_env() -> Self {
        let path = |name| variable(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let stored_token =
            || fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| in_home("token"))?).ok();
        let token = variable("HF_TOKEN")
            .or_else(stored_token)
            .map(|token| token.trim().to_owned());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.to_owned());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path("HF_HUB_CACHE")
                .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
                .or_else(|| in_home("hub")),
            token: token
                .filter(|token| !token.is_empty() && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            is_offline: is_set("HF_HUB_OFFLINE") || is_set("TRANSFORMERS_OFFLINE"),
            shows_progress: !is_set("HF_HUB_DISABLE_PROGRESS_BARS"),
            agent: OnceCell::new(),
            commits: RefCell::default(),
        }
    }

    fn agent(&self) -> &Agent {
        self.agent.get_or_init(|| {
            let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
            #[cfg(any(windows, target_os = "macos"))]
            let tls = tls.provider(ureq::tls::TlsProvider::NativeTls);
            #[cfg(not(any(windows, target_os = "macos")))]
            #[allow(
                deprecated,
                reason = "the other provider, aws-lc, takes minutes to build"
            )]
            let tls = tls.unversioned_rustls_crypto_provider(
                rustls::crypto::ring::default_provider().into(),
            );
            let config = Agent::config_builder()
                .tls_config(tls.build())
                .user_agent(concat!("nnscript/", env!("CARGO_PKG_VERSION")))
                .redirect_auth_headers(RedirectAuthHeaders::SameHost)
                .http_status_as_error(false);
            config.build().into()
        })
    }

    /// With the token, and the time limit in the variable `timeout`.
    fn prepare<B>(&self, mut request: RequestBuilder<B>, timeout: &str) -> RequestBuilder<B> {
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let seconds = variable(timeout).and_then(|seconds| seconds.parse::<u32>().ok());
        let limit = Some(seconds.map_or(DEFAULT_TIMEOUT, |seconds| {
            Duration::from_secs(seconds.into())
        }));
        request
            .config()
            .timeout_resolve(limit)
            .timeout_connect(limit)
            .timeout_per_read(limit)
            .build()
    }

    fn url(&self, file: HubFile) -> String {
        let revision = file.revision.replace('/', "%2F");
        format!(
            "{}/{}/resolve/{revision}/{}",
            self.endpoint, file.model, file.name
        )
    }

    /// `None` if the model has no such file.
    fn ask(&self, file: HubFile) -> Result<Option<Metadata>, Failure> {
        let mut url = self.url(file);
        for _ in 0..MAX_REDIRECTS {
            let request = self.prepare(self.agent().head(&url), "HF_HUB_ETAG_TIMEOUT");
            let response = request.config().max_redirects(0).build().call();
            let response = response.map_err(|error| Failure::Unreachable(error.to_string()))?;
            // A renamed model redirects within the hub. A large file redirects to storage, which knows no commit.
            match header(&response, "location")
                .filter(|place| place.starts_with('/') && !place.starts_with("//"))
            {
                Some(place) if response.status().is_redirection() => {
                    let origin = Vec::from_iter(self.endpoint.split('/').take(3));
                    url = origin.join("/") + place;
                }
                _ => return self.metadata(file, &response),
            }
        }
        Err(Failure::Unreachable("it redirects in a circle".into()))
    }

    fn metadata(
        &self,
        file: HubFile,
        response: &Response<Body>,
    ) -> Result<Option<Metadata>, Failure> {
        let status = response.status();
        let refusal = |why: String| {
            Failure::Refused(self.error(file, why).with_help(
            "check the name, or give a folder that exists; a private or gated model needs HF_TOKEN",
        ))
        };
        match (status.as_u16(), header(response, "x-error-code")) {
            (200..400, _) => {}
            (404, None | Some("EntryNotFound")) => return Ok(None),
            (404, Some("RevisionNotFound")) => {
                return Err(refusal(format!("it has no revision {}", file.revision)));
            }
            (429 | 500.., _) => return Err(Failure::Unreachable(format!("it answers {status}"))),
            _ => {
                return Err(refusal(format!(
                    "there is no such model, or it is not open to you ({status})"
                )));
            }
        }
        let etag = header(response, "x-linked-etag").or(header(response, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let length = header(response, "content-length").filter(|_| status.is_success());
        match (header(response, "x-repo-commit"), etag) {
            // Both become names in the cache.
            (Some(commit), Some(etag)) if is_plain(commit, 1) && is_plain(etag, 1) => {
                Ok(Some(Metadata {
                    commit: commit.to_owned(),
                    etag: etag.to_owned(),
                    bytes: header(response, "x-linked-size")
                        .or(length)
                        .and_then(|bytes| bytes.parse().ok()),
                }))
            }
            _ => Err(Failure::Unreachable(
                "its answer has no commit or no ETag, as a hub's would".into(),
            )),
        }
    }

    fn download(
        &self,
        file: HubFile,
        metadata: &Metadata,
        target: &mut dyn Write,
        host: &dyn Host,
    ) -> io::Result<()> {
        let request = self.prepare(self.agent().get(self.url(file)), "HF_HUB_DOWNLOAD_TIMEOUT");
        let response = request.call().map_err(io::Error::other)?;
        if !response.status().is_success() {
            return Err(io::Error::other(format!(
                "it answers {}",
                response.status()
            )));
        }
        let mut body = response.into_body().into_reader();
        let mut hash = Sha256::new();
        let mut chunk = vec![0; CHUNK_BYTES];
        let mut done = 0;
        while let count @ 1.. = body.read(&mut chunk)? {
            if host.is_cancelled() {
                return Err(io::Error::other("it was interrupted"));
            }
            target.write_all(&chunk[..count])?;
            hash.update(&chunk[..count]);
            done += count as u64;
            if self.shows_progress {
                host.progress(Progress::Downloading {
                    file: file.name,
                    done,
                    bytes: metadata.bytes,
                });
            }
        }
        if let Some(bytes) = metadata.bytes.filter(|&bytes| bytes != done) {
            return Err(io::Error::other(format!("{done} bytes came of {bytes}")));
        }
        if metadata.etag.len() == SHA256_DIGITS && metadata.etag != format!("{:x}", hash.finalize())
        {
            return Err(io::Error::other(
                "what came does not have the SHA-256 that the hub lists",
            ));
        }
        Ok(())
    }

    fn add(
        &self,
        cache: &Cache,
        file: HubFile,
        metadata: &Metadata,
        host: &dyn Host,
    ) -> Result<PathBuf> {
        if let Some(path) = cache.file(&metadata.commit, file.name) {
            return Ok(path);
        }
        let mut broken = None;
        let added = cache.add(&metadata.commit, file.name, &metadata.etag, |target| {
            let file = HubFile {
                revision: &metadata.commit,
                ..file
            };
            let downloaded = self.download(file, metadata, target, host);
            host.progress(Progress::Stopped);
            downloaded.inspect_err(|error| broken = Some(error.to_string()))
        });
        added.map_err(|error| match broken {
            Some(_) if host.is_cancelled() => {
                Error::new(ErrorKind::Interrupted, "the download was interrupted")
            }
            Some(why) => self
                .error(file, why)
                .with_help("nothing of it was kept; try again"),
            None => error.with_help("HF_HOME chooses another place for the cache"),
        })
    }

    fn error(&self, file: HubFile, why: impl Display) -> Error {
        let HubFile { model, name, .. } = file;
        Error::new(
            ErrorKind::File,
            format!("cannot get {name} of {model} from {}: {why}", self.endpoint),
        )
    }
}

impl Hub for HuggingFaceHub {
    fn fetch(&self, file: HubFile, host: &dyn Host) -> Result<Option<PathBuf>> {
        let root = self
            .cache
            .as_ref()
            .ok_or_else(|| self.error(file, "there is no home folder; set HF_HOME"))?;
        let cache = Cache::of(root, file.model);
        let key = [file.model, file.revision].map(str::to_owned);
        let known = self.commits.borrow().get(&key).cloned();
        let remember = |id: &str, is_offline| {
            let id = id.to_owned();
            self.commits
                .borrow_mut()
                .insert(key.clone(), Commit { id, is_offline });
        };
        if let Some(Commit { id, is_offline }) = &known {
            let cached = cache.file(id, file.name);
            if cached.is_some() || *is_offline || cache.lacks(id, file.name) {
                return Ok(cached);
            }
        }

        let answer = if self.is_offline {
            Err(Failure::Unreachable("HF_HUB_OFFLINE is set".into()))
        } else {
            let revision = known.as_ref().map_or(file.revision, |commit| &commit.id);
            self.ask(HubFile { revision, ..file })
        };
        match answer {
            Ok(Some(metadata)) => {
                let path = self.add(&cache, file, &metadata, host)?;
                cache.note_commit(file.revision, &metadata.commit)?;
                remember(&metadata.commit, false);
                Ok(Some(path))
            }
            Ok(None) => {
                if let Some(commit) = &known {
                    cache.note_absence(&commit.id, file.name);
                }
                Ok(None)
            }
            Err(Failure::Unreachable(why)) => match cache
                .commit(file.revision)
                .filter(|_| known.is_none())
            {
                Some(commit) => {
                    if !self.is_offline {
                        host.warn(&format!(
                            "{} did not answer ({why}), so the cached {} is used",
                            self.endpoint, file.model
                        ));
                    }
                    remember(&commit, true);
                    Ok(cache.file(&commit, file.name))
                }
                None => Err(self
                    .error(
                        file,
                        format!("{why}, and it is not in the cache, {}", root.display()),
                    )
                    .with_help("check the name and the connection, or give a folder that exists")),
            },
            Err(Failure::Refused(error)) => Err(error),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()))
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
