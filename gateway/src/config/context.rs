//! What `assemble` needs beside a parsed configuration: its text, the files that it names, and the parts that a
//! reload keeps.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use http::Extensions;
use seatgate::ConfigError;
use secrecy::{ExposeSecret, SecretSlice};
use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

use super::files::{Files, Read};
use super::mistakes::hint;
use super::reuse::Parts;
use super::{Config, Secret, state};
use crate::error::UsageError;
use crate::secrets::{one_line, read_file, text_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The configuration will be acted on.
    Run,
    /// It is only examined, so building it must create and change no file.
    Check,
}

/// Places in the file are written as dotted paths, such as `route.0.upstream`.
pub struct Context {
    pub purpose: Purpose,
    /// `None` if the text was made from environment variables.
    file: Option<PathBuf>,
    text: String,
    reads: Vec<Read>,
    /// The long-lived parts of this build, which the next reload may keep.
    pub parts: Parts,
    /// Values of which a build has one, such as its metrics. A reload does not keep them.
    singletons: Extensions,
}

impl Context {
    pub(super) fn of_file(file: PathBuf, purpose: Purpose) -> Result<Self, UsageError> {
        let content = read_file(&file);
        let reads = vec![Read::new(&file, &content)];
        let text = content
            .and_then(|bytes| text_of(&file, bytes))
            .map_err(UsageError::new)?;
        Ok(Self {
            reads,
            ..Self::of_text(file, text, purpose)
        })
    }

    /// Takes `text` for the content of `file`, which is not read. Relative paths start at its folder.
    pub fn of_text(file: PathBuf, text: String, purpose: Purpose) -> Self {
        Self {
            file: Some(file),
            ..Self::of_environment(text, purpose)
        }
    }

    /// Parses the text as a configuration. Under [`Purpose::Run`] it also creates the folder that `state` names.
    ///
    /// # Errors
    ///
    /// Fails if the text does not parse, or if its `state` is refused.
    pub fn into_config(self) -> Result<(Config, Self), UsageError> {
        let config = self.parse()?;
        state::check(&config, &self)?;
        if self.purpose == Purpose::Run {
            state::create_folder(&config, &self)?;
        }
        Ok((config, self))
    }

    /// Returns a context for the same text with another purpose, and with no parts built yet.
    pub fn for_purpose(&self, purpose: Purpose) -> Self {
        Self {
            file: self.file.clone(),
            ..Self::of_environment(self.text.clone(), purpose)
        }
    }

    pub(super) fn of_environment(text: String, purpose: Purpose) -> Self {
        Self {
            purpose,
            file: None,
            text,
            reads: Vec::new(),
            parts: Parts::default(),
            singletons: Extensions::new(),
        }
    }

    /// The parser's own rendering is not used: it quotes the line, which may hold a password.
    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T, UsageError> {
        toml::from_str(&self.text).map_err(|error| {
            let offset = error.span().map(|span| span.start);
            let before = offset
                .and_then(|offset| self.text.get(..offset))
                .unwrap_or_default();
            let line = self
                .text
                .lines()
                .nth(before.matches('\n').count())
                .unwrap_or_default();
            self.error_at(
                offset,
                format!("{}{}", error.message(), hint(error.message(), line)),
            )
        })
    }

    /// Returns the value of the top-level `state` key in this context's text.
    pub fn state(&self) -> Option<String> {
        self.parse::<Config>().ok()?.state
    }

    pub fn source(&self) -> &str {
        &self.text
    }

    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// The same for a gateway and the commands that are run with its configuration, from whichever folder.
    pub fn identity(&self) -> String {
        // Not the file's own link, which Kubernetes points elsewhere with each change.
        let resolved = |file: &PathBuf| {
            Some(
                self.path(Path::new("."))
                    .canonicalize()
                    .ok()?
                    .join(file.file_name()?),
            )
        };
        self.file
            .as_ref()
            .and_then(resolved)
            .map_or_else(|| self.text.clone(), |path| path.display().to_string())
    }

    pub fn name(&self) -> String {
        self.file.as_ref().map_or_else(
            || "the environment's configuration".to_owned(),
            |file| file.display().to_string(),
        )
    }

    /// An error on the line of `place`, or of as much of it as the file has.
    pub fn error(&self, place: &str, message: impl Display) -> UsageError {
        self.error_at(self.locate(place).0, message)
    }

    /// A library's error, on the line of the setting that it names: in the table `place`, or else at the top.
    pub fn locate_error(&self, place: &str, error: ConfigError) -> UsageError {
        let within = self.locate(&format!("{place}.{}", error.setting()));
        let top = self.locate(error.setting());
        self.error_at(if top.1 && !within.1 { top.0 } else { within.0 }, error)
    }

    /// Relative paths start at the file's folder.
    pub fn path(&self, path: &Path) -> PathBuf {
        self.file
            .as_ref()
            .and_then(|file| file.parent())
            .unwrap_or(Path::new(""))
            .join(path)
    }

    /// The file that `place` names. A running gateway reloads when it changes.
    pub fn bytes(&mut self, place: &str, path: &Path) -> Result<Vec<u8>, UsageError> {
        let path = self.path(path);
        let content = read_file(&path);
        self.reads.push(Read::new(&path, &content));
        content.map_err(|cause| self.error(place, cause))
    }

    /// The same for a file that others should not be able to read.
    pub fn secret_bytes(&mut self, place: &str, path: &Path) -> Result<Vec<u8>, UsageError> {
        let bytes = self.bytes(place, path);
        self.reads
            .last_mut()
            .into_iter()
            .for_each(|read| read.is_secret = true);
        if matches!(self.path(path).try_exists(), Ok(true)) {
            return bytes;
        }
        // Not quoted, because people paste the secret itself here.
        Err(self.error(
            place,
            "the file named here does not exist: check the path, which starts at this file's folder",
        ))
    }

    /// The file that `place` names as text, without a byte-order mark.
    pub fn text(&mut self, place: &str, path: &Path) -> Result<String, UsageError> {
        let bytes = self.bytes(place, path)?;
        text_of(&self.path(path), bytes).map_err(|cause| self.error(place, cause))
    }

    /// Reads the file that an optional key names as [text](Self::text), if the key is set.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read or is not UTF-8.
    pub fn optional_text(
        &mut self,
        place: &str,
        path: Option<&Path>,
    ) -> Result<Option<String>, UsageError> {
        path.map(|path| self.text(place, path)).transpose()
    }

    /// The secret that the twin keys `<stem>_file` and `<stem>_env` give, where `stem` is a place such as
    /// `oidc.0.client_secret`.
    pub fn secret(
        &mut self,
        stem: &str,
        file: Option<&Path>,
        env: Option<&str>,
    ) -> Result<Option<Secret>, UsageError> {
        let (place, holder, text) = match (file, env) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => {
                let key = stem.rsplit('.').next().unwrap_or(stem);
                return Err(self.error(
                    &format!("{stem}_env"),
                    format!("keep only one of {key}_file and {key}_env"),
                ));
            }
            (Some(file), None) => {
                let place = format!("{stem}_file");
                let bytes = self.secret_bytes(&place, file)?;
                let text =
                    text_of(&self.path(file), bytes).map_err(|cause| self.error(&place, cause))?;
                (place, self.path(file).display().to_string(), text)
            }
            (None, Some(name)) => {
                let place = format!("{stem}_env");
                // Not quoted, because people paste the secret itself here.
                let unset =
                    "the environment variable named here is not set: give its name, and export it";
                let text = std::env::var(name).map_err(|_| self.error(&place, unset))?;
                (place, format!("the variable {name}"), text)
            }
        };
        one_line(&text)
            .map(|secret| Some(Secret::from(secret)))
            .map_err(|cause| self.error(&place, format!("{holder} {cause}")))
    }

    /// The same for key material, which may be several lines of text or raw random bytes.
    pub fn key(
        &mut self,
        stem: &str,
        file: Option<&Path>,
        env: Option<&str>,
    ) -> Result<Option<SecretSlice<u8>>, UsageError> {
        let (Some(file), None) = (file, env) else {
            return Ok(self
                .secret(stem, file, env)?
                .map(|text| text.expose_secret().as_bytes().to_vec().into()));
        };
        let bytes = self.secret_bytes(&format!("{stem}_file"), file)?;
        // Text must give one key however an editor saved it.
        let lines = |text: &str| {
            text.trim_start_matches('\u{feff}')
                .trim()
                .replace("\r\n", "\n")
                .into_bytes()
        };
        Ok(Some(
            str::from_utf8(&bytes)
                .ok()
                .map(lines)
                .unwrap_or(bytes)
                .into(),
        ))
    }

    /// Makes `value` this build's one value of its type, unless it has one already. Returns the one that it has.
    pub fn once<T: Clone + Send + Sync + 'static>(&mut self, value: T) -> T {
        self.singletons.get_or_insert(value).clone()
    }

    /// Returns this build's value of type `T`, if [`once`](Self::once) was given one.
    pub fn first<T: Clone + Send + Sync + 'static>(&self) -> Option<T> {
        self.singletons.get().cloned()
    }

    /// The files that were read so far, as they were then.
    pub fn files(&self) -> Files {
        self.reads.iter().cloned().collect()
    }

    fn error_at(&self, offset: Option<usize>, message: impl Display) -> UsageError {
        let line = offset
            .filter(|_| self.file.is_some())
            .and_then(|offset| self.text.get(..offset));
        let line = line
            .map(|before| format!(":{}", before.matches('\n').count() + 1))
            .unwrap_or_default();
        UsageError::new(format!("{}{line}: {message}", self.name()))
    }

    /// Where the longest part of `place` that is in the file starts, and whether that is all of it.
    fn locate(&self, place: &str) -> (Option<usize>, bool) {
        let Ok(root) = DeTable::parse(&self.text) else {
            return (None, false);
        };
        let root = DeValue::Table(root.into_inner());
        let mut value = &root;
        let mut offset = None;
        for step in place.split('.').filter(|step| !step.is_empty()) {
            let Some(next) = step
                .parse::<usize>()
                .map_or_else(|_| value.get(step), |index| value.get(index))
            else {
                return (offset, false);
            };
            (value, offset) = (next.get_ref(), Some(next.span().start));
        }
        (offset, true)
    }
}
