//! A JSON object whose members stay as they were written until one is changed.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use seatgate::Refusal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Object {
    members: BTreeMap<String, Box<RawValue>>,
    /// The room that a server's message takes, until its client has it.
    #[serde(skip)]
    pub(super) room: Option<Arc<OwnedSemaphorePermit>>,
}

impl Object {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }

    pub fn of(value: &Value) -> Self {
        Self::parse(value.to_string().as_bytes()).unwrap_or_default()
    }

    /// A notification, or a request that still lacks its id.
    pub fn calling(method: &str, params: &impl Serialize) -> Self {
        Self::of(&json!({"jsonrpc": "2.0", "method": method})).with(&["params"], params)
    }

    /// The successful response to this request.
    pub fn result(&self, result: &impl Serialize) -> Self {
        self.response().with(&["result"], result)
    }

    pub fn error(&self, code: i32, message: &str) -> Self {
        self.response()
            .with(&["error"], &json!({"code": code, "message": message}))
    }

    pub fn refusal(&self, refusal: &Refusal) -> Self {
        Self::parse(refusal.to_json(None).as_bytes())
            .unwrap_or_default()
            .with(&["id"], &self.id())
    }

    pub fn id(&self) -> Option<&RawValue> {
        self.raw(&["id"])
    }

    /// Empty for a response.
    pub fn method(&self) -> String {
        self.get(&["method"]).unwrap_or_default()
    }

    pub fn is_response(&self) -> bool {
        !self.members.contains_key("method")
    }

    pub fn is_request(&self) -> bool {
        !self.is_response() && self.id().is_some()
    }

    pub fn raw(&self, path: &[&str]) -> Option<&RawValue> {
        let (first, rest) = path.split_first()?;
        rest.iter()
            .try_fold(&**self.members.get(*first)?, |value, key| {
                serde_json::from_str::<BTreeMap<String, &RawValue>>(value.get())
                    .ok()?
                    .remove(*key)
            })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Option<T> {
        serde_json::from_str(self.raw(path)?.get()).ok()
    }

    pub fn members(&self) -> impl Iterator<Item = (&str, &RawValue)> {
        self.members
            .iter()
            .map(|(key, value)| (key.as_str(), &**value))
    }

    #[must_use]
    pub fn with(mut self, path: &[&str], value: &impl Serialize) -> Self {
        self.change(path, to_raw_value(value).ok());
        self
    }

    #[must_use]
    pub fn without(mut self, path: &[&str]) -> Self {
        if self.raw(path).is_some() {
            self.change(path, None);
        }
        self
    }

    /// On one line, between `start` and `end`. In JSON, a line break can only be white space.
    pub fn framed(self, start: &str, end: &str) -> Bytes {
        let mut bytes = start.as_bytes().to_vec();
        // Writing to memory cannot fail.
        let _ = serde_json::to_writer(&mut bytes, &self);
        bytes[start.len()..]
            .iter_mut()
            .filter(|byte| b"\r\n".contains(byte))
            .for_each(|byte| *byte = b' ');
        bytes.extend(end.as_bytes());
        Bytes::from_owner(Counted {
            bytes,
            _room: self.room,
        })
    }

    fn response(&self) -> Self {
        Self::of(&json!({"jsonrpc": "2.0"})).with(&["id"], &self.id())
    }

    fn change(&mut self, path: &[&str], mut value: Option<Box<RawValue>>) {
        let Some((first, rest)) = path.split_first() else {
            return;
        };
        if !rest.is_empty() {
            let mut inner: Self = self.get(&[first]).unwrap_or_default();
            inner.change(rest, value);
            value = to_raw_value(&inner).ok();
        }
        match value {
            Some(value) => self.members.insert((*first).to_owned(), value),
            None => self.members.remove(*first),
        };
    }
}

struct Counted {
    bytes: Vec<u8>,
    _room: Option<Arc<OwnedSemaphorePermit>>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_change_leaves_other_values_as_written_and_on_one_line(
            number in "-?[1-9][0-9]{0,40}(\\.[0-9]{1,9})?(e[0-9]{1,3})?", text in any::<String>(), space in "[ \r\n\t]{0,3}",
        ) {
            let text = json!(text).to_string();
            let path = ["params", "_meta", "token"];
            let written = format!(r#"{{"x":[{space}{text}],{space}"params":{{"n":{number}{space}}}}}"#);
            let line = Object::parse(written.as_bytes()).unwrap().with(&path, &7).framed("", "");
            prop_assert!(!line.contains(&b'\n') && !line.contains(&b'\r'));
            let read = Object::parse(&line).unwrap();
            prop_assert_eq!(read.raw(&["params", "n"]).unwrap().get(), number);
            prop_assert!(read.raw(&["x"]).unwrap().get().contains(&text));
            prop_assert_eq!(read.get(&path), Some(7));
            prop_assert!(read.without(&path).raw(&path).is_none());
        }
    }
}
