//! One person's trouble at GitLab or GitHub stays theirs.

use serde_json::json;

use super::stand_in::Provider;
use super::*;
use crate::support::*;

#[tokio::test]
async fn a_limit_or_fault_on_one_user_holds_up_nobody_else_and_is_not_asked_about_again() {
    let secondary =
        "You have exceeded a secondary rate limit. Please wait a few minutes before you try again.";
    for (prefix, fails, wait) in [
        (
            "glpat-",
            json!({"/groups": [429, {"error": "This endpoint has been requested too many times."}]}),
            60,
        ),
        (
            "glpat-",
            json!({"/user": [429, {"error": "This endpoint has been requested too many times."}]}),
            60,
        ),
        (
            "glpat-",
            json!({"/groups": [500, "500 Internal Server Error"]}),
            2,
        ),
        ("ghp_", json!({"/user": [403, secondary]}), 60),
        ("ghp_", json!({"/teams": [429, secondary]}), 60),
    ] {
        let forge = Provider::start().await;
        let table = if prefix == "ghp_" {
            forge.github()
        } else {
            forge.gitlab()
        };
        let (gateway, upstream) =
            start(&(table + "read_groups = true\nrejections_per_minute = 1")).await;
        let limited = format!("{prefix}limited");
        let other = format!("{prefix}other");
        forge.issue(&limited, "ada", json!({"fails": fails}));
        forge.issue(&other, "bob", json!({"id": 7}));
        let reply = gateway.ping(&limited).await;
        assert_eq!(
            (reply.verdict(), reply.header("retry-after")),
            (UNAVAILABLE, wait.to_string().as_str()),
            "{fails}"
        );
        if wait == 60 {
            let calls = forge.requests.count();
            assert_eq!(
                (
                    gateway.ping(&limited).await.verdict(),
                    forge.requests.count()
                ),
                (UNAVAILABLE, calls)
            );
        }
        assert_eq!(
            (gateway.ping(&other).await.verdict(), upstream.count()),
            (SERVED, 1),
            "{fails}"
        );
    }
}

#[tokio::test]
async fn an_account_that_a_stranger_has_locked_keeps_working() {
    let gitlab = Provider::start().await;
    gitlab.issue("glpat-locked", "ada", json!({"locked": true}));
    let (gateway, _upstream) = start(&gitlab.gitlab()).await;
    assert_eq!(gateway.ping("glpat-locked").await.verdict(), SERVED);
}

#[tokio::test]
async fn a_github_token_without_read_org_is_judged_by_its_name() {
    for status in [403, 404] {
        let github = Provider::start().await;
        let lists = "allow_users = [\"ada\"]\nallow_groups = [\"acme\"]";
        let (gateway, upstream) = start(&(github.github() + lists)).await;
        let fails = json!({"/teams": [status, "Not Found"]});
        github.issue("ghp_ada", "ada", json!({"fails": fails}));
        github.issue("ghp_eve", "eve", json!({"id": 7, "fails": fails}));
        assert_eq!(
            (gateway.ping("ghp_eve").await.verdict(), upstream.count()),
            (NOT_ADMITTED, 0)
        );
        assert_eq!(gateway.ping("ghp_ada").await.verdict(), SERVED);
    }
}

#[tokio::test]
async fn retries_of_a_token_that_meets_a_fault_leave_the_allowance_to_others() {
    let gitlab = Provider::start().await;
    let (gateway, _upstream) = start(&(gitlab.gitlab() + "rejections_per_minute = 4")).await;
    gitlab.issue(
        "glpat-broken",
        "ada",
        json!({"fails": {"/user": [500, "500 Internal Server Error"]}}),
    );
    gitlab.issue("glpat-other", "bob", json!({"id": 7}));
    for _ in 0..20 {
        assert_eq!(gateway.ping("glpat-broken").await.verdict(), UNAVAILABLE);
    }
    assert_eq!(gateway.ping("glpat-other").await.verdict(), SERVED);
}

#[tokio::test]
async fn a_wrong_url_is_not_called_an_outage() {
    let github = Provider::start().await;
    let (gateway, upstream) = start(&github.github().replace("/api/v3", "/v3")).await;
    let reply = gateway.ping("ghp_ada").await;
    assert!(
        reply.text.contains("tell the operator") && upstream.count() == 0,
        "{reply:?}"
    );
}
