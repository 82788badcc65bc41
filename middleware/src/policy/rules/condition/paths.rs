//! Comparisons of text that fail on a path which a backend would resolve to another.
//!
//! To plain CEL, `/share/eng/../sales` starts with `/share/eng/` and not with `/share/sales`.

use cel::common::types::{CelBool, CelString, DYN_TYPE};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError};
use percent_encoding::percent_decode_str;
use regex::Regex;

use super::strict::{Answer, wrong_type};

/// Each function over text, and the name of its strict form, which no source text can spell.
pub(super) const STRICT: [(&str, &str); 3] = [
    ("startsWith", "@startsWith"),
    ("endsWith", "@endsWith"),
    ("contains", "@contains"),
];
pub(super) const FUNCTION: &str = "@path";
const SEPARATORS: [char; 2] = ['/', '\\'];

pub(super) fn declare(env: &mut Env) -> Result<(), DeclarationError> {
    let [(_, starts), (_, ends), (_, contains)] = STRICT;
    env.add_overload(starts, starts, vec![DYN_TYPE, DYN_TYPE], |pair| {
        on_texts(&pair, starts_with)
    })?;
    env.add_overload(ends, ends, vec![DYN_TYPE, DYN_TYPE], |pair| {
        on_texts(&pair, ends_with)
    })?;
    env.add_overload(contains, contains, vec![DYN_TYPE, DYN_TYPE], |pair| {
        on_texts(&pair, contains_text)
    })?;
    env.add_member_overload(
        "isWithin",
        "string_is_within",
        DYN_TYPE,
        vec![DYN_TYPE],
        |pair| on_texts(&pair, is_within),
    )
}

/// What `test` says of `text`, unless that is a path of which a server could open another spelling, with another
/// answer. `other` is what it is compared with.
fn compare(text: &str, other: &str, test: impl Fn(&str) -> bool) -> Result<bool, ExecutionError> {
    let is_unclear = if other.contains('/') {
        is_roundabout(text)
    } else {
        // Prose may quote such a path, and base64 has doubled slashes.
        let is_path = text.starts_with(['/', '~', '.']) || !text.contains(char::is_whitespace);
        is_path
            && text.contains(SEPARATORS)
            && (climbs(text) || text.trim_end_matches(SEPARATORS).ends_with("/."))
    };
    if is_unclear {
        return Err(unclear());
    }
    if test(text) {
        return Ok(true);
    }
    let bare = text.trim_end_matches(SEPARATORS);
    let could_hold = (bare.len() < text.len() && test(bare))
        || (other.contains('/') && is_relative(text) && test(&format!("/{bare}")));
    if could_hold {
        Err(unclear())
    } else {
        Ok(false)
    }
}

/// For two texts that differ. Fails if a server could take them for one path.
pub(super) fn check_distinct(one: &str, other: &str) -> Result<(), ExecutionError> {
    for (text, other) in [(one, other), (other, one)] {
        compare(text, other, |text| other.contains('/') && text == other)?;
        if other.starts_with('/') && is_tail_of(text, other) {
            return Err(unclear());
        }
    }
    Ok(())
}

pub(super) fn matches(text: &str, regex: &Regex) -> Result<bool, ExecutionError> {
    let holds = compare(text, regex.as_str(), |text| regex.is_match(text))?;
    let folder = regex.as_str().strip_prefix('^').unwrap_or_default();
    if !holds && is_folder(folder) && is_relative(text) {
        Err(unclear())
    } else {
        Ok(holds)
    }
}

fn starts_with(text: &str, prefix: &str) -> Result<bool, ExecutionError> {
    if text.starts_with(prefix) {
        let rest = &text[prefix.rfind(SEPARATORS).unwrap_or(0)..];
        return if climbs(rest) {
            Err(unclear())
        } else {
            Ok(true)
        };
    }
    if climbs(text) || (is_folder(prefix) && !text.starts_with('/')) {
        return Err(unclear());
    }
    compare(text, prefix, |text| text.starts_with(prefix))
}

fn ends_with(text: &str, end: &str) -> Result<bool, ExecutionError> {
    let holds = compare(text, end, |text| text.ends_with(end))?;
    if !holds && is_tail_of(text, end) {
        Err(unclear())
    } else {
        Ok(holds)
    }
}

fn contains_text(text: &str, part: &str) -> Result<bool, ExecutionError> {
    // A search for dots is the condition's own test for them.
    if part.contains("..") {
        Ok(text.contains(part))
    } else {
        compare(text, part, |text| text.contains(part))
    }
}

fn is_folder(prefix: &str) -> bool {
    prefix
        .strip_prefix('/')
        .is_some_and(|rest| rest.contains('/'))
}

/// A server takes such a path from a folder of its own, which may be any.
fn is_relative(text: &str) -> bool {
    !text.is_empty() && !text.starts_with('/') && without_scheme(text) == text
}

/// Whether the relative `text` names `path` from one of its folders.
fn is_tail_of(text: &str, path: &str) -> bool {
    let steps = text
        .strip_prefix("~/")
        .unwrap_or(text)
        .trim_end_matches(SEPARATORS);
    is_relative(text)
        && path
            .trim_end_matches('/')
            .strip_suffix(steps)
            .is_some_and(|rest| rest.ends_with('/'))
}

fn without_scheme(text: &str) -> &str {
    let is_scheme = |name: &str| {
        name.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"+-".contains(&byte))
    };
    text.split_once("://")
        .filter(|(scheme, _)| is_scheme(scheme))
        .map_or(text, |(_, rest)| rest)
}

/// Whether `path` is `folder` or lies below it. `..` is not resolved, since a link would lead it elsewhere.
fn is_within(path: &str, folder: &str) -> Result<bool, ExecutionError> {
    fn steps(path: &str) -> impl Iterator<Item = &str> {
        path.split(SEPARATORS)
            .filter(|step| !matches!(*step, "" | "."))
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
    let is_up =
        |step: &str| step.starts_with("..") && step.bytes().all(|byte| matches!(byte, b'.' | b' '));
    decoded(path).split(SEPARATORS).any(is_up)
}

/// Whether a path has a step that leads up or nowhere.
fn is_roundabout(path: &str) -> bool {
    let path = decoded(path);
    let path = without_scheme(&path);
    climbs(path)
        || path.contains("//")
        || (path.contains(SEPARATORS) && path.split(SEPARATORS).any(|step| step == "."))
}

/// Twice, as a framework and then its handler may.
fn decoded(text: &str) -> String {
    percent_decode_str(&percent_decode_str(text).decode_utf8_lossy())
        .decode_utf8_lossy()
        .into_owned()
}

fn on_texts<'b, 'v>(
    pair: &[CowVal<'b, 'v>],
    test: fn(&str, &str) -> Result<bool, ExecutionError>,
) -> Answer<'b, 'v> {
    let [one, other] = pair else {
        return Err(wrong_type());
    };
    let (one, other) = text(one.as_ref())
        .zip(text(other.as_ref()))
        .ok_or_else(wrong_type)?;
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
    fn no_other_spelling_of_a_denied_file_compares_as_another_file() {
        let sales = Regex::new("^/share/sales/").unwrap();
        for answer in [
            ends_with("/share/.env/", ".env"),
            ends_with("/share/.env/.", ".env"),
            ends_with("/share/.env/x/..", ".env"),
            ends_with("p.txt", "/sales/p.txt"),
            contains_text("sales/p.txt", "/sales/"),
            starts_with("secrets/k", "/secrets"),
            matches("sales/p.txt", &sales),
            matches("/share/sales/../eng/p.txt?x=://", &sales),
            check_distinct("/share/sales/p.txt/", "/share/sales/p.txt").map(|()| false),
            check_distinct("/share/sales/p.txt", "~/sales/p.txt").map(|()| false),
        ] {
            assert_eq!(answer, Err(unclear()));
        }
        assert_eq!(ends_with("/share/env/", ".env"), Ok(false));
        assert_eq!(contains_text("see ../a, or QQ//w==", "secret"), Ok(false));
        assert_eq!(check_distinct("fast", "/share/p.txt"), Ok(()));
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
