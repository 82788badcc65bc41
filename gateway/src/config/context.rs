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
use super::mistakes::{hint, without_value};
use super::reuse::Parts;
use super::sensitive::is_surely_a_path;
use super::{Config, Secret, state, suggestions};
use crate::error::UsageError;
use crate::secrets::{one_line, read_file, text_of};

/// Why a configuration is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The configuration will be acted on.
    Run,
    /// The configuration is only examined, so building it must create and change no file.
    Check,
}

/// The origin of a configuration. It resolves paths and secrets, and gives errors their line.
///
/// Methods take a `place` in the file as a dotted path, such as `route.0.upstream`.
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
    /// During a reload, the changes to shared parts that wait until it is accepted.
    deferred: Option<Vec<Box<dyn FnOnce() + Send + Sync>>>,
}

impl Context {
    /// Reads the configuration at `file`.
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

    /// Takes `text` as a configuration that has no file.
    pub(super) fn of_environment(text: String, purpose: Purpose) -> Self {
        Self {
            purpose,
            file: None,
            text,
            reads: Vec::new(),
            parts: Parts::default(),
            singletons: Extensions::new(),
            deferred: None,
        }
    }

    /// Parses the text. An error does not use the parser's own rendering, which quotes the line and
    /// so could show a password.
    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T, UsageError> {
        toml::from_str(&self.text).map_err(|error| {
            let offset = error.span().map(|span| span.start);
            let index = self.line_index(offset).unwrap_or(0);
            let line = self.text.lines().nth(index).unwrap_or_default();
            let message = error.message();
            let improved = suggestions::improve(message);
            let improved = improved
                .unwrap_or_else(|| format!("{}{}", without_value(message), hint(message, line)));
            self.error_at(offset, improved)
        })
    }

    /// Parses this context's text again.
    pub fn config(&self) -> Option<Config> {
        self.parse().ok()
    }

    /// Returns the value of the top-level `state` key in this context's text.
    pub fn state(&self) -> Option<String> {
        self.config()?.state
    }

    /// Returns the configuration's text.
    pub fn source(&self) -> &str {
        &self.text
    }

    /// Returns the configuration's file, or `None` if it was made from environment variables.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Returns a text that is the same for a gateway and for the commands that are run with its
    /// configuration, from whichever folder.
    pub fn identity(&self) -> String {
        // Only the folder is resolved. Kubernetes points the file's own link elsewhere with each change.
        if let Some(name) = self.file().and_then(Path::file_name)
            && let Ok(folder) = self.path(Path::new(".")).canonicalize()
        {
            return folder.join(name).display().to_string();
        }
        self.text.clone()
    }

    /// Returns what messages call this configuration.
    pub fn name(&self) -> String {
        match &self.file {
            Some(file) => file.display().to_string(),
            None => "the environment's configuration".to_owned(),
        }
    }

    /// Makes an error on the line of `place`. If the file lacks that key, it is on the line of the
    /// nearest table around it. If the key names a file that exists, so does the error.
    pub fn error(&self, place: &str, message: impl Display) -> UsageError {
        let position = self.locate(place);
        let mut message = message.to_string();
        let named = position
            .file
            .or_else(|| self.locate(&format!("{place}_file")).file);
        if let Some(path) = named.map(|path| self.path(&path))
            && path.is_file()
            && !message.contains(&*path.to_string_lossy())
        {
            message += &format!(" (the file is {})", path.display());
        }
        self.error_at(position.offset, message)
    }

    /// Puts an error of the library on the line of the setting that it names. The setting is sought
    /// in the table `place`, and then at the top level.
    pub fn locate_error(&self, place: &str, error: ConfigError) -> UsageError {
        let within = format!("{place}.{}", error.setting());
        if self.locate(error.setting()).is_exact && !self.locate(&within).is_exact {
            self.error(error.setting(), &error)
        } else {
            self.error(&within, error)
        }
    }

    /// Resolves a path from the configuration. A relative one starts at the file's folder.
    pub fn path(&self, path: &Path) -> PathBuf {
        let folder = self.file().and_then(Path::parent);
        folder.unwrap_or(Path::new("")).join(path)
    }

    /// Reads the file `path`, which the key at `place` names. A running gateway reloads when the
    /// file changes.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read.
    pub fn bytes(&mut self, place: &str, path: &Path) -> Result<Vec<u8>, UsageError> {
        let path = self.path(path);
        let content = read_file(&path);
        self.reads.push(Read::new(&path, &content));
        content.map_err(|cause| self.error(place, cause))
    }

    /// Reads a file as [`bytes`](Self::bytes) does, and notes it as one that other users should not
    /// be able to read.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read.
    pub fn secret_bytes(&mut self, place: &str, path: &Path) -> Result<Vec<u8>, UsageError> {
        let bytes = self.bytes(place, path);
        if let Some(read) = self.reads.last_mut() {
            read.is_secret = true;
        }
        if matches!(self.path(path).try_exists(), Ok(true)) {
            return bytes;
        }
        // People paste the secret itself here, and the error must not repeat that.
        let file = if is_surely_a_path(path) {
            self.path(path).display().to_string()
        } else {
            let key = place.rsplit('.').next().unwrap_or(place);
            format!("the file that `{key}` names")
        };
        let fix = "check the path, which starts at this file's folder";
        Err(self.error(place, format!("{file} does not exist: {fix}")))
    }

    /// Reads a file as [`bytes`](Self::bytes) does, as text without a byte-order mark.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read or is not UTF-8.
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

    /// Reads the one-line secret that the keys `<stem>_file` and `<stem>_env` give, if either is
    /// set. `stem` is a place such as `oidc.0.client_secret`.
    ///
    /// # Errors
    ///
    /// Fails if both keys are set, or if the secret cannot be read or is not one line.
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
                // The error does not quote the name, because people paste the secret itself here.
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

    /// Reads key material as [`secret`](Self::secret) reads a secret. Its file may also hold
    /// several lines of text, or raw bytes.
    ///
    /// # Errors
    ///
    /// Fails if both keys are set, or if the key material cannot be read.
    pub fn key(
        &mut self,
        stem: &str,
        file: Option<&Path>,
        env: Option<&str>,
    ) -> Result<Option<SecretSlice<u8>>, UsageError> {
        let (Some(file), None) = (file, env) else {
            let secret = self.secret(stem, file, env)?;
            return Ok(secret.map(|text| text.expose_secret().as_bytes().to_vec().into()));
        };
        let bytes = self.secret_bytes(&format!("{stem}_file"), file)?;
        let Ok(text) = str::from_utf8(&bytes) else {
            return Ok(Some(bytes.into()));
        };
        // Text must give the same key however an editor saved it.
        let text = text
            .trim_start_matches('\u{feff}')
            .trim()
            .replace("\r\n", "\n");
        Ok(Some(text.into_bytes().into()))
    }

    /// Begins a reload: this build may keep the parts of `running`, and defers its changes to them.
    pub fn begin_reload(&mut self, running: &Self) {
        self.parts.inherit(&running.parts);
        self.deferred = Some(Vec::new());
    }

    /// Changes a setting of a part that the running configuration may share. During a reload the
    /// change waits for [`accept_reload`](Self::accept_reload), so that a refused one has no effect.
    pub fn change_shared(&mut self, change: impl FnOnce() + Send + Sync + 'static) {
        match &mut self.deferred {
            Some(changes) => changes.push(Box::new(change)),
            None => change(),
        }
    }

    /// Makes the changes that this reload has deferred.
    pub fn accept_reload(&mut self) {
        for change in self.deferred.take().unwrap_or_default() {
            change();
        }
    }

    /// Makes `value` this build's one value of its type, unless it has one already. Returns the one that it has.
    pub fn once<T: Clone + Send + Sync + 'static>(&mut self, value: T) -> T {
        self.singletons.get_or_insert(value).clone()
    }

    /// Returns this build's value of type `T`, if [`once`](Self::once) was given one.
    pub fn first<T: Clone + Send + Sync + 'static>(&self) -> Option<T> {
        self.singletons.get().cloned()
    }

    /// Returns the files that were read so far, as they were then.
    pub fn files(&self) -> Files {
        self.reads.iter().cloned().collect()
    }

    fn error_at(&self, offset: Option<usize>, message: impl Display) -> UsageError {
        let mut origin = self.name();
        if self.file.is_some()
            && let Some(index) = self.line_index(offset)
        {
            origin += &format!(":{}", index + 1);
        }
        UsageError::new(format!("{origin}: {message}"))
    }

    /// Returns how many lines come before the one that holds the byte at `offset`.
    fn line_index(&self, offset: Option<usize>) -> Option<usize> {
        Some(self.text.get(..offset?)?.matches('\n').count())
    }

    /// Follows the dotted path `place` into the file, as far as the file has it.
    fn locate(&self, place: &str) -> Position {
        let mut position = Position::default();
        let Ok(root) = DeTable::parse(&self.text) else {
            return position;
        };
        let root = DeValue::Table(root.into_inner());
        let mut value = &root;
        for step in place.split('.').filter(|step| !step.is_empty()) {
            let next = match step.parse::<usize>() {
                Ok(index) => value.get(index),
                Err(_) => value.get(step),
            };
            let Some(next) = next else {
                return position;
            };
            value = next.get_ref();
            position.offset = Some(next.span().start);
        }
        position.is_exact = true;
        if place.ends_with("_file") {
            position.file = value.as_str().map(PathBuf::from);
        }
        position
    }
}

/// Where a place is in the configuration's text.
#[derive(Default)]
struct Position {
    /// The start of the place, or of the nearest table around it.
    offset: Option<usize>,
    /// Whether the text has the place itself.
    is_exact: bool,
    /// The place's value, if its key is one that names a file.
    file: Option<PathBuf>,
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU8, Ordering};

    use super::*;

    #[test]
    fn a_change_to_a_shared_part_waits_until_its_reload_is_accepted() {
        let setting = Arc::new(AtomicU8::new(0));
        let build = |value, running: Option<&Context>| {
            let mut cx = Context::of_environment(String::new(), Purpose::Run);
            if let Some(running) = running {
                cx.begin_reload(running);
            }
            let setting = Arc::clone(&setting);
            cx.change_shared(move || setting.store(value, Ordering::SeqCst));
            cx
        };
        let first = build(1, None);
        drop(build(2, Some(&first)));
        let mut third = build(3, Some(&first));
        assert_eq!(setting.load(Ordering::SeqCst), 1);
        third.accept_reload();
        assert_eq!(setting.load(Ordering::SeqCst), 3);
    }
}
