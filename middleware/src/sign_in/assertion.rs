//! Reads the claims that every assertion of RFC 7523 has, whether it authenticates a client or is a
//! grant.

use serde_json::Value;

use crate::base::clock;
use crate::outbound::client::LEEWAY;

/// How far ahead an assertion may expire, in seconds. Its id has to be remembered until then.
const LONGEST_LIFETIME: u64 = 60 * 60;

/// An assertion that is meant for this server, and is valid now.
#[derive(Debug)]
pub(super) struct Assertion<'a> {
    pub issuer: &'a str,
    pub subject: &'a str,
    /// The `jti` claim.
    pub id: &'a str,
    /// In Unix seconds.
    pub expires_at: u64,
}

impl<'a> Assertion<'a> {
    /// Checks `claims`, whose signature has been verified. Each of their audiences must be among
    /// `audiences`. The error describes the first fault to the client.
    pub fn read(claims: &'a Value, audiences: &[&str]) -> Result<Self, &'static str> {
        let text = |name: &str| claims[name].as_str().filter(|text| !text.is_empty());
        let issuer = text("iss").ok_or("it has no iss")?;
        let subject = text("sub").ok_or("it has no sub")?;
        let id = text("jti").ok_or("it has no jti")?;

        // An assertion that another server accepts too could be sent here by that server.
        let is_ours = |audience: &Value| {
            let audience = audience.as_str().unwrap_or_default();
            audiences.contains(&audience.strip_suffix('/').unwrap_or(audience))
        };
        let is_for_us = match &claims["aud"] {
            Value::Array(all) => !all.is_empty() && all.iter().all(is_ours),
            one => is_ours(one),
        };
        if !is_for_us {
            return Err("its aud must be this server's issuer, and nothing else");
        }

        let now = clock::unix();
        let soon = now + LEEWAY.as_secs();
        let expires_at = time(&claims["exp"])?.ok_or("it has no exp")?;
        if expires_at <= now {
            return Err("it has expired");
        }
        if expires_at > soon + LONGEST_LIFETIME {
            return Err("its exp is more than an hour ahead");
        }
        for name in ["nbf", "iat"] {
            if time(&claims[name])?.is_some_and(|time| time > soon) {
                return Err("it is not valid yet, so check the clock");
            }
        }
        Ok(Self {
            issuer,
            subject,
            id,
            expires_at,
        })
    }
}

/// Reads a time in Unix seconds. One that is out of range becomes the nearest that is not.
fn time(claim: &Value) -> Result<Option<u64>, &'static str> {
    if claim.is_null() {
        return Ok(None);
    }
    let seconds = claim.as_f64().ok_or("one of its times is not a number")?;
    Ok(Some(seconds as u64))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const OURS: &str = "https://mcp.example.com";

    fn odd_value() -> impl Strategy<Value = Value> {
        prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            any::<u64>().prop_map(Value::from),
            (-100..5000_i64).prop_map(|ahead| json!(clock::unix() as i64 + ahead)),
            "(https://mcp.example.com)?[/a-z.]{0,3}".prop_map(Value::from),
            prop::collection::vec("https://(mcp|other).example.com", 0..3).prop_map(Value::from),
        ]
    }

    proptest! {
        #![proptest_config(crate::base::test_support::seeded())]

        #[test]
        fn an_assertion_that_passes_is_ours_alone_and_ends_within_the_hour(
            name in "iss|sub|aud|exp|nbf|iat|jti", value in odd_value(),
        ) {
            let before = clock::unix();
            let mut claims = json!({"iss": "a", "sub": "a", "aud": OURS, "exp": before + 60, "jti": "1"});
            prop_assert!(Assertion::read(&claims, &[OURS]).is_ok());
            claims[name] = value;
            if let Ok(assertion) = Assertion::read(&claims, &[OURS]) {
                let audiences = claims["aud"].to_string();
                prop_assert!(audiences.contains(OURS));
                prop_assert!(!audiences.replace(OURS, "").contains(char::is_alphanumeric));
                prop_assert!((before + 1..clock::unix() + 3700).contains(&assertion.expires_at));
                prop_assert!(![assertion.id, assertion.issuer, assertion.subject].contains(&""));
            }
        }
    }
}
