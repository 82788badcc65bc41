//! An owned JSON object that is read and edited as text.

use std::borrow::Cow;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

use super::edits::values_of;
use super::validate::check_grammar;
use super::{DEEPEST_REPLY, Edits, Invalid, Key, members, offset};

/// An object with more members than this is searched without an index, which keeps the index small.
const MOST_INDEXED: usize = 16;

/// A JSON object whose text stays as it was written, except where it is changed.
///
/// A path is a list of keys, from the outermost object inwards. If a key is repeated, reading
/// returns its last value, as in JavaScript, and a change applies to all of its values.
#[derive(Clone)]
pub struct Object {
    text: String,
    /// Where each top-level key and its value are, so that finding `id` does not scan a large
    /// `result`.
    index: Option<Vec<(Range<usize>, Range<usize>)>>,
}

impl Object {
    /// Checks `bytes` against JSON's grammar, and copies them.
    ///
    /// # Errors
    ///
    /// Fails unless `bytes` are one JSON object in UTF-8, nested at most 512 levels deep.
    pub fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        let text = str::from_utf8(bytes).map_err(|error| Invalid::Syntax(error.valid_up_to()))?;
        check_grammar(text, DEEPEST_REPLY)?;
        let text = text.trim_ascii();
        if !text.starts_with('{') {
            return Err(Invalid::NotAnObject);
        }
        Ok(Self::from_valid(text.to_owned()))
    }

    /// Serializes `value`. The object is empty if `value` does not serialize to a JSON object.
    pub fn of(value: &impl Serialize) -> Self {
        match serde_json::to_string(value) {
            Ok(text) if text.starts_with('{') => Self::from_valid(text),
            _ => Self::default(),
        }
    }

    /// Returns whether there is a value at `path`, even if it is `null`.
    pub fn has(&self, path: &[&str]) -> bool {
        self.find(path).is_some()
    }

    /// Returns the value at `path` as it was written.
    pub fn raw(&self, path: &[&str]) -> Option<&RawValue> {
        serde_json::from_str(self.find(path)?).ok()
    }

    /// Returns the value at `path`, or `None` if it is missing or is not a `T`.
    pub fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Option<T> {
        serde_json::from_str(self.find(path)?).ok()
    }

    /// Returns the top-level keys and values, in the order in which they were written.
    pub fn members(&self) -> impl Iterator<Item = (Cow<'_, str>, &RawValue)> {
        members(&self.text)
            .filter_map(|(key, value)| Some((key.decoded(), serde_json::from_str(value).ok()?)))
    }

    /// Returns the keys of the object at `path`. Half a surrogate pair in a key becomes U+FFFD.
    pub fn keys(&self, path: &[&str]) -> impl Iterator<Item = Cow<'_, str>> {
        members(self.find(path).unwrap_or_default()).map(|(key, _)| key.decoded())
    }

    /// Sets the value at `path`, and creates the objects on the way to it.
    ///
    /// The object stays as it is if `path` is empty or `value` cannot be serialized.
    #[must_use]
    pub fn with(self, path: &[&str], value: &impl Serialize) -> Self {
        match serde_json::to_string(value) {
            Ok(value) if !path.is_empty() => self.edit(|edits, text| edits.set(text, path, &value)),
            _ => self,
        }
    }

    /// Removes the member at `path`, if there is one.
    #[must_use]
    pub fn without(self, path: &[&str]) -> Self {
        self.edit(|edits, text| edits.remove(text, path))
    }

    /// Returns the object's JSON text.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Returns the object's JSON text on one line. A line break in JSON is white space, so it
    /// becomes a space.
    pub fn into_line(self) -> String {
        if memchr::memchr2(b'\r', b'\n', self.text.as_bytes()).is_none() {
            return self.text;
        }
        self.text.replace(['\r', '\n'], " ")
    }

    /// Wraps `text`, which must be a valid JSON object with no white space around it.
    fn from_valid(text: String) -> Self {
        let span = |part: &str| offset(&text, part)..offset(&text, part) + part.len();
        let spans: Vec<_> = members(&text)
            .take(MOST_INDEXED + 1)
            .map(|(key, value)| (span(key.0), span(value)))
            .collect();
        let index = (spans.len() <= MOST_INDEXED).then_some(spans);
        Self { text, index }
    }

    fn edit(self, change: impl FnOnce(&mut Edits<'_>, &str)) -> Self {
        let mut edits = Edits::new(&self.text);
        change(&mut edits, &self.text);
        match edits.apply() {
            Some(edited) => Self::from_valid(edited),
            None => self,
        }
    }

    fn find(&self, path: &[&str]) -> Option<&str> {
        let (first, rest) = path.split_first()?;
        let mut value = self.top_level_value(first)?;
        for key in rest {
            value = values_of(value, key).last()?;
        }
        Some(value)
    }

    fn top_level_value(&self, wanted: &str) -> Option<&str> {
        let Some(index) = &self.index else {
            return values_of(&self.text, wanted).last();
        };
        let (_, value) = index
            .iter()
            .rfind(|(key, _)| Key(&self.text[key.clone()]).decoded() == wanted)?;
        Some(&self.text[value.clone()])
    }
}

impl Default for Object {
    fn default() -> Self {
        Self::from_valid("{}".to_owned())
    }
}

impl Serialize for Object {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let raw: &RawValue = serde_json::from_str(&self.text).map_err(serde::ser::Error::custom)?;
        raw.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = Box::<RawValue>::deserialize(deserializer)?;
        Self::parse(raw.get().as_bytes()).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use serde_json::{Value, json};

    use super::*;

    /// JSON text with odd spacing, escaped keys and repeated keys.
    fn any_object() -> impl Strategy<Value = String> {
        let object = |value: BoxedStrategy<String>| {
            let member = (
                select(vec!["a", "b", "c", r"\u0061"]),
                "[ \r\n]{0,2}",
                value,
            )
                .prop_map(|(key, space, value)| {
                    format!("{space}\"{key}\"{space}:{space}{value}{space}")
                });
            prop::collection::vec(member, 0..4)
                .prop_map(|members| format!("{{{}}}", members.join(",")))
        };
        let leaf = select(vec!["null", "1.10", r#""}\",""#, r#"[{"a":1}]"#, "{ }"])
            .prop_map(str::to_owned);
        object(leaf.prop_recursive(2, 12, 3, object).boxed())
    }

    fn any_path() -> impl Strategy<Value = Vec<&'static str>> {
        prop::collection::vec(select(vec!["a", "b", "d"]), 1..4)
    }

    fn value_of(text: &str) -> Value {
        serde_json::from_str(text).unwrap()
    }

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn setting_a_value_agrees_with_serde_json(text in any_object(), path in any_path()) {
            let mut expected = value_of(&text);
            let mut place = &mut expected;
            for key in &path {
                if !place.is_object() {
                    *place = json!({});
                }
                place = &mut place[*key];
            }
            *place = json!(7);
            let object = Object::parse(text.as_bytes()).unwrap().with(&path, &7);
            prop_assert_eq!(object.get(&path), Some(7));
            let line = object.into_line();
            prop_assert!(!line.contains(['\r', '\n']));
            prop_assert_eq!(value_of(&line), expected);
        }

        #[test]
        fn removing_a_value_agrees_with_serde_json(text in any_object(), path in any_path()) {
            let mut expected = value_of(&text);
            let (last, parents) = path.split_last().unwrap();
            let pointer: String = parents.iter().map(|key| format!("/{key}")).collect();
            if let Some(Value::Object(parent)) = expected.pointer_mut(&pointer) {
                parent.remove(*last);
            }
            let object = Object::parse(text.as_bytes()).unwrap().without(&path);
            prop_assert!(!object.has(&path));
            prop_assert_eq!(value_of(object.as_str()), expected);
        }
    }

    #[test]
    fn untouched_values_keep_their_bytes_and_their_order() {
        let kept = r#""z" : 1e999, "n":123456789012345678901234567890.10,"s":"\ud800\/""#;
        let object =
            Object::parse(format!(r#"{{{kept},"id":1,"x":{{"y":2}}}}"#).as_bytes()).unwrap();
        let object = object.with(&["id"], &"a").without(&["x", "y"]);
        assert_eq!(object.as_str(), format!(r#"{{{kept},"id":"a","x":{{}}}}"#));
        let keys = object
            .clone()
            .with(&["x", "a\n"], &[1])
            .with(&["x", "b"], &1);
        assert!(keys.keys(&["x"]).eq(["b", "a\n"]));
        assert_eq!(keys.keys(&["z"]).count(), 0);
        assert_eq!(object.raw(&["z"]).unwrap().get(), "1e999");
        assert_eq!(serde_json::to_string(&object).unwrap(), object.as_str());
    }

    #[test]
    fn an_object_with_many_members_is_read_to_its_end() {
        let members: Vec<_> = (0..100).map(|n| format!(r#""{n}":{n}"#)).collect();
        let object = Object::parse(format!("{{{}}}", members.join(",")).as_bytes()).unwrap();
        assert_eq!(object.get(&["99"]), Some(99));
    }

    #[test]
    fn only_a_json_object_is_accepted() {
        let too_deep = format!(r#"{{"a":{}{}}}"#, "[".repeat(512), "]".repeat(512));
        for text in [
            b"[]",
            &b"{} {}"[..],
            b"{\"a\":\"\xff\"}",
            too_deep.as_bytes(),
        ] {
            assert!(Object::parse(text).is_err());
        }
    }
}
