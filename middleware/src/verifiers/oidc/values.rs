//! Finds a claim by its name or path, and reads the shapes in which providers send lists.

use serde_json::Value;

use crate::identity::unknown::{ClaimKind, Unknown};

/// The claims that together hold a caller's groups, or a token's scopes.
pub struct ListClaim {
    pub fact: ClaimKind,
    pub claims: Vec<String>,
    /// Whether the claims are alternative names, such as `scope` and `scp`, so that a token needs
    /// only one of them.
    pub are_synonyms: bool,
}

impl ListClaim {
    /// Returns the items in `claims`, and the reason if there may be more.
    pub fn read(&self, claims: &Value) -> (Vec<String>, Option<Unknown>) {
        let mut items = Vec::new();
        let mut unknown = None;
        let has_one =
            self.are_synonyms && self.claims.iter().any(|name| find(claims, name).is_some());
        for name in &self.claims {
            let value = find(claims, name);
            let is_whole = value.is_none_or(|value| self.add(value, &mut items));
            let (problem, fix) = match value {
                _ if is_elsewhere(claims, name) => (
                    "was too long for the token",
                    "have the provider send fewer: at Entra ID, only the groups assigned to the application",
                ),
                None if !has_one => ("is not in the token", self.fix_for_missing()),
                _ if !is_whole => (
                    "has a shape that cannot be read",
                    "have the provider send a list of strings, or name the claim inside it that is one",
                ),
                _ => continue,
            };
            unknown.get_or_insert_with(|| {
                Unknown::new(self.fact, format!("the claim `{name}` {problem}"), fix)
            });
        }
        (items, unknown)
    }

    /// Appends the items in `value` to `items`. Returns whether all of `value` was understood.
    fn add(&self, value: &Value, items: &mut Vec<String>) -> bool {
        let is_scopes = self.fact == ClaimKind::Scopes;
        let mut is_whole = match value {
            // A lone string with a separator could be one group or several.
            Value::String(text) => {
                !text.contains([',', ';', '|', '[']) && (is_scopes || !text.trim().contains(' '))
            }
            _ => true,
        };
        for item in each(value) {
            match item {
                Value::String(list) if is_scopes => {
                    items.extend(list.split_ascii_whitespace().map(str::to_owned));
                }
                Value::String(_) => items.extend(text(item)),
                Value::Number(number) if number.is_u64() => items.push(number.to_string()),
                Value::Object(roles)
                    if !roles.is_empty() && roles.values().all(is_zitadel_grant) =>
                {
                    items.extend(roles.keys().cloned());
                }
                _ => is_whole = false,
            }
        }
        is_whole
    }

    fn fix_for_missing(&self) -> &'static str {
        if self.fact == ClaimKind::Scopes {
            "have the provider put it in every token, or correct scope_claim"
        } else {
            "have the provider put it in every token, even if empty, or correct groups_claim; where a source \
             has no groups, set groups_claim = [] or leave it out of the rule's `sources`"
        }
    }
}

/// Returns whether `value` is an entry of Zitadel's roles object, which maps the ids of the
/// organizations that granted a role to their domains.
fn is_zitadel_grant(value: &Value) -> bool {
    let is_one = |(id, domain): (&String, &Value)| id.parse::<u128>().is_ok() && domain.is_string();
    value
        .as_object()
        .is_some_and(|organizations| !organizations.is_empty() && organizations.iter().all(is_one))
}

/// Returns whether the token only points to the claim `name`, by OpenID Connect's distributed
/// claims or by Entra ID's `hasgroups`. Entra ID does that for too many groups.
fn is_elsewhere(claims: &Value, name: &str) -> bool {
    !claims["_claim_names"][name].is_null() || (name == "groups" && is_true(&claims["hasgroups"]))
}

/// Returns the claim named `path`, or else the nested claim that its dots lead to. A name can
/// contain dots itself, as `kubernetes.io` does.
pub fn find<'a>(claims: &'a Value, path: &str) -> Option<&'a Value> {
    claims
        .get(path)
        .filter(|value| !value.is_null())
        .or_else(|| {
            path.rmatch_indices('.')
                .find_map(|(at, _)| find(claims.get(&path[..at])?, &path[at + 1..]))
        })
}

/// Returns a non-blank string or a whole number as text.
pub fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) if !text.trim().is_empty() => Some(text.clone()),
        Value::Number(number) if number.is_u64() => Some(number.to_string()),
        _ => None,
    }
}

/// Returns the items of an array, or any other value as a list of one.
pub fn each(value: &Value) -> &[Value] {
    value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Returns whether `value` is `true` or `"true"`. Some providers quote their booleans.
pub fn is_true(value: &Value) -> bool {
    value == true || value == "true"
}
