use serde_json::json;

use super::Stage;
use crate::support::*;

const LIMIT: &str = "[[route.limit]]\ntools = [\"*\"]\nrequests = 2\nper = \"2h\"\n";

#[tokio::test]
async fn a_caller_over_a_limit_is_told_how_long_to_wait_even_after_a_reload() {
    let stage = Stage::start(LIMIT).await;
    let Stage {
        upstream,
        gateway,
        alice,
        bob,
    } = &stage;
    let search = tool_call("search", json!({}));
    for _ in 0..2 {
        assert_eq!(gateway.call(alice, &search).await.verdict(), SERVED);
    }
    let reply = gateway.call(alice, &search).await;
    assert_eq!(reply.verdict(), (429, "rate-limited"));
    assert!(
        (3000..=3600).contains(&reply.header("retry-after").parse::<u32>().unwrap()),
        "{reply:?}"
    );
    assert_eq!(upstream.count(), 2);

    stage.reconfigure(&format!(
        "{LIMIT}[[route.rule]]\neffect = \"allow\"\ntools = [\"search\"]\n"
    ));
    let other = tool_call("other", json!({}));
    eventually("the rule holds", async || {
        gateway.call(alice, &other).await.status == 200
    })
    .await;
    assert_eq!(
        gateway.call(alice, &search).await.verdict(),
        (429, "rate-limited")
    );

    // Denied calls use up nothing.
    for _ in 0..3 {
        assert_eq!(
            gateway.call(bob, &other).await.verdict(),
            (200, "denied-by-policy")
        );
    }
    assert_eq!(gateway.call(bob, &search).await.verdict(), SERVED);
}
