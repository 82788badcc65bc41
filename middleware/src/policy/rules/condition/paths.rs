//! String comparisons for conditions, which fail on a path that a backend would resolve to a
//! different one.
//!
//! In plain CEL, `/share/eng/../sales` starts with `/share/eng/` and not with `/share/sales`. Here
//! both tests fail to evaluate, so an allow rule does not apply and a deny rule does.

use cel::common::types::{CelBool, CelString, DYN_TYPE};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError};
use percent_encoding::percent_decode_str;
use regex::Regex;

use super::strict::{Answer, wrong_type};

/// Each CEL string function, with the name of the strict version that replaces it.
pub(super) const STRICT: [(&str, &str); 3] = [
    ("startsWith", "@startsWith"),
    ("endsWith", "@endsWith"),
    ("contains", "@contains"),
];
/// The function name in the error for an ambiguous path.
pub(super) const FUNCTION: &str = "@path";
const SEPARATORS: [char; 2] = ['/', '\\'];

/// Adds the strict string functions and `isWithin` to `env`.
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

/// Returns `test(text)`, unless `text` is a path that a server could resolve to one with a
/// different answer. `other` is the string that the test compares it with.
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

/// Fails if a server could take two different strings for the same path.
pub(super) fn check_distinct(one: &str, other: &str) -> Result<(), ExecutionError> {
    for (text, other) in [(one, other), (other, one)] {
        compare(text, other, |text| other.contains('/') && text == other)?;
        if other.starts_with('/') && is_tail_of(text, other) {
            return Err(unclear());
        }
    }
    Ok(())
}

/// Implements `matches`. It fails if the pattern is anchored at an absolute folder and `text` is a
/// relative path, which might lie in that folder.
pub(super) fn matches(text: &str, regex: &Regex) -> Result<bool, ExecutionError> {
    let holds = compare(text, regex.as_str(), |text| regex.is_match(text))?;
    let folder = regex.as_str().strip_prefix('^').unwrap_or_default();
    if !holds && is_folder(folder) && is_relative(text) {
        Err(unclear())
    } else {
        Ok(holds)
    }
}

/// Implements `startsWith`. It fails if `text` has a `..` that could leave or enter the prefix, or
/// is relative while the prefix is an absolute folder.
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

/// Implements `endsWith`. It fails if `text` is a relative path that a server could complete to one
/// with that end.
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

/// Returns whether `prefix` is an absolute path that includes a whole folder name, such as
/// `/share/`.
fn is_folder(prefix: &str) -> bool {
    prefix
        .strip_prefix('/')
        .is_some_and(|rest| rest.contains('/'))
}

/// Returns whether `text` is a relative path. A server resolves that from a folder of its own,
/// which could be any.
fn is_relative(text: &str) -> bool {
    !text.is_empty() && !text.starts_with('/') && without_scheme(text) == text
}

/// Returns whether the relative path `text` leads to `path` from one of the folders above `path`.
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

/// Implements `isWithin`: whether `path` is `folder` or lies below it. A `..` fails and is not
/// resolved, because a symbolic link could lead it elsewhere.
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

/// Returns whether a path has a `..` segment, in any encoding. Windows drops trailing spaces and
/// dots, so `.. ` counts too.
fn climbs(path: &str) -> bool {
    let is_up =
        |step: &str| step.starts_with("..") && step.bytes().all(|byte| matches!(byte, b'.' | b' '));
    decoded(path).split(SEPARATORS).any(is_up)
}

/// Returns whether a path has a `..`, `.` or empty segment.
fn is_roundabout(path: &str) -> bool {
    let path = decoded(path);
    let path = without_scheme(&path);
    climbs(path)
        || path.contains("//")
        || (path.contains(SEPARATORS) && path.split(SEPARATORS).any(|step| step == "."))
}

/// Percent-decodes `text` twice, as a framework and then its handler may.
fn decoded(text: &str) -> String {
    percent_decode_str(&percent_decode_str(text).decode_utf8_lossy())
        .decode_utf8_lossy()
        .into_owned()
}

/// Applies `test` to two CEL values, which must both be strings.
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

/// Returns the error for an ambiguous path.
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
