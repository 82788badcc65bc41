//! Sends calls through a gate that has a verifier, a policy and a step of its own, and prints what becomes of them.

mod api_keys;
mod outside_http;
mod policy;
mod step;
#[cfg(test)]
mod tests;

use std::convert::Infallible;

use http::{Request, Response};
use seatgate::{Body, Decision, Gate, Identity, Refusal, Source};
use serde_json::json;
use tower::{Layer, ServiceExt, service_fn};

use crate::api_keys::ApiKeys;
use crate::step::{Plan, Plans};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let keys = ApiKeys::of([("key_1", "ada"), ("key_2", "bob")]);
    let gate = gate(&keys, std::env::args().any(|flag| flag == "--read-only"))?;
    for (key, tool) in [("key_1", "put_note"), ("key_1", "drop_notes"), ("key_2", "get_note")] {
        println!("{tool}: {}", call(&gate, key, tool).await?);
    }
    println!("{}", outside_http::run_job(&gate, "key_1", async || keys.revoke("key_1")).await?);
    Ok(())
}

fn gate(keys: &ApiKeys, read_only: bool) -> anyhow::Result<Gate> {
    let builder = Gate::builder("http://localhost/mcp", Source::new("keys", keys.clone()));
    Ok(builder.policy(policy::choose(read_only)?).step(Plans([("ada", Plan("team"))].into())).build()?)
}

fn handler(caller: &Identity, plan: Plan) -> String {
    format!("served {} on the {} plan", caller.user_id(), plan.0)
}

/// What the handler said, or why it was not asked.
async fn call(gate: &Gate, key: &str, tool: &str) -> anyhow::Result<String> {
    let message = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool}});
    let request = Request::post("http://localhost/mcp")
        .header("authorization", format!("Bearer {key}"))
        .header("content-type", "application/json")
        .body(Body::from(message.to_string()))?;
    let service = service_fn(async |request: Request<Body>| {
        let known = request.extensions().get().zip(request.extensions().get());
        let mut response = Response::new(Body::default());
        response
            .extensions_mut()
            .insert(known.map(|(caller, plan)| handler(caller, *plan)).unwrap_or_default());
        Ok::<_, Infallible>(response)
    });
    let response = gate.layer(service).oneshot(request).await?;

    // A refusal's response carries the refusal, and the decision behind it.
    let known = response.extensions();
    Ok(match (known.get::<Decision>(), known.get::<Refusal>()) {
        (Some(denial), _) => {
            format!("{}: {}", denial.rule().unwrap_or("no rule"), denial.cause().unwrap_or("denied"))
        }
        (None, Some(refusal)) => refusal.reason().to_owned(),
        (None, None) => known.get::<String>().cloned().unwrap_or_default(),
    })
}
