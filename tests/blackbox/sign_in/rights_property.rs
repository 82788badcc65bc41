//! For any rules and any claims, a call that is refused with the provider's token is refused with
//! the token from signing in. Both go through the real gateway.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::Value;

use super::*;

const ROUTES: usize = 8;
const PEOPLE: usize = 6;
const TOOLS: [&str; 2] = ["read", "write"];
/// Discovery lists only `admin`.
const SCOPES: [&str; 4] = ["admin", "notes", "read-only", "contractor"];
const GROUPS: [&str; 2] = ["staff", "interns"];
const AUDIENCE: &str = "https://api.example.com";
const SOURCES: [&str; 6] = [
    "",
    "scope_claim = ['scope', 'roles']",
    "allow_groups = ['staff']",
    "require_claims = { department = 'it' }",
    "groups_claim = 'permissions'",
    "client_id = 'gateway'\nclient_secret_file = 'client.secret'\nvalidate = 'introspect'",
];

struct Dice(TestRng);

impl Dice {
    fn below(&mut self, count: usize) -> usize {
        self.0.next_u32() as usize % count
    }

    fn one<'a>(&mut self, items: &[&'a str]) -> &'a str {
        items[self.below(items.len())]
    }

    fn some<'a>(&mut self, items: &[&'a str]) -> Vec<&'a str> {
        items
            .iter()
            .copied()
            .filter(|_| self.below(2) == 0)
            .collect()
    }

    /// Returns a list as a provider may send it: usually whole, sometimes missing or unreadable.
    fn list(&mut self, items: &[&str]) -> Value {
        match self.below(10) {
            0 => Value::Null,
            1 => json!({"unreadable": true}),
            _ => json!(self.some(items)),
        }
    }

    fn claims(&mut self) -> Value {
        json!({
            "scope": self.list(&SCOPES),
            "roles": self.list(&SCOPES),
            "groups": self.list(&GROUPS),
            "permissions": self.list(&GROUPS),
            "department": self.list(&["it", "sales"]),
        })
    }

    fn rule(&mut self, effect: &str) -> String {
        let scope = self.one(&SCOPES);
        let group = self.one(&GROUPS);
        let part = match self.below(9) {
            0 | 1 => format!("scopes = ['{scope}']"),
            2 => format!("scopes = ['{scope}', '{}']", self.one(&SCOPES)),
            3 => format!("groups = ['{group}']"),
            4 => format!("when = '\"{scope}\" in caller.scopes'"),
            5 => format!("when = '!(\"{scope}\" in caller.scopes)'"),
            6 => format!("when = '!(\"{group}\" in caller.groups)'"),
            7 => format!("when = 'size(caller.scopes) < {}'", self.below(4)),
            _ => format!("users = ['user-{}']", self.below(PEOPLE)),
        };
        let tool = self.one(&["read", "write", "*"]);
        format!("[[route.rule]]\neffect = '{effect}'\ntools = ['{tool}']\n{part}\n")
    }

    fn route(&mut self, index: usize, upstream: &str) -> String {
        let mut route = format!(
            "[[route]]\npath = '/r{index}'\nupstream = '{upstream}'\naudiences = ['{AUDIENCE}']\n"
        );
        if self.below(4) == 0 {
            route += &format!("required_scopes = ['{}']\n", self.one(&SCOPES));
        }
        if self.below(3) == 0 {
            route += &format!(
                "implied_scopes = {{ admin = ['{}'] }}\n",
                self.one(&SCOPES[1..])
            );
        }
        if self.below(2) == 0 {
            route += "[[route.rule]]\neffect = 'allow'\n";
        }
        for effect in ["allow", "allow", "deny"] {
            route += &self.rule(effect);
        }
        route
    }
}

/// How many calls the token from signing in was served and refused.
#[derive(Default)]
struct Tally {
    served: usize,
    refused: usize,
}

impl Site {
    /// Returns whether a call reached the upstream.
    async fn serves(&self, path: &str, token: &str, tool: &str) -> bool {
        let before = self.upstream.count();
        send(post(&self.url(path), tool_call(tool, json!({}))).bearer_auth(token)).await;
        self.upstream.count() > before
    }

    /// Compares the token in `reply` with the provider's latest. If the person may grant the
    /// scope `notes` and has, the provider's token is taken to hold that too.
    async fn compare(&self, path: &str, reply: &Reply, may_grant: bool, tally: &mut Tally) {
        let mut original = self.provider.state().issued.last().unwrap().clone();
        let mut claims = self.provider.state().access_claims.clone().unwrap();
        if may_grant && reply.json()["scope"].to_string().contains("notes") {
            claims["scope"] = match claims["scope"].take() {
                Value::Array(held) if held.contains(&json!("notes")) => held.into(),
                Value::Array(held) => [held, vec![json!("notes")]].concat().into(),
                // The rest stays unknown.
                _ => json!(["notes", {}]),
            };
            let user = self.provider.state().user.clone();
            claims["preferred_username"] = user.as_str().into();
            original =
                self.provider
                    .issuer
                    .token_with(&format!("id-{user}"), AUDIENCE, claims.clone());
        }
        for tool in TOOLS {
            if !self.serves(path, &reply.text("access_token"), tool).await {
                tally.refused += 1;
                continue;
            }
            tally.served += 1;
            assert!(
                self.serves(path, &original, tool).await,
                "only the token from signing in may call {tool} at {path}, with {claims} and\n{}",
                self.gateway.folder.read("seatgate.toml")
            );
        }
    }
}

#[tokio::test]
async fn a_call_that_is_refused_with_the_providers_token_is_refused_with_the_token_from_signing_in()
{
    let mut dice = Dice(TestRng::from_seed(RngAlgorithm::ChaCha, &[21; 32]));
    let mut tally = Tally::default();
    let settings = SOURCES.map(|source| (source, false));
    for (source, may_grant) in settings.into_iter().chain([("", true)]) {
        let routes = |upstream: &Upstream| {
            (0..ROUTES)
                .map(|index| dice.route(index, &upstream.url()))
                .collect()
        };
        let declared = if may_grant {
            by_person("notes")
        } else {
            String::new()
        };
        let site = Site::start_with(routes, source, &declared, "").await;
        for case in 0..ROUTES * PEOPLE {
            let path = format!("/r{}", case / PEOPLE);
            let change_claims = |dice: &mut Dice| {
                let mut state = site.provider.state();
                state.user = format!("user-{}", case % PEOPLE);
                state.claims = Some(dice.claims());
                state.access_claims = Some(dice.claims());
                state.access_claims.as_mut().unwrap()["aud"] = AUDIENCE.into();
                state.omitted = dice.some(&["scope"]);
            };
            change_claims(&mut dice);
            let scope = dice.some(&SCOPES).join(" ");
            let resource = format!("{PUBLIC}{path}");
            let back = site
                .authorize(&[("resource", &resource), ("scope", &scope)])
                .await;
            if back.is_error_page() {
                continue;
            }
            let first = site.redeem(&back.parameters()["code"], &[]).await;
            site.compare(&path, &first, may_grant, &mut tally).await;

            change_claims(&mut dice);
            let second = site.refresh(&first.text("refresh_token"), &[]).await;
            if second.status == 200 {
                site.compare(&path, &second, may_grant, &mut tally).await;
            } else {
                assert_eq!(second.text("error"), "invalid_grant");
            }
        }
    }
    let Tally { served, refused } = tally;
    assert!(
        served > 100 && refused > 100,
        "{served} served, {refused} refused"
    );
}
