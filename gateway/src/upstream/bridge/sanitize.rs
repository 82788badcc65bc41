//! Takes out of a client's message what only the gateway may say, and adds what the gateway says.

use std::collections::BTreeMap;
use std::sync::Arc;

use seatgate::util::json::Object;
use seatgate::util::{BufferPermit, method};
use seatgate::{Identity, Message, Refusal};
use serde_json::value::{RawValue, to_raw_value};

use super::rpc::{ASKED_PROGRESS, CAPABILITIES, LONGEST_ID, Rpc};

/// The start of every key in `_meta` that is the gateway's, such as `seatgate/actor`.
const OWN_PREFIX: &str = "seatgate/";

type Members<'a> = BTreeMap<String, &'a RawValue>;

/// Copies a client's `message` as its server is to see it, and counts the copy under `permit`.
///
/// With an `identity`, a request also tells the server the scopes, client and actor of the caller's token.
///
/// # Errors
///
/// Refuses a message that has a key which is not valid text, or an id that is too long to keep.
pub fn for_server(
    message: &Message,
    permit: Option<Arc<BufferPermit>>,
    client_roots: bool,
    identity: Option<&Identity>,
) -> Result<Rpc, Refusal> {
    let object = Object::parse(message.as_bytes())
        .map_err(|invalid| Refusal::MalformedMessage(invalid.to_string().into()))?;
    let mut message = remove_own_keys(Rpc::new(object, permit))?;
    if !client_roots {
        message = remove_roots(message)?;
    }
    for id in [message.id(), message.raw(ASKED_PROGRESS)]
        .into_iter()
        .flatten()
    {
        if id.get().len() > LONGEST_ID {
            return Err(Refusal::MalformedMessage(
                "keep ids and progress tokens under 1 KiB".into(),
            ));
        }
    }
    // A server hears only one `initialize` for all of its caller's tokens.
    if let Some(identity) = identity
        && message.is_request()
        && message.method() != method::INITIALIZE
    {
        message = add_token_facts(message, identity);
    }
    Ok(message)
}

/// Removes every `seatgate/` key from the `_meta` of `message`.
///
/// # Errors
///
/// Refuses a message with a key that is not valid text, since servers disagree on how to read one.
fn remove_own_keys(message: Rpc) -> Result<Rpc, Refusal> {
    remove_from_param(message, "meta", |key, _| {
        Ok(fold(key).starts_with(OWN_PREFIX))
    })
}

/// Removes the client's offer of roots from `message`, and any roots that it sends as input.
///
/// A server such as the filesystem server takes a client's roots as the folders that it may open.
///
/// # Errors
///
/// Refuses a message with a key that is not valid text.
fn remove_roots(mut message: Rpc) -> Result<Rpc, Refusal> {
    if message.method() == method::INITIALIZE {
        message = message.without(&["params", "capabilities", "roots"]);
    }
    message = message.without(&[CAPABILITIES, &["roots"]].concat());
    remove_from_param(message, "inputresponses", |_, answer| {
        Ok(members(answer)?.keys().any(|key| fold(key) == "roots"))
    })
}

/// Adds the scopes and client of the caller's token to the `_meta` of `request`.
fn add_token_facts(request: Rpc, identity: &Identity) -> Rpc {
    let mut meta: Object = request.get(&["params", "_meta"]).unwrap_or_default();
    meta = meta.with(&["seatgate/scopes"], &identity.scopes());
    if let Some(client) = identity.client() {
        meta = meta.with(&["seatgate/client"], &client);
    }
    if let Some(actor) = identity.actor() {
        meta = meta.with(&["seatgate/actor"], &actor.name());
    }
    request.with(&["params", "_meta"], &meta)
}

/// Removes members from the object in `params` that is called `name`, in any case and with any underscores.
fn remove_from_param(
    message: Rpc,
    name: &str,
    is_removed: impl Fn(&str, &RawValue) -> Result<bool, Refusal>,
) -> Result<Rpc, Refusal> {
    let is_named = |param: &str| fold(param).replace('_', "") == name;
    // Most calls have no such member, and their arguments then need not be parsed again. A key outside ASCII may be
    // one that has to be refused.
    if !message
        .keys(&["params"])
        .any(|param| !param.is_ascii() || is_named(&param))
    {
        return Ok(message);
    }
    let Some(params) = message.raw(&["params"]) else {
        return Ok(message);
    };
    let mut params = members(params)?;
    let mut cleaned = Vec::new();
    for (param, value) in &params {
        if !is_named(param) {
            continue;
        }
        let all = members(value)?;
        let mut kept = Members::new();
        for (key, member) in &all {
            if !is_removed(key, member)? {
                kept.insert(key.clone(), member);
            }
        }
        if kept.len() < all.len() {
            cleaned.push((
                param.clone(),
                to_raw_value(&kept).map_err(|_| unreadable())?,
            ));
        }
    }
    if cleaned.is_empty() {
        return Ok(message);
    }
    for (param, value) in &cleaned {
        params.insert(param.clone(), value);
    }
    let params = to_raw_value(&params).map_err(|_| unreadable())?;
    Ok(message.with(&["params"], &params))
}

/// Returns the members of `value`. Anything but an object has none.
fn members(value: &RawValue) -> Result<Members<'_>, Refusal> {
    if !value.get().starts_with('{') {
        return Ok(Members::new());
    }
    serde_json::from_str(value.get()).map_err(|_| unreadable())
}

/// Folds the case of `key` as Go's JSON decoder does, for which `ſ` is an `s`. C stops reading at a NUL.
fn fold(key: &str) -> String {
    let key = key.split('\0').next().unwrap_or_default();
    key.to_uppercase().to_lowercase()
}

fn unreadable() -> Refusal {
    Refusal::MalformedMessage("a key is not valid text".into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn no_spelling_of_an_own_key_is_left_and_other_keys_are(
            param in "_?[mM]eta",
            key in r"(s|S|ſ|\\u0073)eat[gG]ate(/|\\/)(actor|client|scopes)",
        ) {
            let text = format!(r#"{{"method":"a","params":{{"n":1.50,"{param}":{{"{key}":"forged","own":2.50}}}}}}"#);
            let message = Rpc::new(Object::parse(text.as_bytes()).unwrap(), None);
            let cleaned = remove_own_keys(message).unwrap();
            prop_assert!(!cleaned.as_str().contains("forged"));
            prop_assert_eq!(cleaned.raw(&["params", "n"]).unwrap().get(), "1.50");
            prop_assert_eq!(cleaned.raw(&["params", &param, "own"]).unwrap().get(), "2.50");
        }
    }
}
