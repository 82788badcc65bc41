//! Starts a stdio server's process for a caller, with its home, its variables and its sandbox.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};
use tokio::process::{Child, Command};

use super::bridge::{Caller, SHORTEST_REDACTED};
use crate::process::group::Group;
use crate::sandbox::network::proxy::{Proxy, ProxyUser};
use crate::sandbox::temporary::TemporaryFolder;
use crate::sandbox::{Sandbox, homes, launcher};
use crate::secrets::Secret;

/// A route's command, and all that its processes are given. A reload keeps them while this stays equal.
#[derive(Clone, PartialEq)]
pub struct Program {
    /// The program's file name, for logs.
    pub name: String,
    /// An absolute path, or a name to look for in `PATH`.
    pub path: PathBuf,
    pub arguments: Vec<String>,
    /// The gateway's own variables that are passed on.
    pub inherited: Vec<(String, OsString)>,
    /// The variables of `env`, with `{home}` still in them.
    pub variables: BTreeMap<String, String>,
    /// The variables of `secret_files`.
    pub secrets: Vec<(String, Secret)>,
    /// The variable that holds the caller's upstream token.
    pub token_variable: Option<String>,
    /// The working folder, unless that is the caller's home.
    pub working_folder: Option<PathBuf>,
    /// The folder that holds a home for each caller.
    pub homes: PathBuf,
    /// What is added to the gateway's nice value.
    pub nice: u8,
    /// `None` with `sandbox = "off"`.
    pub sandbox: Option<Sandbox>,
}

/// A process that has just been spawned, with its stdin, stdout and stderr piped.
pub struct Started {
    pub child: Child,
    pub group: Group,
    pub home: PathBuf,
    /// Values in its environment that are redacted from all that it writes.
    pub secrets: Vec<SecretString>,
    /// Dropped once the process is gone.
    pub guard: Box<dyn Send + Sync>,
}

/// What lasts as long as one process does.
struct ProcessResources {
    /// Its `TMPDIR`, and for `doctor` its home too.
    folders: Vec<TemporaryFolder>,
    /// `doctor` exits right after the process, and so cannot leave the deleting to another thread.
    deletes_in_background: bool,
    proxy: Option<Proxy>,
}

impl Program {
    /// Returns the home of `user`. It does not touch the disk.
    pub fn home_of(&self, user: &str) -> PathBuf {
        homes::home_of(&self.homes, user)
    }

    /// Makes the home of `caller` and spawns their process.
    ///
    /// # Errors
    ///
    /// Fails if a folder cannot be made or the process cannot be spawned. If the launcher fails after that, it
    /// shows as a process that prints one line and exits.
    pub async fn start(&self, caller: &Caller) -> io::Result<Started> {
        if self.path.is_absolute() {
            // A missing program gives the same error with and without the launcher.
            self.path.metadata()?;
        }
        if let Some(folder) = &self.working_folder
            && !folder.is_dir()
        {
            // Spawning would fail with the same error as for a missing program.
            let message = format!("its `dir`, {}, is not a folder", folder.display());
            return Err(io::Error::new(io::ErrorKind::NotFound, message));
        }
        let temporary = TemporaryFolder::create()?;
        let temporary_path = temporary.path().to_owned();
        let mut resources = ProcessResources {
            folders: vec![temporary],
            deletes_in_background: !caller.is_doctor(),
            proxy: None,
        };
        let home = if caller.is_doctor() {
            let scratch = TemporaryFolder::create()?;
            let home = scratch.path().to_owned();
            resources.folders.push(scratch);
            home
        } else {
            let home = self.home_of(caller.user());
            homes::create(&home)?;
            home
        };

        let mut variables = self.environment(caller, &home, &temporary_path);
        let mut command = if let Some(sandbox) = &self.sandbox {
            let own_folders = vec![home.clone(), temporary_path];
            let (rights, proxy) = sandbox.prepare(own_folders, proxy_user(caller)).await?;
            if let Some(proxy) = &proxy {
                // A host that these exempt from the proxy could not be reached at all.
                variables.remove("NO_PROXY");
                variables.remove("no_proxy");
                for (name, value) in proxy.variables() {
                    variables.insert(name.to_owned(), value.into());
                }
            }
            resources.proxy = proxy;
            launcher::command(&rights, &self.path, &variables)
        } else {
            let mut command = Command::new(&self.path);
            command.env_clear().envs(&variables);
            command
        };
        command
            .args(&self.arguments)
            .current_dir(self.working_folder.as_ref().unwrap_or(&home))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let (child, group) = Group::spawn(command).await?;
        group.raise_nice_value(self.nice);
        Ok(Started {
            child,
            group,
            home,
            secrets: self.redacted_values(),
            guard: Box::new(resources),
        })
    }

    /// Returns the setting that would cure what a line of the process's stderr complains of, if there is one.
    pub fn hint(&self, line: &str) -> Option<String> {
        let hint = self.sandbox.as_ref()?.hint(line)?;
        Some(hint.to_owned())
    }

    /// Returns the variables of a process. Where two settings name the same one, the later wins.
    fn environment(
        &self,
        caller: &Caller,
        home: &Path,
        temporary: &Path,
    ) -> BTreeMap<String, OsString> {
        let mut variables = BTreeMap::new();
        variables.insert("HOME".to_owned(), home.into());
        variables.insert("TMPDIR".to_owned(), temporary.into());
        variables.extend(self.inherited.iter().cloned());
        for (name, value) in &self.variables {
            let value = value.replace("{home}", &home.to_string_lossy());
            variables.insert(name.clone(), value.into());
        }
        for (name, secret) in &self.secrets {
            variables.insert(name.clone(), secret.expose_secret().into());
        }
        for (name, value) in caller.variables() {
            variables.insert(name.to_owned(), value.into());
        }
        if let Some(name) = &self.token_variable {
            let token = match &caller.upstream_token {
                Some(token) => token.expose(),
                None => "seatgate-doctor",
            };
            variables.insert(name.clone(), token.into());
        }
        variables
    }

    fn redacted_values(&self) -> Vec<SecretString> {
        let values = self.secrets.iter().map(|(_, value)| value.expose_secret());
        values
            .filter(|value| value.len() >= SHORTEST_REDACTED)
            .map(SecretString::from)
            .collect()
    }
}

impl Drop for ProcessResources {
    fn drop(&mut self) {
        if self.deletes_in_background
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let folders = std::mem::take(&mut self.folders);
            runtime.spawn_blocking(move || drop(folders));
        }
    }
}

/// Returns `caller` as the audit trail names them.
fn proxy_user(caller: &Caller) -> ProxyUser {
    let header = |name: &str| {
        let value = caller.headers.get(name).and_then(|it| it.to_str().ok());
        let decoded = percent_decode_str(value.unwrap_or_default());
        decoded.decode_utf8_lossy().into_owned()
    };
    ProxyUser {
        user: header("x-auth-user"),
        issuer: header("x-auth-issuer"),
        subject: header("x-auth-subject"),
    }
}
