//! Sends calls through a gate that has a verifier, a policy and a step of its own, and prints what
//! becomes of them.

mod api_keys;
mod outside_http;
mod policy;
mod step;
#[cfg(test)]
mod tests;

use std::convert::Infallible;

use http::{Request, Response};
use http_body_util::BodyExt;
use seatgate::{Body, Decision, Gate, Identity, Refusal, Source};
use serde_json::json;
use tower::{Layer, ServiceExt, service_fn};

use crate::api_keys::ApiKeys;
use crate::step::{Plan, Plans};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let keys = ApiKeys::of([("key_1", "ada"), ("key_2", "bob")]);
    let gate = gate(&keys, std::env::args().any(|flag| flag == "--read-only"))?;
    for (key, tool) in [
        ("key_1", "put_note"),
        ("key_1", "drop_notes"),
        ("key_2", "get_note"),
    ] {
        println!("{tool}: {}", call(&gate, key, tool).await?);
    }
    println!(
        "{}",
        outside_http::run_job(&gate, "key_1", revoked_midway(&keys)).await?
    );
    Ok(())
}

/// A job that revokes its own key, and would never end by itself.
async fn revoked_midway(keys: &ApiKeys) {
    keys.revoke("key_1");
    std::future::pending().await
}

fn gate(keys: &ApiKeys, read_only: bool) -> anyhow::Result<Gate> {
    let builder = Gate::builder("http://localhost/mcp", Source::new("keys", keys.clone()));
    Ok(builder
        .policy(policy::choose(read_only)?)
        .step(Plans([("ada", Plan("team"))].into()))
        .build()?)
}

fn handler(caller: &Identity, plan: Plan) -> String {
    format!("served {} on the {} plan", caller.user_id(), plan.0)
}

/// Calls `tool` through `gate`, and returns the handler's answer or the reason for the refusal.
async fn call(gate: &Gate, key: &str, tool: &str) -> anyhow::Result<String> {
    let message =
        json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool}});
    let request = Request::post("http://localhost/mcp")
        .header("authorization", format!("Bearer {key}"))
        .header("content-type", "application/json")
        .body(Body::from(message.to_string()))?;
    let service = service_fn(async |request: Request<Body>| {
        let known = request.extensions();
        let text = match (known.get::<Identity>(), known.get::<Plan>()) {
            (Some(caller), Some(plan)) => handler(caller, *plan),
            _ => String::new(),
        };
        Ok::<_, Infallible>(Response::new(Body::from(text)))
    });
    let (head, body) = gate.layer(service).oneshot(request).await?.into_parts();

    // A refusal's response carries the refusal, and the decision behind it.
    let refusal = head.extensions.get::<Refusal>();
    if let Some(Refusal::DeniedByPolicy) = refusal
        && let Some(denial) = head.extensions.get::<Decision>()
    {
        let rule = denial.rule().unwrap_or("no rule");
        let cause = denial.cause().unwrap_or("denied");
        return Ok(format!("{rule}: {cause}"));
    }
    if let Some(refusal) = refusal {
        return Ok(refusal.to_string());
    }
    let body = body.collect().await.map_err(anyhow::Error::from_boxed)?;
    Ok(String::from_utf8(body.to_bytes().into())?)
}
