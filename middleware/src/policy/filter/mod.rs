//! Removes from a reply the tools, prompts and resources that the caller may not call or read.

#[cfg(test)]
#[cfg(feature = "rules")]
mod tests;

use std::sync::LazyLock;

use http::{Method, Request};

use super::action::Target;
use crate::base::body::Body;
use crate::mcp::message::Message;
use crate::mcp::method::{self, Entries, LISTS, LONGEST_NAME, List, RESOURCE_UPDATED};
use crate::mcp::reply::{Editor, Edits, Outline, Prefilter, Rewrite, Strictness, Unreadable};
use crate::mcp::{SESSION_ID, json};

const PRIVATE: &str = r#""private""#;
/// The member of a `skills/get` result that holds its one skill.
const SKILL: &str = "skill";

/// Edits one response, so that it shows only what one caller may see.
pub(crate) struct Filter {
    /// The list that the result must have.
    owed: Option<&'static List>,
    /// The resource that the caller was allowed to read, and so sees even if it is not listed.
    allowed: Option<String>,
    /// Whether the request is of revision 2026-07-28 or later, whose results have a `cacheScope`.
    modern: bool,
    /// Returns whether the caller may see a target.
    shows: Box<dyn Fn(Target<'_>) -> bool + Send + Sync>,
}

impl Filter {
    /// Returns the filter for the reply to `request`, whose body is `message`. It is `None` if that
    /// reply can hold nothing to remove.
    pub fn for_reply_to(
        request: &Request<Body>,
        message: Option<&Message>,
        shows: impl Fn(Target<'_>) -> bool + Send + Sync + 'static,
    ) -> Option<Rewrite<Self>> {
        let strictness = strictness(request, message)?;
        let filter = Self {
            owed: message
                .and_then(Message::method)
                .filter(|name| method::is_free(name))
                .and_then(method::returns),
            allowed: message.and_then(resource_of),
            modern: message.is_some_and(Message::is_modern),
            shows: Box::new(shows),
        };
        Some(Rewrite::new(filter, strictness))
    }

    /// Removes hidden entries from the lists in `result`, and marks it as private for caches. It
    /// returns false if the whole result must go, because it is a skill that the caller may not
    /// see.
    fn edit_result<'a>(
        &self,
        message: &Outline<'a>,
        result: &'a str,
        edits: &mut Edits<'_>,
    ) -> Result<bool, Unreadable> {
        let [a, b, c, d, e, f] = LISTS.map(|list| list.array);
        let [arrays @ .., skill, scope, result_type] = message.pick(
            result,
            [a, b, c, d, e, f, SKILL, "cacheScope", "resultType"],
        )?;
        if skill.is_some_and(|skill| {
            skill.starts_with('{') && !self.keeps(Entries::Skills, skill, edits)
        }) {
            return Ok(false);
        }
        let mut is_private = skill.is_some();
        for (list, array) in LISTS.iter().zip(arrays) {
            match array {
                Some(array) if array.starts_with('[') => {
                    is_private = true;
                    edits.retain(array, |entry, edits| self.keeps(list.entries, entry, edits));
                }
                // Go servers write an empty list as `null`.
                Some("null") => is_private = true,
                _ if self.owed.is_some_and(|owed| owed.array == list.array) => {
                    return Err(Unreadable("its result lacks the list"));
                }
                _ => {}
            }
        }
        // A page from which nothing was removed is private too, since all pages must have one
        // scope.
        match scope {
            Some(scope) if is_private && scope != PRIVATE => edits.replace(scope, PRIVATE),
            None if is_private && (self.modern || result_type.is_some()) => {
                edits.replace(&result[result.len() - 1..], r#","cacheScope":"private"}"#);
            }
            _ => {}
        }
        Ok(true)
    }

    /// Returns whether the caller may see `entry` of a list. It also removes a skill's hidden
    /// files.
    fn keeps(&self, entries: Entries, entry: &str, edits: &mut Edits<'_>) -> bool {
        let member = |name: &str| json::members(entry).find(|(key, _)| key.decoded() == name);
        let name = member(entries.key()).and_then(|(_, name)| json::string(name));
        let is_shown = name
            .filter(|name| name.len() <= LONGEST_NAME)
            .is_some_and(|name| match entries {
                Entries::Tools => (self.shows)(Target::Tool(&name)),
                Entries::Prompts => (self.shows)(Target::Prompt(&name)),
                Entries::Templates => (self.shows)(Target::Template(&name)),
                Entries::Resources | Entries::Skills => {
                    self.allowed.as_deref() == Some(&name) || (self.shows)(Target::Resource(&name))
                }
            });
        if is_shown
            && entries == Entries::Skills
            && let Some((_, files)) = member("resources")
        {
            edits.retain(files, |file, edits| {
                self.keeps(Entries::Resources, file, edits)
            });
        }
        is_shown
    }

    /// Returns the filter for a listening stream. `shows` is asked anew for each notification.
    pub fn for_news(shows: impl Fn(Target<'_>) -> bool + Send + Sync + 'static) -> Rewrite<Self> {
        Rewrite::new(
            Self {
                owed: None,
                allowed: None,
                modern: true,
                shows: Box::new(shows),
            },
            Strictness::Strict,
        )
    }
}

impl Editor for Filter {
    fn markers(&self) -> &'static Prefilter {
        static MARKERS: LazyLock<Prefilter> = LazyLock::new(|| {
            let keys = LISTS
                .iter()
                .map(|list| list.array)
                .chain([SKILL])
                .map(|key| format!("\"{key}\""));
            // The end of `RESOURCE_UPDATED`, and any escaped letter.
            Prefilter::new(
                keys.chain(["/updated\"", r"\u005", r"\u006", r"\u007"].map(str::to_owned)),
            )
        });
        &MARKERS
    }

    fn edit(&self, message: &Outline<'_>, edits: &mut Edits<'_>) -> Result<bool, Unreadable> {
        let [result, error, method, params] =
            message.pick(message.text(), ["result", "error", "method", "params"])?;
        if let Some(result) = result.filter(|result| *result != "null") {
            return self.edit_result(message, result, edits);
        }
        // An update may be about a resource below the one that was subscribed to, or one denied
        // since.
        if method.and_then(json::string).as_deref() == Some(RESOURCE_UPDATED) {
            return Ok(self.keeps(Entries::Resources, params.unwrap_or_default(), edits));
        }
        if error.is_none() && method.is_none() {
            return Err(Unreadable("it is not a JSON-RPC message"));
        }
        Ok(true)
    }
}

/// Returns how strictly the reply to `request` must be read, or `None` if it cannot hold a list.
fn strictness(request: &Request<Body>, message: Option<&Message>) -> Option<Strictness> {
    // Any earlier answer can be replayed on a GET stream.
    let Some(message) = message else {
        return (request.method() == Method::GET).then_some(Strictness::Strict);
    };
    let name = message.method()?;
    if method::returns(name).is_some() {
        Some(Strictness::Required(message.stub()))
    } else if name == method::LISTEN {
        Some(Strictness::Strict)
    } else {
        // Servers route a session's answers by request id, so a caller who uses one id twice can
        // have a list sent here.
        let is_routed = message.id().is_some() && request.headers().contains_key(SESSION_ID);
        is_routed.then_some(Strictness::Lenient)
    }
}

/// Returns the URI that `message` names, if its method is about one resource.
fn resource_of(message: &Message) -> Option<String> {
    if method::names(message.method()?) != method::TargetKind::Resource {
        return None;
    }
    let params = message.params()?;
    let [uri] = json::pick(params, ["uri"]).ok()?;
    json::string(uri?).map(String::from)
}
