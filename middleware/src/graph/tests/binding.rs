use std::convert::Infallible;
use std::time::Duration;

use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};

use super::*;
use crate::base::body::Body;
use crate::mcp::refusal::Refusal;

fn alice_at(issuer: &str, subject: &str) -> Identity {
    identity("sso", Principal::new(issuer, subject, "alice"))
}

#[tokio::test]
async fn only_a_listed_source_gets_a_node_and_it_is_visible_to_all() {
    let world = World::new(ReplyPolicy::Open);
    assert_eq!(
        BindLayer::new(&world.graph).bind(&person("alice")).await,
        Ok(None)
    );
    assert_eq!(world.writes(), 0);

    assert_eq!(world.join("alice").await.node_id(), Some("@alice"));
    let node = world.node("@alice");
    assert_eq!(node["label"], "AgentIdentity");
    let facts = ["accountType", "autoProvisioned", "authSource", "trustTier"]
        .map(|key| &node["properties"][key]);
    assert_eq!(
        json!(facts),
        json!(["agent", true, "oidc", "internal-authored"])
    );
    assert_eq!(world.count("Nodes WHERE user_id IS NULL"), 1);
}

#[tokio::test]
async fn a_known_caller_is_bound_without_the_file() {
    let world = World::new(ReplyPolicy::Open);
    world.join("alice").await;
    world
        .db()
        .execute_batch("DROP TABLE Edges; DROP TABLE Nodes; DROP TABLE SeatgatePins")
        .unwrap();
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(86_400)).await;
    assert_eq!(
        world.layer().bind(&person("alice")).await,
        Ok(Some("@alice".into()))
    );
    assert_eq!(
        world.layer().bind(&person("bob")).await,
        Err(Refusal::StoreUnavailable)
    );
}

#[tokio::test(start_paused = true)]
async fn an_unbound_caller_notices_a_seed_within_a_second_and_leaves_the_node_as_seeded() {
    let world = World::new(ReplyPolicy::Open);
    let layer = BindLayer::new(&world.graph);
    assert_eq!(layer.bind(&person("ada")).await, Ok(None));
    world
        .seed(json!({"identity": [{"login": "ada", "accountType": "human"}]}))
        .unwrap();
    let writes = world.writes();
    assert_eq!(layer.bind(&person("ada")).await, Ok(None));
    tokio::time::advance(Duration::from_secs(1)).await;
    assert_eq!(layer.bind(&person("ada")).await, Ok(Some("@ada".into())));
    world.join("ada").await;
    assert_eq!(world.writes(), writes);
}

#[tokio::test]
async fn a_name_stays_with_its_first_subject_until_it_is_unpinned() {
    let world = World::new(ReplyPolicy::Open);
    world.layer().bind(&alice_at("a", "1")).await.unwrap();
    for other in [alice_at("a", "2"), alice_at("b", "1")] {
        assert_eq!(
            world.layer().bind(&other).await,
            Err(Refusal::IdentityCollision)
        );
        assert_eq!(
            BindLayer::new(&world.graph).bind(&other).await,
            Err(Refusal::IdentityCollision)
        );
    }
    assert_eq!(world.graph.unpin("alice").await.unwrap().len(), 1);
    assert!(world.layer().bind(&alice_at("a", "2")).await.is_ok());
    assert_eq!(
        world.layer().bind(&alice_at("a", "1")).await,
        Err(Refusal::IdentityCollision)
    );
}

#[tokio::test]
async fn shared_names_allow_one_subject_at_each_issuer() {
    let world = World::new(ReplyPolicy::Open);
    let layer = world.layer().shared_names(true);
    for caller in [alice_at("a", "1"), alice_at("b", "7")] {
        assert_eq!(layer.bind(&caller).await, Ok(Some("@alice".into())));
    }
    assert_eq!(
        layer.bind(&alice_at("b", "1")).await,
        Err(Refusal::IdentityCollision)
    );
}

#[tokio::test]
async fn a_pin_outlives_its_node() {
    let world = World::new(ReplyPolicy::Open);
    let alice = world.join("alice").await;
    Migration::default()
        .purge("@alice")
        .unwrap()
        .apply(world.path())
        .unwrap();
    assert_eq!(
        world.layer().bind(&alice_at("x", "y")).await,
        Err(Refusal::IdentityCollision)
    );
    assert_eq!(
        world
            .graph
            .send(&alice, Draft::new("AGENT:*", "", ""))
            .await
            .unwrap_err(),
        Error::Unbound
    );
}

#[tokio::test]
async fn a_node_that_is_no_identity_and_an_id_that_mail_cannot_reach_are_refused() {
    let world = World::new(ReplyPolicy::Open);
    let nodes = r#"INSERT INTO Nodes VALUES ('@system', NULL, '{"label":"System"}'), ('@torn', NULL, '{"lab')"#;
    world.db().execute_batch(nodes).unwrap();
    for name in ["system", "torn"] {
        assert_eq!(
            world.layer().bind(&person(name)).await,
            Err(Refusal::IdentityCollision)
        );
    }
    assert_eq!(
        world.layer().bind(&person("@alice")).await,
        Err(Refusal::UnusableIdentity)
    );
    assert_eq!((world.writes(), world.count("SeatgatePins")), (2, 0));
}

#[cfg(feature = "gitlab")]
#[tokio::test]
async fn a_providers_account_id_is_recorded_and_stands_in_for_a_missing_pin() {
    let account = |id: &str| {
        let principal = Principal::new("https://git.example", id, "alice").with_provider(
            crate::ProviderAccount {
                provider: "gitlab",
                base_url: "https://git.example".into(),
                user_id: id.into(),
                username: "alice".into(),
                display_name: "Alice".into(),
            },
        );
        identity("sso", principal)
    };
    let world = World::new(ReplyPolicy::Open);
    world.layer().bind(&account("1")).await.unwrap();
    let node = world.node("@alice");
    let facts = ["authProvider", "providerUserId", "providerDisplayName"]
        .map(|key| &node["properties"][key]);
    assert_eq!(facts, ["gitlab", "1", "Alice"]);

    world
        .db()
        .execute_batch("DELETE FROM SeatgatePins")
        .unwrap();
    assert_eq!(
        world.layer().bind(&account("2")).await,
        Err(Refusal::IdentityCollision)
    );
    world.graph.unpin("alice").await.unwrap();
    assert!(world.layer().bind(&account("2")).await.is_ok());
}

#[tokio::test]
async fn a_write_that_waits_for_another_process_holds_up_neither_the_runtime_nor_reads() {
    let world = World::new(ReplyPolicy::Open);
    let alice = world.join("alice").await;
    let other = world.db();
    other.execute_batch("BEGIN IMMEDIATE").unwrap();
    // One thread runs both, so a write that blocked it would fail before the lock was given up.
    let (granted, ()) = tokio::join!(
        world.graph.grant(&alice, "alice", Scope::CanReplyTo),
        async {
            assert_eq!(world.inbox(&alice, "alice").await, Ok(vec![]));
            other.execute_batch("COMMIT").unwrap();
        }
    );
    assert_eq!(granted, Ok(true));
}

#[tokio::test]
async fn the_layer_mounts_alone_and_needs_an_identity() {
    let world = World::new(ReplyPolicy::Open);
    let service = world
        .layer()
        .layer(service_fn(async |request: Request<Body>| {
            assert_eq!(
                request.extensions().get::<Identity>().unwrap().node_id(),
                Some("@alice")
            );
            Ok::<_, Infallible>(Response::new(String::new()))
        }));
    assert_eq!(
        service
            .clone()
            .oneshot(Request::new(String::new()))
            .await
            .unwrap()
            .status(),
        500
    );
    let request = Request::builder()
        .extension(person("alice"))
        .body(String::new())
        .unwrap();
    assert_eq!(service.oneshot(request).await.unwrap().status(), 200);
}
