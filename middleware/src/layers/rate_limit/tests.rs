use serde_json::json;
use tokio::time::advance;

use super::*;
use crate::identity::test_support::{rpc, tool_call, user, verdict};

const MINUTE: Duration = Duration::from_secs(60);

/// How many of `count` calls get through.
async fn served(layer: &RateLimitLayer, login: &str, tool: &str, count: usize) -> usize {
    let mut served = 0;
    for _ in 0..count {
        served +=
            usize::from(verdict(layer, &user(login), tool_call(tool, "{}")).await == "served");
    }
    served
}

#[tokio::test(start_paused = true)]
async fn an_allowance_is_one_callers_and_comes_back_evenly() {
    let layer = RateLimitLayer::new("/mcp", [RateLimit::new(3, MINUTE).unwrap()]);
    assert_eq!(
        served(&layer, "alice", "a", 2).await + served(&layer, "alice", "b", 5).await,
        3
    );
    assert_eq!(served(&layer, "bob", "a", 5).await, 3);
    assert_eq!(
        verdict(&layer, &user("alice"), rpc("skills/get", json!({}))).await,
        "rate-limited"
    );
    assert_eq!(
        verdict(&layer, &user("alice"), rpc("ping", json!({}))).await,
        "served"
    );
    advance(Duration::from_secs(19)).await;
    assert_eq!(served(&layer, "alice", "a", 5).await, 0);
    advance(Duration::from_secs(1)).await;
    assert_eq!(served(&layer, "alice", "a", 5).await, 1);
    advance(10 * MINUTE).await;
    assert_eq!(served(&layer, "alice", "a", 9).await, 3);
}

#[tokio::test(start_paused = true)]
async fn each_tool_can_have_its_own_allowance_which_no_spelling_renews() {
    let limit = RateLimit::new(2, MINUTE)
        .unwrap()
        .tools(["q_*"])
        .unwrap()
        .per_tool(true);
    let layer = RateLimitLayer::new("/mcp", [limit]);
    for (tool, expected) in [
        ("q_a", 2),
        ("q_s", 2),
        ("Q_A ", 0),
        ("q_\u{17f}", 0),
        ("other", 5),
    ] {
        assert_eq!(served(&layer, "alice", tool, 5).await, expected, "{tool}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_call_uses_up_no_other_limit_and_a_repeated_limit_counts_once() {
    let all = RateLimit::new(4, MINUTE).unwrap();
    let costly = RateLimit::new(1, MINUTE)
        .unwrap()
        .tools(["costly"])
        .unwrap();
    let layer = RateLimitLayer::new("/mcp", [all.clone(), costly, all]);
    assert_eq!(served(&layer, "alice", "costly", 9).await, 1);
    assert_eq!(served(&layer, "alice", "cheap", 9).await, 3);
}

#[cfg(feature = "redis")]
#[test]
fn keys_in_redis_are_frozen() {
    let layer = RateLimitLayer::new(
        "/mcp",
        [RateLimit::new(3, MINUTE).unwrap().tools(["*"]).unwrap()],
    );
    let message =
        Message::parse(tool_call("a", "{}"), &crate::mcp::limits::Limits::default()).unwrap();
    let redis = crate::store::redis::Redis::builder("redis://127.0.0.1")
        .build()
        .unwrap();
    let key = shared::key(&redis, &layer.charges(&user("alice"), &message)[0]);
    assert_eq!(
        key,
        "seatgate:v1:limit:b3105bfe651e9f56bb0e6c6095442a6d:e48a0768ac2a2841503a6b338eb9e1f2"
    );
}
