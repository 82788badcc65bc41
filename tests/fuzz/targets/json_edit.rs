//! The JSON editor accepts the objects that serde_json does, and an edit changes only its own path.
//!
//! An input is a path with dots between its keys, a line feed, and then the JSON text.

#![no_main]

use libfuzzer_sys::fuzz_target;
use seatgate::util::json::{Invalid, Object};
use seatgate_fuzz::Tree;

/// The value that is set. It differs from its JSON text, so a missing escape shows.
const NEW: &str = "a\"b";
const NEW_AS_JSON: &str = r#""a\"b""#;
/// The model recurses once for each key of a path.
const LONGEST_PATH: usize = 8;

fuzz_target!(|input: &str| {
    let Some((path, text)) = input.split_once('\n') else {
        return;
    };
    let path: Vec<&str> = path.split('.').take(LONGEST_PATH).collect();
    let parsed = Object::parse(text.as_bytes());
    if matches!(parsed, Err(Invalid::TooDeep(_))) {
        assert!(text.matches(['{', '[']).count() > 512);
        return;
    }
    let Some(tree @ Tree::Object(_)) = Tree::parse(text) else {
        assert!(parsed.is_err());
        return;
    };
    let object = parsed.expect("serde_json reads an object");

    let found = object.raw(&path).and_then(|raw| Tree::parse(raw.get()));
    assert_eq!(found.as_ref(), find(&tree, &path));
    assert_eq!(object.has(&path), found.is_some());

    let mut expected = tree.clone();
    set(&mut expected, &path);
    let changed = object.clone().with(&path, &NEW);
    assert_eq!(changed.get::<String>(&path).as_deref(), Some(NEW));
    let line = changed.into_line();
    assert!(!line.contains(['\r', '\n']));
    assert_eq!(Tree::parse(&line), Some(expected));

    let mut expected = tree.clone();
    remove(&mut expected, &path);
    let shortened = object.clone().without(&path);
    assert!(!shortened.has(&path));
    if expected == tree {
        assert_eq!(shortened.as_str(), object.as_str());
    }
    assert_eq!(Tree::parse(shortened.as_str()), Some(expected));
});

fn find<'t, 'a>(mut tree: &'t Tree<'a>, path: &[&str]) -> Option<&'t Tree<'a>> {
    for key in path {
        tree = tree.get(key)?;
    }
    Some(tree)
}

/// Sets every value at `path`. A missing member becomes the first of its object.
fn set(tree: &mut Tree<'_>, path: &[&str]) {
    let Some((key, rest)) = path.split_first() else {
        *tree = Tree::Scalar(NEW_AS_JSON);
        return;
    };
    let mut members = tree.members().to_vec();
    if tree.get(key).is_none() {
        members.insert(0, ((*key).to_owned(), Tree::Scalar("null")));
    }
    for (name, value) in &mut members {
        if name == key {
            set(value, rest);
        }
    }
    *tree = Tree::Object(members);
}

/// Removes every member at `path`.
fn remove(tree: &mut Tree<'_>, path: &[&str]) {
    let Tree::Object(members) = tree else { return };
    match path {
        [] => {}
        [key] => members.retain(|(name, _)| name != key),
        [key, rest @ ..] => {
            for (name, value) in members {
                if name == key {
                    remove(value, rest);
                }
            }
        }
    }
}
