//! Globs over resource URIs.
//!
//! Backends differ in what they decode, cut off and resolve before they look a URI up. So a URI is
//! read in each of those ways: an allow rule must match every reading, and a deny rule needs to
//! match only one.

use percent_encoding::percent_decode_str;
use url::Url;
use wildmatch::WildMatchPattern;

use crate::mcp::json::Key;

/// A glob with only `*`. `?` is an ordinary character in a URI, so the one-character wildcard is
/// set to NUL, which no glob contains.
type Glob = WildMatchPattern<'*', '\0'>;

const MOST_DECODINGS: usize = 3;
/// Stands for a template's expression. No glob spells it out, so only `*` matches it.
const HOLE: char = '\u{e000}';

#[derive(Clone, Debug)]
pub(super) struct UriGlob {
    text: String,
    /// The glob in the same four forms as [`UriForms::exact`].
    exact: [Glob; 4],
    loose: Glob,
}

impl UriGlob {
    pub fn new(glob: &str) -> Self {
        let decoded = decode(glob).unwrap_or_else(|| glob.to_owned());
        Self {
            text: glob.to_owned(),
            exact: [glob, without_query(glob), &decoded, without_query(&decoded)].map(Glob::new),
            loose: Glob::new(&loosen(&decoded)),
        }
    }

    /// Returns whether every reading of the URI matches, as an allow rule requires.
    pub fn surely_matches(&self, readings: &Readings) -> bool {
        let all = |uri: &UriForms| {
            self.exact
                .iter()
                .zip(&uri.exact)
                .all(|(glob, text)| glob.matches(text))
        };
        self.text == "*" || readings.0.as_ref().is_some_and(all)
    }

    /// Returns whether some reading of the URI could match, which is enough for a deny rule.
    pub fn may_match(&self, readings: &Readings) -> bool {
        readings.0.as_ref().is_none_or(|uri| {
            self.exact[0].matches(&uri.exact[0])
                || uri.loose.iter().any(|text| self.loose.matches(text))
        })
    }

    /// Returns whether some URI matches both the glob and `template`. With `loosely`, case,
    /// encoding and repeated slashes are ignored.
    pub fn overlaps(&self, template: &Template, loosely: bool) -> bool {
        let other = template.0.replace(HOLE, "*");
        if loosely {
            intersect(
                &self.loose.pattern(),
                &loosen(&decode(&other).unwrap_or(other)),
            )
        } else {
            intersect(&self.text, &other)
        }
    }
}

/// The ways in which backends may read a URI. It is `None` for a URI that could lead anywhere: one
/// that is empty, does not decode to text, or has a dot segment or control character at some level
/// of encoding.
pub(super) struct Readings(Option<UriForms>);

struct UriForms {
    /// The URI as sent and as decoded, each with and without its query and fragment.
    exact: [String; 4],
    /// The decoded and the parsed URI, in folded case, with and without a final slash.
    loose: Vec<String>,
}

impl Readings {
    pub fn new(uri: &str) -> Self {
        let Some(decoded) = decode(uri).filter(|decoded| stays_put(decoded)) else {
            return Self(None);
        };
        let parsed = Url::parse(uri)
            .ok()
            .and_then(|url| decode(canonical(url).as_str()));
        let decoded_path = decode(without_query(uri));
        let forms = [Some(&decoded), decoded_path.as_ref(), parsed.as_ref()];
        let mut loose = Vec::new();
        for form in forms.into_iter().flatten() {
            for text in [loosen(form), loosen(without_query(form))] {
                // A folder is the same with or without its slash, and Windows drops final dots and
                // spaces.
                let bare = text.trim_end_matches(['/', '.', ' ']);
                loose.extend([bare.to_owned(), format!("{bare}/"), text.clone()]);
            }
        }
        loose.sort();
        loose.dedup();
        let exact = [uri, without_query(uri), &decoded, without_query(&decoded)].map(str::to_owned);
        Self(Some(UriForms { exact, loose }))
    }
}

/// An RFC 6570 template, with a [`HOLE`] for each expression.
pub(super) struct Template(String);

impl Template {
    pub fn new(template: &str) -> Self {
        let mut parts = template.split('{');
        let mut text = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            text.push(HOLE);
            text.push_str(part.split_once('}').map_or("", |(_, after)| after));
        }
        Self(text)
    }

    /// Returns the template as a URI. A glob matches that only if it matches every URI that the
    /// template can produce.
    pub fn as_uri(&self) -> &str {
        &self.0
    }
}

/// Decodes until nothing changes, since a chain of proxies and frameworks can decode more than
/// once.
fn decode(uri: &str) -> Option<String> {
    let mut text = uri.to_owned();
    for _ in 0..=MOST_DECODINGS {
        let decoded = percent_decode_str(&text).decode_utf8().ok()?;
        if decoded == text {
            return Some(text.replace('\\', "/"));
        }
        text = decoded.into_owned();
    }
    None
}

/// Returns whether a backend would look the decoded URI up as written. It would not if the URI is
/// blank, or has a dot segment, a control character or a `%u` escape.
fn stays_put(decoded: &str) -> bool {
    let is_dots =
        |piece: &str| piece.contains('.') && piece.bytes().all(|byte| matches!(byte, b'.' | b' '));
    // IIS and JavaScript's `unescape` decode `%u002e`.
    let has_wide_escape = ["%u00", "%U00"]
        .iter()
        .any(|escape| decoded.contains(escape));
    !decoded.trim().is_empty()
        && !decoded.contains(char::is_control)
        && !has_wide_escape
        && !decoded
            .split(['/', '?', '#', ';', ':', '=', '&'])
            .any(is_dots)
}

fn without_query(uri: &str) -> &str {
    uri.split(['?', '#']).next().unwrap_or(uri)
}

/// Removes the parts of `url` that do not change which resource a backend finds: credentials, a
/// host's final dot, and the host of a `file` URL.
fn canonical(mut url: Url) -> Url {
    // Each setter fails only for a URL that cannot have that part.
    let _ = url.set_username("");
    let _ = url.set_password(None);
    let host = match url.host_str() {
        Some(host) if url.scheme() != "file" => Some(host.trim_end_matches('.').to_owned()),
        _ => None,
    };
    let _ = url.set_host(host.as_deref());
    url
}

/// Folds the case of `text`, and collapses each run of slashes into one.
fn loosen(text: &str) -> String {
    let mut chars: Vec<char> = Key::fold(text.trim()).chars().collect();
    chars.dedup_by(|one, other| *one == '/' && *other == '/');
    chars.into_iter().collect()
}

/// Returns whether some text matches both globs. If each has a star, only their beginnings and ends
/// can conflict.
fn intersect(one: &str, other: &str) -> bool {
    fn ends(glob: &str) -> Option<(&str, &str)> {
        Some((glob.split_once('*')?.0, glob.rsplit_once('*')?.1))
    }
    match (ends(one), ends(other)) {
        (Some((head, tail)), Some((other_head, other_tail))) => {
            (head.starts_with(other_head) || other_head.starts_with(head))
                && (tail.ends_with(other_tail) || other_tail.ends_with(tail))
        }
        (_, None) => Glob::new(one).matches(other),
        (None, _) => Glob::new(other).matches(one),
    }
}
