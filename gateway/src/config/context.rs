//! What `assemble` needs beside a configuration: its text, the files it names, and what an earlier
//! build left to keep.

use std::any::{Any, type_name};
use std::collections::HashMap;
use std::fmt::{Debug, Display};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use seatgate::ConfigError;
use secrecy::{ExposeSecret, SecretSlice, SecretString};
use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

use super::files::{Files, Read};
use super::mistakes::hint;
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
    kept: HashMap<String, ReusedValue>,
    inherited: HashMap<String, ReusedValue>,
}

#[derive(Clone)]
struct ReusedValue {
    value: Arc<dyn Any + Send + Sync>,
    reads: Vec<Read>,
}

impl Context {
    pub(super) fn of_file(file: PathBuf, purpose: Purpose) -> Result<Self, UsageError> {
        let content = read_file(&file);
        let reads = vec![Read::new(&file, &content)];
        let text = content
            .and_then(|bytes| text_of(&file, bytes))
            .map_err(UsageError::new)?;
        Ok(Self {
            file: Some(file),
            reads,
            ..Self::of_environment(text, purpose)
        })
    }

    pub(super) fn of_environment(text: String, purpose: Purpose) -> Self {
        Self {
            purpose,
            file: None,
            text,
            reads: Vec::new(),
            kept: HashMap::new(),
            inherited: HashMap::new(),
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

    /// The secret that the twin keys `<stem>_file` and `<stem>_env` give, where `stem` is a place such as
    /// `oidc.0.client_secret`.
    pub fn secret(
        &mut self,
        stem: &str,
        file: Option<&Path>,
        env: Option<&str>,
    ) -> Result<Option<SecretString>, UsageError> {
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
            .map(Some)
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

    /// Makes a value once for each `key`. After a reload the old one is kept, with its caches and
    /// connections, unless a file that `make` read through this context has changed.
    pub fn reuse<T: Clone + Send + Sync + 'static>(
        &mut self,
        key: impl Debug,
        make: impl FnOnce(&mut Self) -> Result<T, UsageError>,
    ) -> Result<T, UsageError> {
        let key = format!("{} {key:?}", type_name::<T>());
        let inherited = || {
            self.inherited
                .get(&key)
                .filter(|old| old.reads.iter().all(Read::is_current))
        };
        if let Some(kept) = self.kept.get(&key).or_else(inherited).cloned()
            && let Some(value) = kept.value.downcast_ref::<T>().cloned()
        {
            self.reads.extend(kept.reads.iter().cloned());
            self.kept.insert(key, kept);
            return Ok(value);
        }
        let first = self.reads.len();
        let value = make(self)?;
        self.kept.insert(
            key,
            ReusedValue {
                value: Arc::new(value.clone()),
                reads: self.reads[first..].to_vec(),
            },
        );
        Ok(value)
    }

    /// The first value of this type that this build has offered, which is `value` if there was none.
    pub fn once<T: Clone + Send + Sync + 'static>(&mut self, value: T) -> T {
        let first = self.first().unwrap_or(value);
        self.kept.insert(
            type_name::<T>().to_owned(),
            ReusedValue {
                value: Arc::new(first.clone()),
                reads: Vec::new(),
            },
        );
        first
    }

    /// What [`once`](Self::once) was offered, if anything.
    pub fn first<T: Clone + 'static>(&self) -> Option<T> {
        self.kept
            .get(type_name::<T>())?
            .value
            .downcast_ref()
            .cloned()
    }

    /// Notes `value` for the next build, and returns what the one before noted under `key`.
    pub fn succeed<T: Clone + Send + Sync + 'static>(
        &mut self,
        key: impl Debug,
        value: &T,
    ) -> Option<T> {
        let key = format!("successor {} {key:?}", type_name::<T>());
        let earlier = self
            .inherited
            .get(&key)
            .and_then(|earlier| earlier.value.downcast_ref::<T>().cloned());
        self.kept.insert(
            key,
            ReusedValue {
                value: Arc::new(value.clone()),
                reads: Vec::new(),
            },
        );
        earlier
    }

    /// Offers [`reuse`](Self::reuse) what the build before this one made.
    pub fn inherit(&mut self, earlier: &Self) {
        self.inherited = earlier.kept.clone();
    }

    /// Lets go of what was offered and not wanted, so that its connections and tasks end.
    pub fn drop_inherited(&mut self) {
        self.inherited.clear();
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
