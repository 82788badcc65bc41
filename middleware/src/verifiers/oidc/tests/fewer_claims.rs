//! Whole gates, and signed tokens with claims taken out.

use http::{Request, Response};
use proptest::sample::{select, subsequence};
use tower::{Layer, ServiceExt};

use super::*;
use crate::base::body::Body;
use crate::base::error::ConfigError;
use crate::gate::Gate;
use crate::identity::admission::Allowlist;
use crate::identity::source::{Source, Sources};
use crate::identity::test_support::{backend, tool_call};
use crate::policy::rules::Rule;

const OPTIONAL: [&str; 10] = [
    "sub",
    "preferred_username",
    "groups",
    "roles",
    "scope",
    "azp",
    "client_id",
    "hd",
    "email",
    "email_verified",
];
/// Each is used as it stands and negated, to allow and to deny.
const CONDITIONS: [&str; 14] = [
    "'guests' in caller.groups",
    "caller.groups.exists(group, group.startsWith('gu'))",
    "size(caller.groups) > 0",
    "has(caller.groups)",
    "'write' in caller.scopes",
    "caller.client == 'app'",
    "has(caller.client)",
    "caller.?client.orValue('') == 'app'",
    "caller.user == 'eve'",
    "caller.id in ['eve']",
    "caller.user.startsWith('e')",
    "caller.subject == 'id-1'",
    "caller.exists(field, field == 'scopes')",
    "caller.user != 'eve' && 'auditor' in caller.groups",
];

#[derive(Clone, Debug)]
struct Setup {
    issuer: &'static str,
    user_claim: Option<[&'static str; 2]>,
    deny_users: Option<&'static str>,
    allowlist: Option<Allowlist>,
    allow: Rule,
    deny: Option<Rule>,
}

fn narrowed(rule: Rule) -> Result<Vec<Rule>, ConfigError> {
    let mut rules = vec![
        rule.clone().users(["eve"])?,
        rule.clone().groups(["guests"])?,
        rule.clone().groups(["auditor"])?,
        rule.clone().scopes(["write"])?,
        rule.clone().users(["eve"])?.groups(["guests"])?,
    ];
    for condition in CONDITIONS {
        rules.extend([
            rule.clone().when(condition)?,
            rule.clone().when(&format!("!({condition})"))?,
        ]);
    }
    Ok(rules)
}

fn setups() -> impl Strategy<Value = Setup> {
    let list = Allowlist::default;
    let allowlists = vec![
        list().users(["pat"]),
        list().groups(["staff"]),
        list().clients(["app"]),
        list().claim("hd", ["example.test"]),
        list().claim("email", ["pat@example.test"]),
    ];
    (
        select(vec![ISSUER, "https://id.example.test/realms/neo"]),
        prop::option::weighted(0.2, Just(["email", "sub"])),
        prop::option::weighted(0.3, select(vec!["eve", "eve@example.test"])),
        prop::option::weighted(0.3, select(allowlists)),
        prop_oneof![2 => Just(Rule::allow()), 1 => select(narrowed(Rule::allow()).unwrap())],
        prop::option::weighted(0.7, select(narrowed(Rule::deny()).unwrap())),
    )
        .prop_map(
            |(issuer, user_claim, deny_users, allowlist, allow, deny)| Setup {
                issuer,
                user_claim,
                deny_users,
                allowlist,
                allow,
                deny,
            },
        )
}

fn people() -> impl Strategy<Value = Value> {
    let groups = vec![
        json!([]),
        json!(["staff"]),
        json!(["Guests"]),
        json!("staff,guests"),
        json!(["guests"]),
    ];
    (
        select(vec!["eve", "Eve", "pat"]),
        select(groups),
        select(vec![json!([]), json!({"auditor": {"1": "example.test"}}), json!([{"name": "auditor"}])]),
        select(vec!["read", "read write"]),
        select(vec!["app", "other"]),
        select(vec!["example.test", "other.test"]),
        prop::bool::weighted(0.8),
    )
        .prop_map(|(name, groups, roles, scope, client, domain, verified)| {
            json!({
                "sub": "id-1", "preferred_username": name, "groups": groups, "roles": roles, "scope": scope,
                "azp": client, "client_id": client, "hd": domain, "email": format!("{name}@{domain}"),
                "email_verified": verified,
            })
        })
}

impl Setup {
    fn gate(&self, key: &Ed25519KeyPair) -> Gate {
        let keys =
            json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "x": base64(key.public_key())}]});
        let builder = OidcVerifier::builder(self.issuer, ["mcp"]).jwks(keys.to_string());
        let builder = self
            .user_claim
            .into_iter()
            .fold(builder, OidcBuilder::user_claim);
        let verifier = builder
            .groups_claim(["groups", "roles"])
            .keep_claims(["hd", "email"])
            .build()
            .unwrap();
        let source = self
            .allowlist
            .iter()
            .cloned()
            .fold(Source::new("oidc", verifier), Source::admission);
        let rules = crate::policy::rules::Rules::new(
            [self.allow.clone()].into_iter().chain(self.deny.clone()),
        );
        let sources = Sources::from(source).deny_users(self.deny_users);
        Gate::builder("http://localhost/mcp", sources)
            .audiences(["mcp"])
            .policy(rules)
            .build()
            .unwrap()
    }

    /// The reason, if a call with a token of these claims is refused.
    async fn refusal(
        &self,
        gate: &Gate,
        key: &Ed25519KeyPair,
        mut claims: Value,
    ) -> Option<&'static str> {
        (claims["iss"], claims["aud"], claims["exp"]) =
            (self.issuer.into(), "mcp".into(), u32::MAX.into());
        let signed = format!(
            "{}.{}",
            base64(r#"{"alg":"EdDSA"}"#),
            base64(claims.to_string())
        );
        let request = Request::post("/mcp")
            .header("host", "localhost")
            .header("content-type", "application/json")
            .header(
                "authorization",
                format!("Bearer {signed}.{}", base64(key.sign(signed.as_bytes()))),
            );
        let service = gate.layer(backend(|| Response::new(Body::default())));
        let response = service
            .oneshot(request.body(Body::from(tool_call("any", "{}"))).unwrap())
            .await
            .unwrap();
        response.extensions().get::<Refusal>().map(Refusal::reason)
    }
}

fn without(mut claims: Value, names: &[&str]) -> Value {
    claims
        .as_object_mut()
        .unwrap()
        .retain(|name, _| !names.contains(&name.as_str()));
    claims
}

#[test]
fn taking_claims_out_of_a_token_never_turns_a_refusal_into_a_pass() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let key = Ed25519KeyPair::generate().unwrap();
    let passes = std::cell::Cell::new(0);
    let refusals = std::cell::Cell::new(0);
    let some = |most| subsequence(OPTIONAL.to_vec(), 0..=most);
    let config = ProptestConfig {
        cases: 1500,
        ..crate::base::test_support::seeded()
    };
    proptest!(config, |(setup in setups(), person in people(), absent in some(2), taken in some(10))| {
        runtime.block_on(async {
            let gate = setup.gate(&key);
            let claims = without(person, &absent);
            let Some(reason) = setup.refusal(&gate, &key, claims.clone()).await else {
                passes.set(passes.get() + 1);
                return Ok(());
            };
            refusals.set(refusals.get() + 1);
            let singles = OPTIONAL.iter().map(std::slice::from_ref);
            for names in singles.chain([&taken[..], &["sub", "preferred_username"]]) {
                let fewer = without(claims.clone(), names);
                // With no name of a person left, it is a client's own token to the letter. That may mend a
                // token that was unusable, though never one that was denied.
                let is_a_clients = fewer["sub"].is_null() && fewer["preferred_username"].is_null();
                if reason != "invalid-token" || !is_a_clients {
                    prop_assert!(setup.refusal(&gate, &key, fewer).await.is_some(), "{reason}, {names:?}");
                }
            }
            Ok(())
        })?;
    });
    assert!(
        passes.get() > 150 && refusals.get() > 150,
        "{passes:?} {refusals:?}"
    );
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn no_missing_claim_lets_a_denied_person_in_under_a_new_name() {
    let key = Ed25519KeyPair::generate().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let pins = crate::identity::pins::UserPins::open(folder.path().join("pins.sqlite")).unwrap();
    let keys = json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "x": base64(key.public_key())}]});
    let verifier = OidcVerifier::builder(ISSUER, ["mcp"])
        .jwks(keys.to_string())
        .build()
        .unwrap();
    let sources = Sources::from(Source::new("oidc", verifier))
        .deny_users(["eve"])
        .user_pins(pins);
    let gate = Gate::builder("http://localhost/mcp", sources)
        .audiences(["mcp"])
        .build()
        .unwrap();
    let setup = Setup {
        issuer: ISSUER,
        user_claim: None,
        deny_users: None,
        allowlist: None,
        allow: Rule::allow(),
        deny: None,
    };
    let named = |name| json!({"sub": "1", "preferred_username": name, "client_id": "app", "email": "e@x.test"});

    assert_eq!(
        setup.refusal(&gate, &key, named("eve")).await,
        Some("not-admitted")
    );
    let claims = ["sub", "preferred_username", "client_id", "email"];
    for mask in 0..16 {
        let taken: Vec<&str> = (0..4)
            .filter(|bit| mask >> bit & 1 == 1)
            .map(|bit| claims[bit])
            .collect();
        assert!(
            setup
                .refusal(&gate, &key, without(named("eve2"), &taken))
                .await
                .is_some(),
            "{taken:?}"
        );
    }
    assert_eq!(
        setup
            .refusal(
                &gate,
                &key,
                json!({"sub": "2", "preferred_username": "pat"})
            )
            .await,
        None
    );
}
