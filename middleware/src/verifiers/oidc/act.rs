//! Reads a provider's `act` claim (RFC 8693, section 4.1), which names who acts for the subject.

use serde_json::Value;

use crate::identity::actor::Actor;
use crate::mcp::refusal::Refusal;
use crate::verifiers::remote::invalid;

const DEEPEST: usize = 8;
const LONGEST_NAME: usize = 256;

/// Returns the actor in `claims`, if they name one. The outermost `act` is the last of the chain.
pub(super) fn actor_in(claims: &Value) -> Result<Option<Actor>, Refusal> {
    let mut names = Vec::new();
    let mut act = &claims["act"];
    while !act.is_null() {
        let name = match &act["sub"] {
            Value::Null => act["client_id"].as_str(),
            subject => subject.as_str(),
        };
        match name {
            Some(name) if (1..=LONGEST_NAME).contains(&name.len()) && names.len() < DEEPEST => {
                names.push(name);
            }
            _ => {
                let fix = "have the provider send `act` as an object with a `sub` of at most 256 \
                           bytes, at most 8 deep";
                return Err(invalid("its `act` claim is malformed", fix));
            }
        }
        act = &act["act"];
    }
    let mut actor = None;
    for name in names.into_iter().rev() {
        // A slash separates the agents of a chain, and a SPIFFE id or a URL has its own.
        let name = name.replace('%', "%25").replace('/', "%2F");
        actor = Some(Actor::named(&name, actor));
    }
    Ok(actor)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_innermost_actor_is_the_first_of_the_chain() {
        let claims = json!({"act": {"sub": "spiffe://a/b", "act": {"client_id": "ci"}}});
        let actor = actor_in(&claims).unwrap().unwrap();
        assert_eq!(actor.name(), "ci/spiffe:%2F%2Fa%2Fb");
        assert!(actor_in(&json!({})).unwrap().is_none());
    }

    #[test]
    fn a_malformed_claim_is_refused() {
        let mut deep = json!({"sub": "a"});
        for _ in 0..DEEPEST {
            deep = json!({"sub": "a", "act": deep});
        }
        for act in [
            json!("ci"),
            json!([{"sub": "ci"}]),
            json!({}),
            json!({"sub": ""}),
            json!({"sub": 7, "client_id": "ci"}),
            json!({"sub": "ci", "act": false}),
            deep,
        ] {
            assert!(actor_in(&json!({"act": act})).is_err(), "{act}");
        }
    }
}
