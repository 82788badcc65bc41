use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{config, identities, identity};
use crate::support::{Folder, Gateway, SERVED, Upstream, eventually, http, post, rpc, send};

async fn whoami(gateway: &Gateway, token: &str) -> Value {
    send(
        http()
            .get(format!("{}/whoami", gateway.mcp()))
            .bearer_auth(token),
    )
    .await
    .json()["identity"]
        .clone()
}

#[tokio::test]
async fn a_caller_is_unbound_until_seeded_and_cannot_claim_a_node() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&config(&upstream, "[]"));
    let token = folder.mint("ada").await;
    let gateway = folder.serve().await;
    let claim = || {
        post(&gateway.mcp(), rpc("ping", json!({})))
            .bearer_auth(&token)
            .header("x-auth-agent", "@root")
    };

    assert_eq!(
        whoami(&gateway, &token).await,
        json!({"source": "seat-token", "bound": false, "nodeId": null})
    );
    assert_eq!(send(claim()).await.verdict(), SERVED);
    assert_eq!(upstream.last().header("x-auth-agent"), "");

    folder.write("seed.toml", "[[identity]]\nlogin = \"ada\"\n");
    identity(&folder, &["seed", "seed.toml"]).await;
    eventually("ada is bound", async || {
        whoami(&gateway, &token).await["bound"] == true
    })
    .await;
    assert_eq!(whoami(&gateway, &token).await["nodeId"], "@ada");
    assert_eq!(send(claim()).await.verdict(), SERVED);
    assert_eq!(upstream.last().header("x-auth-agent"), "@ada");
}

#[tokio::test]
async fn eight_processes_provisioning_one_identity_leave_one_node_and_no_error() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&config(&upstream, r#"["seats"]"#));
    let token = folder.mint("alice").await;
    assert!(!folder.path("graph.sqlite").exists());
    let gateways = join_all((0..8).map(|_| folder.serve())).await;

    for reply in join_all(gateways.iter().map(|gateway| gateway.ping(&token))).await {
        assert_eq!(reply.verdict(), SERVED);
    }
    assert_eq!(
        (upstream.count(), upstream.last().header("x-auth-agent")),
        (8, "@alice".into())
    );
    let [node] = &identities(&folder).await[..] else {
        panic!("there should be one node")
    };
    assert_eq!(
        json!([node["nodeId"], node["autoProvisioned"]]),
        json!(["@alice", true])
    );
    assert_eq!(node["pins"].as_array().unwrap().len(), 1);
    assert!(
        gateways
            .iter()
            .all(|gateway| !gateway.log().contains("ERROR"))
    );
}

#[tokio::test]
async fn a_reused_name_is_refused_until_the_operator_unpins_it() {
    let upstream = Upstream::start().await;
    let here = config(&upstream, r#"["seats"]"#);
    let folder = Folder::with_config(&here);
    let token = folder.mint("alice").await;
    assert_eq!(folder.serve().await.ping(&token).await.verdict(), SERVED);

    // Another plane is another issuer.
    let elsewhere = here
        .replace("\"local\"", "\"other\"")
        .replace("registry.json", "other.json");
    folder.configure(&elsewhere);
    std::fs::remove_dir_all(folder.path("tokens")).unwrap();
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;
    assert_eq!(
        gateway.ping(&token).await.verdict(),
        (403, "identity-collision")
    );
    assert_eq!(upstream.count(), 1);
    assert!(
        gateway.event("pinned to another issuer").await["fix"]
            .as_str()
            .unwrap()
            .contains("unpin")
    );

    identity(&folder, &["unpin", "alice"]).await;
    eventually("alice is served", async || {
        gateway.ping(&token).await.verdict() == SERVED
    })
    .await;
}

#[tokio::test]
async fn check_creates_no_graph_and_names_what_is_wrong() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&config(&upstream, r#"["seats"]"#));
    folder.mint("alice").await;
    assert_eq!(folder.run(&["check"]).await.status, Some(0));
    assert!(!folder.path("graph.sqlite").exists());

    folder.write("graph.sqlite", "my notes\n");
    for command in ["check", "serve"] {
        let output = folder.run(&[command]).await;
        assert_eq!(output.status, Some(2));
        assert!(
            output
                .stderr
                .contains("seatgate.toml:10: graph.sqlite is not an identity graph"),
            "{output:?}"
        );
    }
    assert_eq!(folder.read("graph.sqlite"), "my notes\n");

    std::fs::remove_file(folder.path("graph.sqlite")).unwrap();
    folder.configure(&config(&upstream, r#"["seat-token"]"#));
    let output = folder.run(&["check"]).await;
    assert_eq!(output.status, Some(2));
    assert!(
        output
            .stderr
            .contains("seatgate.toml:11: there is no source \"seat-token\""),
        "{output:?}"
    );
}
