//! Starting a stdio server's process for a caller.

use std::ffi::OsString;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use aws_lc_rs::digest::{SHA256, digest};
use secrecy::SecretString;
use tokio::process::{Child, Command};

use super::bridge::Caller;
use crate::process::group::Group;

#[derive(Clone, PartialEq)]
pub struct Program {
    pub name: String,
    pub path: PathBuf,
    pub arguments: Vec<String>,
    /// The gateway's own variables that are passed on.
    pub inherited: Vec<(String, OsString)>,
    /// With `{home}` still in them.
    pub variables: Vec<(String, String)>,
    pub token_variable: Option<String>,
    pub folder: PathBuf,
    pub homes: Option<PathBuf>,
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

impl Program {
    /// The folder that the processes of `user` write to. Its name is the first half of the user id's SHA-256.
    pub fn home_of(&self, user: &str) -> PathBuf {
        let name: String = digest(&SHA256, user.as_bytes()).as_ref()[..16]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        self.homes.as_ref().unwrap_or(&self.folder).join(name)
    }

    /// Makes the home of `caller` and spawns their process.
    pub async fn start(&self, caller: &Caller) -> io::Result<Started> {
        let mut scratch = None;
        let mut home = None;
        if self.homes.is_some() && caller.is_doctor() {
            home = Some(scratch.insert(tempfile::tempdir()?).path().to_owned());
        } else if self.homes.is_some() {
            let path = self.home_of(caller.user());
            std::fs::DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)?;
            home = Some(path);
        }
        let (child, group) = Group::spawn(&mut self.command(caller, home.as_deref()))?;
        Ok(Started {
            child,
            group,
            home: home.unwrap_or_else(|| self.folder.clone()),
            secrets: Vec::new(),
            guard: Box::new(scratch),
        })
    }

    /// The setting that would cure what a line of the process's stderr complains of.
    pub fn hint(&self, _line: &str) -> Option<String> {
        None
    }

    fn command(&self, caller: &Caller, home: Option<&Path>) -> Command {
        let folder = home.unwrap_or(&self.folder);
        let expand = |text: &String| text.replace("{home}", &folder.to_string_lossy());
        let token = self.token_variable.as_ref().map(|name| {
            (
                name,
                caller
                    .upstream_token
                    .as_ref()
                    .map_or("seatgate-doctor", |token| token.expose()),
            )
        });
        let mut command = Command::new(&self.path);
        command
            .args(&self.arguments)
            .current_dir(folder)
            .env_clear()
            .envs(self.inherited.iter().cloned());
        command.envs(home.map(|home| ("HOME", home))).envs(
            self.variables
                .iter()
                .map(|(name, value)| (name, expand(value))),
        );
        command.envs(caller.variables()).envs(token);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }
}
