//! Credentials from identity providers.

mod admission;
mod claims;
mod diagnosis;
mod drop_in;
mod forges;
mod groups;
mod introspection;
mod issuers;
mod jwt;
mod names;
mod one_user;
mod outages;
mod recipes;
mod sending;
pub mod stand_in;

use crate::support::{Folder, Gateway, Upstream, tool_call};

/// The audience of every route here.
const AUDIENCE: &str = "api://mcp";

const INVALID: (u16, &str) = (401, "invalid-token");
const NOT_ADMITTED: (u16, &str) = (403, "not-admitted");
const UNAVAILABLE: (u16, &str) = (503, "provider-unavailable");

/// A folder with a client secret, whose configuration has `top` before its route and `tables` after it.
fn folder(upstream: &Upstream, top: &str, tables: &str) -> Folder {
    let folder = Folder::with_config(&format!(
        "{top}\n{}audiences = [\"{AUDIENCE}\"]\n{tables}",
        upstream.route()
    ));
    folder.write("client.secret", format!("\u{feff}{}\r\n", stand_in::SECRET));
    folder
}

/// Rules that allow all but what `keys` narrow a deny rule to.
fn all_but(keys: &str) -> String {
    format!("[[route.rule]]\neffect = \"allow\"\n[[route.rule]]\neffect = \"deny\"\n{keys}\n")
}

/// Whether a tool call with `token` gets to the upstream. If it does not, a rule must have denied it.
async fn reaches(gateway: &Gateway, upstream: &Upstream, token: &str) -> bool {
    let before = upstream.count();
    let reply = gateway
        .call(token, tool_call("search", serde_json::json!({})))
        .await;
    let reached = upstream.count() > before;
    assert_eq!(
        reply.verdict().1,
        if reached { "" } else { "denied-by-policy" },
        "{reply:?}"
    );
    reached
}

/// The `[[oidc]]` table of a recipe in the docs, as it is written there.
fn recipe(provider: &str) -> &'static str {
    let section = include_str!("../../../docs/providers.md")
        .split_once(&format!("\n## {provider}\n"))
        .unwrap()
        .1;
    section[section.find("[[oidc]]\n").unwrap()..]
        .split_once("```")
        .unwrap()
        .0
}

/// That table for a stand-in issuer.
fn recipe_at(provider: &str, issuer: &crate::support::Issuer) -> String {
    let keys = recipe(provider)
        .lines()
        .skip(1)
        .filter(|line| !line.starts_with("issuer"));
    keys.fold(issuer.table(), |table, line| table + line + "\n")
}

async fn start(tables: &str) -> (Gateway, Upstream) {
    let upstream = Upstream::start().await;
    (folder(&upstream, "", tables).serve().await, upstream)
}
