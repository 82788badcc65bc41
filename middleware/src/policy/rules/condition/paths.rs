//! Comparisons of text that fail on a path which a backend would resolve to another.
//!
//! To plain CEL, `/share/eng/../sales` starts with `/share/eng/` and not with `/share/sales`.

use cel::common::types::{CelBool, CelString, DYN_TYPE};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError};
use percent_encoding::percent_decode_str;

use super::strict::{Answer, wrong_type};

/// Each function over text, and the name of its strict form, which no source text can spell.
pub(super) const STRICT: [(&str, &str); 3] =
    [("startsWith", "@startsWith"), ("endsWith", "@endsWith"), ("contains", "@contains")];
pub(super) const FUNCTION: &str = "@path";
const SEPARATORS: [char; 2] = ['/', '\\'];

pub(super) fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    let [(_, starts), (_, ends), (_, contains)] = STRICT;
    env.add_overload(starts, starts, vec![DYN_TYPE, DYN_TYPE], |pair| on_texts(&pair, starts_with))?;
    env.add_overload(ends, ends, vec![DYN_TYPE, DYN_TYPE], |pair| {
        on_texts(&pair, |text, end| check(text, end).map(|()| text.ends_with(end)))
    })?;
    env.add_overload(contains, contains, vec![DYN_TYPE, DYN_TYPE], |pair| {
        // A search for dots is the condition's own test for them.
        on_texts(&pair, |text, part| {
            check(text, if part.contains("..") { "" } else { part }).map(|()| text.contains(part))
        })
    })?;
    env.add_member_overload("isWithin", "string_is_within", DYN_TYPE, vec![DYN_TYPE], |pair| {
        on_texts(&pair, is_within)
    })
}

/// Fails if `other` is a path, or a pattern for one, and `text` is not written in its shortest form.
pub(super) fn check(text: &str, other: &str) -> Result<(), ExecutionError> {
    if other.contains('/') && is_roundabout(text) { Err(unclear()) } else { Ok(()) }
}

fn starts_with(text: &str, prefix: &str) -> Result<bool, ExecutionError> {
    if text.starts_with(prefix) {
        let rest = &text[prefix.rfind(SEPARATORS).unwrap_or(0)..];
        return if climbs(rest) { Err(unclear()) } else { Ok(true) };
    }
    // A server takes a relative path from a folder of its own, which may be the very one.
    let is_folder = prefix.strip_prefix('/').is_some_and(|rest| rest.contains('/'));
    if climbs(text) || (is_folder && !text.starts_with('/')) {
        return Err(unclear());
    }
    check(text, prefix).map(|()| false)
}

/// Whether `path` is `folder` or lies below it. `..` is not resolved, since a link would lead it elsewhere.
fn is_within(path: &str, folder: &str) -> Result<bool, ExecutionError> {
    fn steps(path: &str) -> impl Iterator<Item = &str> {
        path.split(SEPARATORS).filter(|step| !matches!(*step, "" | "."))
    }
    let is_rooted = |path: &str| {
        path.starts_with(SEPARATORS) || steps(path).next().is_some_and(|root| root.ends_with(':'))
    };
    if climbs(path)
        || climbs(folder)
        || is_rooted(path) != is_rooted(folder)
        || path.starts_with('~') != folder.starts_with('~')
    {
        return Err(unclear());
    }
    let begins = |path: &str, folder: &str| {
        let mut path = steps(path);
        steps(folder).all(|step| path.next() == Some(step))
    };
    let loose = |text: &str| decoded(text).to_lowercase();
    match (begins(path, folder), begins(&loose(path), &loose(folder))) {
        // Some file systems ignore case, and some backends decode.
        (false, true) => Err(unclear()),
        (exactly, _) => Ok(exactly),
    }
}

/// Whether a path has a step that leads up, in any spelling. Windows drops the spaces and dots after a name.
fn climbs(path: &str) -> bool {
    let is_up = |step: &str| step.starts_with("..") && step.bytes().all(|byte| matches!(byte, b'.' | b' '));
    decoded(path).split(SEPARATORS).any(is_up)
}

/// Whether a path has a step that leads up or nowhere.
fn is_roundabout(path: &str) -> bool {
    let path = decoded(path);
    let path = path.split_once("://").map_or(&*path, |(_, rest)| rest);
    climbs(path)
        || path.contains("//")
        || (path.contains(SEPARATORS) && path.split(SEPARATORS).any(|step| step == "."))
}

/// Twice, as a framework and then its handler may.
fn decoded(text: &str) -> String {
    percent_decode_str(&percent_decode_str(text).decode_utf8_lossy()).decode_utf8_lossy().into_owned()
}

fn on_texts<'b, 'v>(
    pair: &[CowVal<'b, 'v>],
    test: fn(&str, &str) -> Result<bool, ExecutionError>,
) -> Answer<'b, 'v> {
    let [one, other] = pair else { return Err(wrong_type()) };
    let (one, other) = text(one.as_ref()).zip(text(other.as_ref())).ok_or_else(wrong_type)?;
    test(one, other).map(|holds| CowVal::owned(CelBool::from(holds)))
}

pub(super) fn text(value: &dyn Val) -> Option<&str> {
    value.downcast_ref::<CelString>().map(CelString::inner)
}

fn unclear() -> ExecutionError {
    ExecutionError::function_error(FUNCTION, "")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    #[test]
    fn a_path_is_within_a_folder_step_by_step_or_cannot_be_told() {
        for (path, folder, expected) in [
            ("/share/eng", "/share/eng/", Some(true)),
            ("/share//eng/./a", "/share/eng", Some(true)),
            (r"C:\share\a", "C:/share", Some(true)),
            ("docs/a", "./docs", Some(true)),
            ("/share/engineering", "/share/eng", Some(false)),
            ("/share", "/share/eng", Some(false)),
            ("/share/eng/../eng", "/share/eng", None),
            (r"/share/eng/a\.. \b", "/share/eng", None),
            ("/share/ENG/a", "/share/eng", None),
            ("/share/%65ng/a", "/share/eng", None),
            ("eng/a", "/share/eng", None),
            ("~/a", "docs", None),
        ] {
            assert_eq!(is_within(path, folder).ok(), expected, "{path} in {folder}");
        }
    }

    #[test]
    fn text_that_is_no_path_compares_as_ever() {
        for (text, prefix, expected) in [
            ("Re: wait... what", "Re:", true),
            ("see a//b", "Re:", false),
            ("hello", "/admin", false),
            ("./src/a", "./src/", true),
            ("https://other.example/a", "https://docs.example/", false),
        ] {
            assert_eq!(starts_with(text, prefix), Ok(expected), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn an_answer_is_true_of_the_file_that_a_server_would_open(
            steps in prop::collection::vec(select(vec!["a", "b", "..", ".", "", "%2e%2e"]), 0..6),
        ) {
            let path = format!("/{}/file", steps.join("/"));
            let mut opened = Vec::new();
            for step in steps {
                match step {
                    ".." | "%2e%2e" => drop(opened.pop()),
                    "." | "" => {}
                    name => opened.push(name),
                }
            }
            for answer in [starts_with(&path, "/a/b/"), is_within(&path, "/a/b")].into_iter().flatten() {
                prop_assert_eq!(answer, opened.starts_with(&["a", "b"]));
            }
        }
    }
}
