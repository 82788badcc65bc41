use super::*;
use crate::support::{ended, eventually, http, output};

#[tokio::test]
async fn unpin_takes_effect_on_a_running_gateway_with_or_without_a_graph() {
    let graph = "[graph]\nauto_provision = [\"oidc\"]";
    for (top, tables) in [
        ("", ""),
        ("", graph),
        (r#"user_pins = "apart.sqlite""#, graph),
    ] {
        let site = Site::new().await;
        let gateway = site.configure(top, "", tables).serve().await;
        assert_eq!(site.enter(&gateway, "1", "alice").await, "alice");
        assert_eq!(site.enter(&gateway, "2", "alice").await, TAKEN);

        site.identity(&["unpin", "alice"]).await;
        eventually("the heir is served", async || {
            site.enter(&gateway, "2", "alice").await == "alice"
        })
        .await;
        eventually("the first is refused", async || {
            site.enter(&gateway, "1", "alice").await == TAKEN
        })
        .await;
        assert_eq!(
            site.folder
                .run(&["identity", "unpin", "nobody"])
                .await
                .status,
            Some(2)
        );
    }
}

#[tokio::test]
async fn giving_an_id_to_another_account_ends_the_streams_of_its_holder() {
    let site = Site::new().await;
    let gateway = site.configure("", "", "").serve().await;
    let listen = http()
        .get(gateway.mcp())
        .header("accept", "text/event-stream");
    let stream = listen
        .bearer_auth(site.token("1", "alice"))
        .send()
        .await
        .unwrap();
    let heir = json!([{"name": "alice", "issuer": site.issuer.url(), "subject": "2"}]);
    site.folder
        .write("pins.json", format!("\u{feff}{heir}\r\n"));
    site.identity(&["pin", "pins.json"]).await;
    assert_eq!(ended(stream).await, "data: open\n\n");
    assert_eq!(site.enter(&gateway, "2", "alice").await, "alice");
}

#[tokio::test]
async fn a_new_issuer_gets_no_id_until_the_operator_moves_or_frees_the_pins() {
    for (tables, is_moved) in [
        ("", true),
        ("", false),
        ("[graph]\nauto_provision = [\"oidc\"]", true),
    ] {
        let mut site = Site::new().await;
        assert_eq!(
            site.enter(&site.configure("", "", tables).serve().await, "1", "alice")
                .await,
            "alice"
        );
        let old = std::mem::replace(&mut site.issuer, Issuer::start().await);
        let gateway = site.configure("", "", tables).serve().await;
        assert_eq!(site.enter(&gateway, "1", "alice").await, TAKEN);

        if is_moved {
            let moved = site
                .identity(&["pins", "--json"])
                .await
                .replace(old.url(), site.issuer.url());
            let done = output(&mut site.folder.command(&["identity", "pin", "-"]), &moved).await;
            assert_eq!(done.status, Some(0), "{done:?}");
            assert_eq!(site.enter(&gateway, "2", "alice").await, TAKEN);
        } else {
            site.identity(&["unpin", "--issuer", old.url()]).await;
        }
        eventually("alice is served", async || {
            site.enter(&gateway, "1", "alice").await == "alice"
        })
        .await;
        assert_eq!(site.accounts().await.len(), 1);
    }
}

#[tokio::test]
async fn check_explain_and_doctor_report_and_write_nothing() {
    let site = Site::new().await;
    let folder = site.configure("", "", "");
    let explain = async |subject, name| {
        output(
            &mut folder.command(&["explain"]),
            &site.token(subject, name),
        )
        .await
    };
    assert_eq!(folder.run(&["check"]).await.status, Some(0));
    assert!(
        explain("2", "alice")
            .await
            .stdout
            .contains("a real request would record it")
    );
    assert!(
        folder
            .run(&["doctor"])
            .await
            .stdout
            .contains("pins.sqlite; accounts: 0")
    );
    assert_eq!(
        folder.run(&["identity", "unpin", "alice"]).await.status,
        Some(2)
    );
    assert_eq!(folder.path("").read_dir().unwrap().count(), 1);

    assert_eq!(
        site.enter(&folder.serve().await, "1", "alice").await,
        "alice"
    );
    let before = std::fs::read(folder.path("pins.sqlite")).unwrap();
    let refused = explain("2", "alice").await.stdout;
    assert!(
        refused.contains("refused  pin") && refused.contains("identity unpin"),
        "{refused}"
    );
    assert!(explain("1", "alicia").await.stdout.contains("as \"alice\""));
    assert!(
        folder
            .run(&["doctor"])
            .await
            .stdout
            .contains("pins.sqlite; accounts: 1")
    );
    assert_eq!(std::fs::read(folder.path("pins.sqlite")).unwrap(), before);
}

#[tokio::test]
async fn a_place_that_cannot_keep_pins_stops_the_start_with_the_fix() {
    let site = Site::new().await;
    for (place, fix) in [
        ("seatgate.toml/pins.sqlite", "a writable volume"),
        ("seatgate.toml", "not a file of user pins"),
        ("false", r#""redis" or "off""#),
        ("redis", "add [redis]"),
        ("graph", "add [graph]"),
    ] {
        let output = site
            .configure(&format!("user_pins = {place:?}"), "", "")
            .run(&["serve"])
            .await;
        assert!(
            output.status == Some(2) && output.stderr.contains(fix),
            "{output:?}"
        );
    }
    let mut in_image = site.configure("", "", "").command(&["serve"]);
    let unmounted = output(
        in_image.env("SEATGATE_STATE_VOLUME", site.folder.path("state")),
        "",
    )
    .await;
    assert!(
        unmounted.status == Some(2) && unmounted.stderr.contains("mount a volume"),
        "{unmounted:?}"
    );
}

#[tokio::test]
async fn adding_a_graph_does_not_silently_free_every_name() {
    let site = Site::new().await;
    assert_eq!(
        site.enter(&site.configure("", "", "").serve().await, "1", "alice")
            .await,
        "alice"
    );
    site.folder
        .write("pins.json", site.identity(&["pins", "--json"]).await);
    let output = site.configure("", "", "[graph]").run(&["serve"]).await;
    assert!(
        output.status == Some(2) && output.stderr.contains("without its pins"),
        "{output:?}"
    );

    let folder = site.configure(r#"user_pins = "graph""#, "", "[graph]");
    site.identity(&["pin", "pins.json"]).await;
    assert_eq!(site.enter(&folder.serve().await, "2", "alice").await, TAKEN);
}

#[tokio::test]
async fn the_drop_in_keeps_pins_in_its_folder_or_where_a_variable_says() {
    for (variable, file) in [("", "pins.sqlite"), ("state/users.db", "state/users.db")] {
        let folder = Folder::new();
        let upstream = Upstream::start().await;
        let mut command = folder.command(&["serve"]);
        command.envs([
            ("SEATGATE_UPSTREAM", &*upstream.url()),
            ("SEATGATE_LISTEN", "127.0.0.1:0"),
            ("SEATGATE_USER_PINS", variable),
            ("NEO_AUTH_MODE", "gitlab-pat"),
            ("NEO_AUTH_GITLAB_API_BASE_URL", &upstream.url()),
        ]);
        folder.start(&mut command).await;
        assert!(folder.path(file).exists());
    }
}
