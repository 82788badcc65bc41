//! The parts, each tested with no HTTP and no provider, and then together.

use seatgate::{StampLayer, Verdict, Verifier, testing};

use super::*;

#[tokio::test]
async fn the_verifier_knows_its_keys_and_leaves_other_tokens_alone() {
    let keys = ApiKeys::of([("key_1", "ada")]);
    let verify = async |text| keys.verify(&testing::token(text)).await;
    assert!(
        matches!(verify("key_1").await, Verdict::Valid(principal) if principal.login() == "ada")
    );
    assert!(matches!(verify("key_2").await, Verdict::Invalid(_)));
    assert!(matches!(verify("glpat-1").await, Verdict::NotMine));
}

#[tokio::test]
async fn the_policy_lets_only_editors_write_and_says_so() {
    let write = testing::tool_call("put_note", json!({"text": "hello"})).unwrap();
    let reader = testing::unverified_identity(testing::principal("bob"));
    let editor =
        testing::unverified_identity(testing::principal("ada").with_groups(vec!["editors".into()]));

    assert!(
        testing::decide(&policy::ReadOnly, &editor, &write)
            .await
            .unwrap()
            .is_allowed()
    );
    let denial = testing::decide(&policy::ReadOnly, &reader, &write)
        .await
        .unwrap();
    assert_eq!(
        (denial.is_allowed(), denial.cause()),
        (false, Some("only editors may write"))
    );
}

#[test]
fn the_handler_names_its_caller() {
    let caller = testing::unverified_identity(testing::principal("ada"));
    assert_eq!(
        handler(&caller, Plan("free")),
        "served ada on the free plan"
    );
}

#[tokio::test]
async fn a_made_up_identity_is_neither_stamped_nor_admitted() {
    let keys = ApiKeys::of([]);
    let caller = testing::unverified_identity(testing::principal("ada"));
    let request = || {
        Request::get("http://localhost/mcp")
            .extension(caller.clone())
            .body(Body::default())
            .unwrap()
    };
    let service = service_fn(async |_| -> Result<Response<Body>, Infallible> {
        panic!("the service was called")
    });
    assert_eq!(
        StampLayer::default()
            .layer(service)
            .oneshot(request())
            .await
            .unwrap()
            .status(),
        500
    );
    assert_eq!(
        gate(&keys, false)
            .unwrap()
            .layer(service)
            .oneshot(request())
            .await
            .unwrap()
            .status(),
        401
    );
}

#[tokio::test]
async fn the_gate_asks_the_chosen_policy_and_then_the_step() {
    let keys = ApiKeys::of([("key_1", "ada"), ("key_2", "bob")]);
    for (read_only, key, tool, expected) in [
        (false, "key_1", "put_note", "served ada on the team plan"),
        (
            false,
            "key_1",
            "drop_notes",
            "no-drops: a deny rule applies",
        ),
        (
            true,
            "key_1",
            "put_note",
            "read-only: only editors may write",
        ),
        (
            true,
            "key_2",
            "get_note",
            "You have no plan. Choose one on the billing page.",
        ),
    ] {
        assert_eq!(
            call(&gate(&keys, read_only).unwrap(), key, tool)
                .await
                .unwrap(),
            expected
        );
    }
}

#[tokio::test]
async fn a_job_ends_with_its_key() {
    let keys = ApiKeys::of([("key_1", "ada")]);
    let gate = gate(&keys, false).unwrap();
    assert_eq!(gate.authenticate("key_1").await.unwrap().user_id(), "ada");
    assert_eq!(
        outside_http::run_job(&gate, "key_1", async {})
            .await
            .unwrap(),
        "the job of ada ended: done"
    );
    let ending = outside_http::run_job(&gate, "key_1", revoked_midway(&keys)).await;
    assert_eq!(ending.unwrap(), "the job of ada ended: invalid-token");
    assert_eq!(
        gate.authenticate("key_1").await.unwrap_err().reason(),
        "invalid-token"
    );
}

#[tokio::test]
async fn the_step_hands_on_the_plan_or_refuses() {
    let step = Plans([("ada", Plan("team"))].into());
    let call = testing::tool_call("get_note", json!({})).unwrap();
    let caller = |login| testing::unverified_identity(testing::principal(login));
    let head = testing::run_step(&step, &caller("ada"), &call)
        .await
        .unwrap();
    assert_eq!(head.extensions.get::<Plan>().unwrap().0, "team");
    assert!(matches!(
        testing::run_step(&step, &caller("bob"), &call).await,
        Err(Refusal::Denied(_))
    ));
}
