//! For any rules and any chain, no delegated token passes a call that its parent is refused, or
//! sees a tool that its parent does not. All of it goes through the real gateway.

use axum::response::IntoResponse;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

const ROUTES: usize = 12;
const CHAINS_PER_ROUTE: usize = 4;
const TOOLS: [&str; 3] = ["get_note", "get_mail", "delete_note"];
const GLOBS: [&str; 5] = ["*", "get_*", "*_note", "get_mail", "delete_note"];
const NAMES: [&str; 2] = ["a", "b"];
const ACTORS: [&str; 6] = ["", "a", "b", "a/b", "b/a", "a/a/b"];
const SCOPES: [&str; 2] = ["read", "write"];
const AUDIENCE: &str = "api://mcp";

struct Dice(TestRng);

impl Dice {
    fn below(&mut self, count: usize) -> usize {
        self.0.next_u32() as usize % count
    }

    fn one<'a>(&mut self, items: &[&'a str]) -> &'a str {
        items[self.below(items.len())]
    }

    fn rule(&mut self, effect: &str) -> String {
        let actor = self.one(&ACTORS);
        let scope = self.one(&SCOPES);
        let part = match self.below(7) {
            0 | 1 => format!("when = 'caller.actor == \"{actor}\"'"),
            2 => format!("when = 'caller.actor != \"{actor}\"'"),
            3 => format!("when = 'caller.actor.endsWith(\"{}\")'", self.one(&NAMES)),
            4 => format!("scopes = ['{scope}']"),
            5 => format!("when = '!(\"{scope}\" in caller.scopes)'"),
            _ => "when = 'size(caller.scopes) == 1'".to_owned(),
        };
        let glob = self.one(&GLOBS);
        format!("[[route.rule]]\neffect = '{effect}'\ntools = ['{glob}']\n{part}\n")
    }

    fn route(&mut self, index: usize, upstream: &str) -> String {
        let mut route = format!(
            "[[route]]\npath = '/r{index}'\nupstream = '{upstream}'\naudiences = ['{AUDIENCE}']\n"
        );
        // The first route has no rules.
        if index == 0 {
            return route;
        }
        if self.below(3) > 0 {
            route += "[[route.rule]]\neffect = 'allow'\n";
        }
        for effect in ["allow", "allow", "deny"] {
            route += &self.rule(effect);
        }
        route
    }
}

/// Returns, for each tool, whether a call reaches the upstream, and then whether it is listed.
async fn rights(url: &str, token: &str, upstream: &Upstream) -> Vec<bool> {
    let mut rights = Vec::new();
    for tool in TOOLS {
        let before = upstream.count();
        send(post(url, tool_call(tool, json!({}))).bearer_auth(token)).await;
        rights.push(upstream.count() > before);
    }
    let list = send(post(url, rpc("tools/list", json!({}))).bearer_auth(token)).await;
    assert_eq!(list.verdict(), SERVED);
    rights.extend(TOOLS.map(|tool| list.text.contains(tool)));
    rights
}

#[tokio::test]
async fn no_delegated_token_has_a_right_that_its_parent_lacks() {
    let mut dice = Dice(TestRng::from_seed(RngAlgorithm::ChaCha, &[25; 32]));
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    upstream.script(|_| {
        let tools = TOOLS.map(|name| json!({"name": name}));
        let reply = json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": tools}});
        Some(axum::Json(reply).into_response())
    });
    let routes: Vec<String> = (0..ROUTES)
        .map(|index| dice.route(index, &upstream.url()))
        .collect();
    let folder = Folder::with_config(&format!(
        "public_url = '{PUBLIC}'\nallowed_hosts = ['127.0.0.1']\n{}{}\n{SEATS}user_prefix = 'seat.'\n[agents]",
        routes.concat(),
        issuer.table(),
    ));
    let seat = folder.mint("alice").await;
    let gateway = folder.serve().await;
    let person = issuer.token_with("bob", AUDIENCE, json!({"scope": "read write"}));

    let mut kept = 0;
    let mut refused_to_both = 0;
    for (index, route) in routes.iter().enumerate() {
        let url = format!("{}/r{index}", gateway.url);
        let resource = format!("{PUBLIC}/r{index}");
        for _ in 0..CHAINS_PER_ROUTE {
            let mut parent = dice.one(&[&seat, &person]).to_owned();
            let mut parents_rights = rights(&url, &parent, &upstream).await;
            let mut forms = Vec::new();
            while forms.len() < 3 {
                let mut form = vec![("resource", resource.as_str()), ("name", dice.one(&NAMES))];
                for _ in 0..dice.below(3) {
                    form.push(("tool", dice.one(&GLOBS)));
                }
                if dice.below(3) == 0 {
                    form.push(("scope", dice.one(&SCOPES)));
                }
                let reply = exchange(&gateway, &parent, &form).await;
                if reply.json()["error"] == "invalid_scope" {
                    continue;
                }
                forms.push(form);
                parent = reply.text("access_token");
                let own = rights(&url, &parent, &upstream).await;
                for (&has, &parent_has) in own.iter().zip(&parents_rights) {
                    assert!(
                        parent_has || !has,
                        "{forms:?} gained a right under\n{route}"
                    );
                    kept += usize::from(has);
                    refused_to_both += usize::from(!parent_has);
                }
                parents_rights = own;
            }
        }
    }
    assert!(
        kept > 100 && refused_to_both > 100,
        "{kept}, {refused_to_both}"
    );
}
