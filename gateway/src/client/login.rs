//! Stored logins: one file for each gateway URL, shared by every `connect` of the user.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use jiff::Timestamp;
use openidconnect::OAuth2TokenResponse;
use openidconnect::core::CoreTokenResponse;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::time::{Instant, sleep};

use super::endpoint::Endpoint;
use super::provider::{Provider, TIMEOUT};
use super::short_digest;
use crate::error::UsageError;

const VERSION: u64 = 1;
const LARGEST_FILE: u64 = 1 << 20;
/// A token is renewed in the last quarter of its life, and no earlier than this before its end.
const EARLIEST_RENEWAL: Duration = Duration::from_secs(60);
const LOCK_PATIENCE: Duration = TIMEOUT.saturating_mul(2);
const LOCK_POLL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct LoginDir {
    /// Where logins are stored [default: ~/.local/state/seatgate/logins]
    #[arg(long, value_name = "DIR", env = "SEATGATE_LOGIN_DIR")]
    login_dir: Option<PathBuf>,
}

pub struct LoginStore {
    dir: PathBuf,
    name: String,
    url: String,
}

/// The right to write the login. The system takes it back from a process that dies.
pub struct Lock {
    _file: File,
}

/// The file's content. It has no `Debug`, because of the tokens.
#[derive(Clone, Deserialize, Serialize)]
pub struct Login {
    version: u64,
    url: String,
    #[serde(flatten)]
    pub provider: Provider,
    pub access_token: String,
    pub refresh_token: Option<String>,
    pub renew_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    /// Those of the command that made it, to say how to sign in again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arguments: Vec<String>,
    /// What a later release added.
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl LoginDir {
    pub fn store(&self, gateway: &Endpoint) -> Result<LoginStore, UsageError> {
        // Not XDG_STATE_HOME: MCP clients hand their servers little more than HOME and PATH.
        let usual = || Some(std::env::home_dir()?.join(".local/state/seatgate/logins"));
        let dir = self.login_dir.clone().or_else(usual);
        let dir = dir.ok_or_else(|| {
            UsageError::new("there is no home folder: set HOME, or pass --login-dir")
        })?;
        let url = gateway.resource();
        let name = short_digest(&url, 16);
        Ok(LoginStore { dir, name, url })
    }
}

impl LoginStore {
    /// The other URLs of its origin that have a login here.
    pub fn neighbours(&self) -> Vec<Endpoint> {
        let url_in = |entry: std::fs::DirEntry| {
            let file = File::open(
                Some(entry.path()).filter(|path| path.extension() == Some("json".as_ref()))?,
            )
            .ok()?;
            let document: Value =
                serde_json::from_reader(io::BufReader::new(file.take(LARGEST_FILE))).ok()?;
            Endpoint::parse(document["url"].as_str().filter(|url| *url != self.url)?).ok()
        };
        let origin = Endpoint::parse(&self.url).map(|own| own.url().origin());
        let all = std::fs::read_dir(&self.dir)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(url_in);
        let mut neighbours: Vec<Endpoint> = all
            .filter(|other| Ok(other.url().origin()) == origin)
            .collect();
        neighbours.sort_by_key(Endpoint::resource);
        neighbours
    }

    pub fn path(&self) -> PathBuf {
        self.dir.join(&self.name).with_extension("json")
    }

    pub fn load(&self) -> anyhow::Result<Login> {
        let path = self.path();
        let again = format!("run `seatgate login {}`", self.url);
        let mut bytes = Vec::new();
        match File::open(&path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!(
                    "no login is stored for {}: {again}, or pass --token-file",
                    self.url
                )
            }
            read => read.with_context(|| format!("cannot read {}", path.display()))?,
        };
        // The parser's own message could quote a token.
        let damaged = |_| {
            anyhow!(
                "{} is not a stored login in UTF-8 JSON: {again}",
                path.display()
            )
        };
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let document: Value = serde_json::from_slice(text).map_err(damaged)?;
        ensure!(
            document["version"]
                .as_u64()
                .is_none_or(|version| version <= VERSION),
            "{} was written by a later release: upgrade seatgate, or {again}",
            path.display()
        );
        let login: Login = serde_json::from_value(document).map_err(damaged)?;
        ensure!(
            login.url == self.url,
            "{} holds the login for another URL: {again}",
            path.display()
        );
        Ok(login)
    }

    pub async fn lock(&self) -> anyhow::Result<Lock> {
        let path = self.path().with_extension("lock");
        let file = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.dir)
            .and_then(|()| {
                OpenOptions::new()
                    .create(true)
                    .append(true)
                    .mode(0o600)
                    .open(&path)
            })
            .or_else(|error| File::open(&path).map_err(|_| error))
            .with_context(|| cannot_write(&path))?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Lock { _file: file }),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    sleep(LOCK_POLL).await
                }
                Err(error) => bail!(
                    "cannot lock {}: {error}; look for a stopped seatgate",
                    path.display()
                ),
            }
        }
    }

    /// Replaces the file in one step, so that readers need no lock.
    pub fn save(&self, login: &Login, _: &Lock) -> anyhow::Result<()> {
        let write = || -> io::Result<()> {
            // Made with mode 0600.
            let mut draft = tempfile::NamedTempFile::new_in(&self.dir)?;
            draft.write_all(format!("{}\n", serde_json::to_string_pretty(login)?).as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist(self.path())?;
            File::open(&self.dir)?.sync_all()
        };
        write().with_context(|| cannot_write(&self.path()))
    }
}

impl Login {
    pub fn new(gateway: &Endpoint, provider: Provider, tokens: &CoreTokenResponse) -> Self {
        let mut login = Self {
            version: VERSION,
            url: gateway.resource(),
            provider,
            access_token: String::new(),
            refresh_token: None,
            renew_at: None,
            expires_at: None,
            arguments: Vec::new(),
            unknown: Map::new(),
        };
        login.take(tokens);
        login
    }

    /// The login after its refresh token is spent.
    pub async fn renewed(mut self) -> anyhow::Result<Self> {
        let token = self
            .refresh_token
            .as_deref()
            .context("the provider gave no refresh token")?;
        let tokens = self.provider.refresh(token).await?;
        self.take(&tokens);
        Ok(self)
    }

    fn take(&mut self, tokens: &CoreTokenResponse) {
        let after = |span: Duration| Timestamp::now().checked_add(span).ok();
        self.access_token.clone_from(tokens.access_token().secret());
        // Without a new one, the old one stays valid.
        self.refresh_token = tokens
            .refresh_token()
            .map(|token| token.secret().clone())
            .or(self.refresh_token.take());
        self.expires_at = tokens.expires_in().and_then(after);
        let renewable = tokens.expires_in().filter(|_| self.refresh_token.is_some());
        self.renew_at = renewable.and_then(|life| after(life - EARLIEST_RENEWAL.min(life / 4)));
    }

    pub fn command(&self) -> String {
        match shlex::try_join(self.arguments.iter().map(String::as_str)) {
            Ok(words) if !words.is_empty() => format!("seatgate {words}"),
            _ => format!(
                "seatgate login {} --client-id {}",
                self.url, self.provider.client_id
            ),
        }
    }
}

fn cannot_write(path: &Path) -> String {
    format!(
        "cannot write {}; check its folder's permissions, or pass --login-dir",
        path.display()
    )
}
