//! JSON as serde_json reads it, with repeated keys kept and scalars left as they are written.

use std::fmt;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// One JSON value.
#[derive(Clone, Debug, PartialEq)]
pub enum Tree<'a> {
    /// The members in their order, with decoded keys.
    Object(Vec<(String, Tree<'a>)>),
    /// The elements.
    Array(Vec<Tree<'a>>),
    /// The text of a string, number, boolean or null.
    Scalar(&'a str),
}

impl<'a> Tree<'a> {
    /// `None` unless `text` is one JSON value.
    pub fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str(text).ok().map(Self::of)
    }

    /// An object's members. Any other value has none.
    pub fn members(&self) -> &[(String, Self)] {
        if let Self::Object(members) = self {
            members
        } else {
            &[]
        }
    }

    /// The last member named `key`, which is the one that most parsers keep.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.members()
            .iter()
            .rfind(|(name, _)| name == key)
            .map(|(_, value)| value)
    }

    /// The text of a string that has neither a NUL nor half a surrogate pair.
    pub fn text(&self) -> Option<String> {
        let Self::Scalar(raw) = self else { return None };
        serde_json::from_str::<String>(raw)
            .ok()
            .filter(|text| !text.contains('\0'))
    }

    /// The text of any string, with U+FFFD for half a surrogate pair.
    pub fn lossy_text(&self) -> Option<String> {
        let Self::Scalar(raw) = self else { return None };
        serde_json::from_str(raw).ok().map(|Key(text)| text)
    }

    fn of(raw: &'a RawValue) -> Self {
        let text = raw.get();
        if text.starts_with('{') {
            serde_json::Deserializer::from_str(text)
                .deserialize_map(Members)
                .expect("a valid object")
        } else if text.starts_with('[') {
            let elements: Vec<&RawValue> = serde_json::from_str(text).expect("a valid array");
            Self::Array(elements.into_iter().map(Self::of).collect())
        } else {
            Self::Scalar(text)
        }
    }
}

/// A key as the most lenient backend matches it, by the standard library's tables and not the gateway's.
pub fn fold(key: &str) -> String {
    key.chars()
        .take_while(|&char| char != '\0')
        .map(|char| if char == '\u{130}' { 'i' } else { char })
        .flat_map(char::to_lowercase)
        .flat_map(char::to_uppercase)
        .flat_map(char::to_lowercase)
        .collect()
}

struct Members;

impl<'a> Visitor<'a> for Members {
    type Value = Tree<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Tree<'a>, A::Error> {
        let mut members = Vec::new();
        while let Some((Key(key), value)) = map.next_entry()? {
            members.push((key, Tree::of(value)));
        }
        Ok(Tree::Object(members))
    }
}

/// Read as bytes, since serde_json refuses half a surrogate pair in a string.
struct Key(String);

impl<'a> Deserialize<'a> for Key {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(Key(String::new()))
    }
}

impl Visitor<'_> for Key {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_bytes<E>(mut self, bytes: &[u8]) -> Result<Self, E> {
        for chunk in bytes.utf8_chunks() {
            self.0.push_str(chunk.valid());
            // Of a surrogate's three bytes, only the first is this.
            self.0
                .extend((chunk.invalid() == [0xed]).then_some(char::REPLACEMENT_CHARACTER));
        }
        Ok(self)
    }
}
