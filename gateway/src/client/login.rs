//! Stored logins: one file for each gateway URL, shared by every `connect` of the user.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use jiff::Timestamp;
use seatgate::oauth::ProviderTokens;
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

/// The flag that names the folder of stored logins.
#[derive(clap::Args)]
pub struct LoginDir {
    /// Where logins are stored [default: ~/.local/state/seatgate/logins]
    #[arg(long, value_name = "DIR", env = "SEATGATE_LOGIN_DIR")]
    login_dir: Option<PathBuf>,
}

/// The place on disk of the login for one URL.
pub struct LoginStore {
    dir: PathBuf,
    /// The file's name without its extension, which is a digest of the URL.
    name: String,
    url: String,
}

/// An exclusive file lock, which a process must hold to write the login. The system releases it if
/// the process dies.
pub struct Lock {
    _file: File,
}

/// The content of a login's file. It has no `Debug`, so that the tokens cannot reach a log.
#[derive(Clone, Deserialize, Serialize)]
pub struct Login {
    version: u64,
    url: String,
    #[serde(flatten)]
    pub provider: Provider,
    /// The token that the gateway gets. With `sends_id_token`, that is the ID token.
    pub access_token: String,
    pub refresh_token: Option<String>,
    /// When renewal in the background begins.
    pub renew_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    /// The arguments of the command that made the login, so that an error can say how to sign in
    /// again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arguments: Vec<String>,
    /// Members that a later release added. They are written back unchanged.
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl LoginDir {
    /// Returns the place of the login for `gateway`, whether or not one is stored.
    ///
    /// # Errors
    ///
    /// Fails if no folder was given and the user has no home folder.
    pub fn store(&self, gateway: &Endpoint) -> Result<LoginStore, UsageError> {
        // XDG_STATE_HOME is not used, because MCP clients give their servers little more than HOME
        // and PATH.
        let dir = match (&self.login_dir, std::env::home_dir()) {
            (Some(dir), _) => dir.clone(),
            (None, Some(home)) => home.join(".local/state/seatgate/logins"),
            (None, None) => {
                return Err(UsageError::new(
                    "there is no home folder: set HOME, or pass --login-dir",
                ));
            }
        };
        let url = gateway.resource();
        let name = short_digest(&url, 16);
        Ok(LoginStore { dir, name, url })
    }
}

impl LoginStore {
    /// Returns the other URLs with the same origin that have a login in this folder, in sorted
    /// order.
    pub fn others_of_same_origin(&self) -> Vec<Endpoint> {
        let mut others = Vec::new();
        let Ok(own) = Endpoint::parse(&self.url) else {
            return others;
        };
        let Ok(entries) = std::fs::read_dir(&self.dir) else {
            return others;
        };
        for entry in entries.flatten() {
            if let Some(other) = url_of_login(&entry.path())
                && other.origin() == own.origin()
                && other != own
            {
                others.push(other);
            }
        }
        others.sort_by_key(Endpoint::resource);
        others
    }

    /// Returns the path of the login's file, which may not exist.
    pub fn path(&self) -> PathBuf {
        self.dir.join(&self.name).with_extension("json")
    }

    /// Reads the login. It needs no lock.
    ///
    /// # Errors
    ///
    /// Fails if the file is missing, unreadable or damaged, is from a later release, or is for
    /// another URL.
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
        // The parser's error is dropped, because it could quote a token.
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

    /// Creates the folder if necessary, and waits up to 30 s for the lock.
    ///
    /// # Errors
    ///
    /// Fails if the lock file cannot be opened, or another process keeps the lock.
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
            // In a read-only folder, an existing lock file can still be locked.
            .or_else(|error| File::open(&path).map_err(|_| error))
            .with_context(|| cannot_write(&path))?;
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Lock { _file: file }),
                Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                    sleep(LOCK_POLL).await;
                }
                Err(error) => {
                    let path = path.display();
                    let message =
                        format!("cannot lock {path}: {error}; look for a stopped seatgate");
                    return Err(anyhow::Error::new(error).context(message));
                }
            }
        }
    }

    /// Replaces the file in one step, so that readers need no lock.
    ///
    /// # Errors
    ///
    /// Fails if the folder or the file cannot be written.
    pub fn save(&self, login: &Login, _: &Lock) -> anyhow::Result<()> {
        let write = || -> io::Result<()> {
            // A temporary file is created with mode 0600.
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
    /// Creates the login for `gateway` from the tokens of a sign-in.
    ///
    /// # Errors
    ///
    /// Fails if the gateway is to get the ID token, and the provider sent none.
    pub fn new(
        gateway: &Endpoint,
        provider: Provider,
        tokens: ProviderTokens,
    ) -> anyhow::Result<Self> {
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
        login.set_tokens(tokens)?;
        Ok(login)
    }

    /// Spends the refresh token, and returns the login with its new tokens.
    ///
    /// # Errors
    ///
    /// Fails if there is no refresh token, or the provider refuses it or cannot be reached.
    pub async fn renewed(mut self) -> anyhow::Result<Self> {
        let token = self
            .refresh_token
            .as_deref()
            .context("the provider gave no refresh token")?;
        let tokens = self.provider.refresh(token).await?;
        self.set_tokens(tokens)?;
        Ok(self)
    }

    fn set_tokens(&mut self, tokens: ProviderTokens) -> anyhow::Result<()> {
        self.access_token = if self.provider.sends_id_token {
            tokens.id_token.context(
                "the provider sent no ID token: add --scope openid, or leave out --id-token",
            )?
        } else {
            tokens.access
        };
        // If the provider sends no new refresh token, the old one stays valid.
        if tokens.refresh.is_some() {
            self.refresh_token = tokens.refresh;
        }
        self.expires_at = None;
        self.renew_at = None;
        if let Some(lifetime) = tokens.lifetime {
            let now = Timestamp::now();
            self.expires_at = now.checked_add(lifetime).ok();
            if self.refresh_token.is_some() {
                let until_renewal = lifetime - EARLIEST_RENEWAL.min(lifetime / 4);
                self.renew_at = now.checked_add(until_renewal).ok();
            }
        }
        Ok(())
    }

    /// Returns the shell command with which the user can sign in again.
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

/// Returns the URL that the file at `path` holds a login for, or `None` if it is not a login.
fn url_of_login(path: &Path) -> Option<Endpoint> {
    if path.extension()? != "json" {
        return None;
    }
    let file = File::open(path).ok()?.take(LARGEST_FILE);
    let document: Value = serde_json::from_reader(io::BufReader::new(file)).ok()?;
    Endpoint::parse(document["url"].as_str()?).ok()
}

fn cannot_write(path: &Path) -> String {
    format!(
        "cannot write {}; check its folder's permissions, or pass --login-dir",
        path.display()
    )
}
