//! `backup`, `restore`, and rotating the secret.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::sign_in::Site;

const GRAPH: &str = "[graph]\nauto_provision = ['oidc']";

/// With a backup in `saved` of alice, bob and three seats, after which bob, `ci` and the token of `leaky` were withdrawn.
async fn week_after_a_backup() -> (Team, [String; 2]) {
    let team = Team::start(GRAPH).await;
    let seats = [
        team.folder.mint("leaky").await,
        team.folder.mint("kept").await,
    ];
    for user in ["alice", "bob"] {
        assert_eq!(
            team.gateway.ping(&team.token(user, &[])).await.verdict(),
            SERVED
        );
    }
    for line in [
        "backup saved",
        "user block bob",
        "seat revoke ci",
        "seat rotate leaky",
    ] {
        team.run(line).await;
    }
    (team, seats)
}

impl Team {
    async fn has_revived_nothing(&self, [leaky, kept]: &[String; 2]) {
        for token in [
            kept,
            &self.token("alice", &[]),
            self.folder.read("tokens/leaky.token").trim(),
        ] {
            eventually("it is served", async || {
                self.gateway.ping(token).await.verdict() == SERVED
            })
            .await;
        }
        self.refuses(&self.token("bob", &[]), "user-blocked").await;
        self.refuses(&self.ci, "revoked-token").await;
        self.refuses(leaky, "stale-generation").await;
    }

    pub(super) async fn lose(&mut self, keep: &[&str]) {
        self.gateway.child.kill().await.unwrap();
        for entry in std::fs::read_dir(self.folder.path(""))
            .unwrap()
            .map(Result::unwrap)
        {
            if !keep.iter().any(|name| entry.file_name() == *name) {
                std::fs::remove_file(entry.path())
                    .or_else(|_| std::fs::remove_dir_all(entry.path()))
                    .unwrap();
            }
        }
    }
}

#[tokio::test]
async fn a_restore_over_running_stores_revives_nothing() {
    let (team, seats) = week_after_a_backup().await;
    std::fs::remove_file(team.folder.path("audit.jsonl")).unwrap();
    std::fs::remove_file(team.folder.path("tokens/kept.token")).unwrap();
    team.run("restore saved").await;
    team.has_revived_nothing(&seats).await;
    assert_eq!(team.folder.read("tokens/kept.token").trim(), seats[1]);
    assert_eq!(
        team.folder
            .path("saved")
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777,
        0o600
    );
}

#[tokio::test]
async fn after_a_total_loss_all_comes_back_but_what_the_trail_shows_as_withdrawn() {
    let (mut team, seats) = week_after_a_backup().await;
    let secret = team.folder.read("seatgate.secret");
    let nodes = team.run("identity list").await;
    team.lose(&["seatgate.toml", "saved", "audit.jsonl"]).await;
    assert_eq!(team.attempt("restore saved").await.stderr, "");
    assert!(nodes.contains("@alice") && team.run("identity list").await == nodes);
    assert_eq!(team.folder.read("seatgate.secret"), secret);
    team.gateway = team.folder.serve().await;
    let impostor = team.issuer.token_with(
        "id-mallory",
        AUDIENCE,
        json!({"preferred_username": "alice"}),
    );
    team.refuses(&impostor, "identity-collision").await;
    team.has_revived_nothing(&seats).await;
    let graph = ["graph.sqlite", "graph.sqlite-wal"]
        .map(|name| std::fs::read(team.folder.path(name)).unwrap_or_default());
    assert!(!String::from_utf8_lossy(&graph.concat()).contains(secret.trim()));
    assert!(!team.run("check").await.contains("warning"));
}

#[tokio::test]
async fn without_a_trail_a_restore_says_what_it_cannot_know_and_takes_the_trail_later() {
    let (mut team, seats) = week_after_a_backup().await;
    std::fs::rename(
        team.folder.path("audit.jsonl"),
        team.folder.path("shipped.1"),
    )
    .unwrap();
    team.lose(&["seatgate.toml", "saved", "shipped.1"]).await;
    team.folder.write("shipped", "");
    assert!(
        team.attempt("backup saved")
            .await
            .stderr
            .contains("is empty now")
    );
    team.run("backup later").await;
    assert_eq!(
        team.attempt("restore saved --audit seatgate.toml")
            .await
            .status,
        Some(1)
    );
    assert!(
        team.attempt("restore saved")
            .await
            .stderr
            .contains("no audit trail covers")
    );
    team.gateway = team.folder.serve().await;
    team.run("restore saved --audit shipped").await;
    team.has_revived_nothing(&seats).await;
}

#[tokio::test]
async fn without_a_trail_a_restore_warns_whichever_store_was_lost() {
    for lost in ["blocks.json", "registry.json", "graph.sqlite"] {
        let (mut team, _) = week_after_a_backup().await;
        team.gateway.child.kill().await.unwrap();
        for name in ["audit.jsonl", lost] {
            std::fs::remove_file(team.folder.path(name)).unwrap();
        }
        let restored = team.attempt("restore saved").await;
        assert_eq!(restored.status, Some(0), "{lost}: {restored:?}");
        assert!(
            restored.stderr.contains("no audit trail covers"),
            "{lost}: {restored:?}"
        );
    }
}

#[tokio::test]
async fn a_damaged_grant_in_a_backup_does_not_stop_the_rest_from_being_restored() {
    let mut site = Site::start("", "", "").await;
    let folder = site.gateway.folder.clone();
    let [access, _] = site.sign_in(&[]).await;
    let secret = folder.read("seatgate.secret");
    assert_eq!(folder.run(&["backup", "saved"]).await.status, Some(0));
    let damage = r#"UPDATE SeatgateBackup SET manifest = replace(manifest, '"grants":["', '"grants":["{","')"#;
    let backup = rusqlite::Connection::open(folder.path("saved")).unwrap();
    backup.execute(damage, []).unwrap();
    site.gateway.child.kill().await.unwrap();
    for name in ["grants.sqlite", "grants.sqlite-wal", "seatgate.secret"] {
        std::fs::remove_file(folder.path(name)).unwrap();
    }

    let restored = folder.run(&["restore", "saved"]).await;
    assert_eq!(restored.status, Some(0), "{restored:?}");
    assert!(restored.stderr.contains("1 in the backup are damaged"));
    assert_eq!(folder.read("seatgate.secret"), secret);
    site.gateway = folder.serve().await;
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_self_made_secret_is_in_the_backup_also_as_the_previous_one() {
    let mut team = Team::start("").await;
    let secret = team.folder.read("seatgate.secret");
    team.folder
        .write("new.secret", "a-new-secret-of-at-least-thirty-two-bytes");
    let keys = "secret_file = 'new.secret'\nprevious_secret_file = 'seatgate.secret'";
    team.reload(keys, "").await;
    team.run("backup saved").await;
    let backup = std::fs::read(team.folder.path("saved")).unwrap();
    assert!(!String::from_utf8_lossy(&backup).contains("a-new-secret"));

    team.lose(&["seatgate.toml", "saved", "new.secret"]).await;
    team.run("restore saved").await;
    assert_eq!(team.folder.read("seatgate.secret"), secret);
    team.gateway = team.folder.serve().await;
    assert_eq!(team.gateway.ping(&team.ci).await.verdict(), SERVED);
}

#[tokio::test]
async fn what_is_no_whole_backup_changes_nothing_and_is_not_overwritten() {
    let team = Team::start("").await;
    team.run("backup saved").await;
    let bytes = std::fs::read(team.folder.path("saved")).unwrap();
    let registry = team.folder.read("registry.json");
    team.folder.write("cut", &bytes[..bytes.len() / 2]);
    for line in [
        "restore cut",
        "restore registry.json",
        "restore missing",
        "backup registry.json",
    ] {
        assert_eq!(team.attempt(line).await.status, Some(1), "{line}");
    }
    assert_eq!(team.folder.read("registry.json"), registry);
}

#[tokio::test]
async fn a_backup_of_format_1_opens_whole() {
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&format!(
        "user_pins = 'pins.sqlite'\n[seats]\n{}",
        upstream.route()
    ));
    rusqlite::Connection::open(folder.path("saved"))
        .unwrap()
        .execute_batch(include_str!("fixtures/backup-1.sql"))
        .unwrap();
    assert_eq!(folder.run(&["restore", "saved"]).await.status, Some(0));
    assert_eq!(
        folder
            .serve()
            .await
            .ping(folder.read("tokens/ci.token").trim())
            .await
            .verdict(),
        SERVED
    );
    let users = folder.run(&["user", "list", "--blocked"]).await.stdout;
    assert!(
        users.contains("gone") && users.contains("revoked"),
        "{users}"
    );
    assert!(
        folder
            .run(&["identity", "pins"])
            .await
            .stdout
            .contains("\"ci\"")
            && folder.path("seatgate.secret").exists()
    );
}

#[tokio::test]
async fn what_a_connection_remembers_serves_no_other_caller_and_outlasts_no_change() {
    let team = Team::start("").await;
    let one_connection = client().pool_max_idle_per_host(1).build().unwrap();
    let alice = team.token("alice", &[]);
    let session = team
        .gateway
        .call(&alice, rpc("initialize", json!({})))
        .await
        .header("mcp-session-id")
        .to_owned();
    let status = async |token: &str| {
        let before = team.upstream.count();
        let request = one_connection.post(team.gateway.mcp()).bearer_auth(token);
        let status = send(
            request
                .header("mcp-session-id", &session)
                .json(&rpc("ping", json!({}))),
        )
        .await
        .status;
        assert_eq!(team.upstream.count() - before, usize::from(status == 200));
        status
    };
    assert_eq!(
        [
            status(&alice).await,
            status(&team.ci).await,
            status(&alice).await
        ],
        [200, 404, 200]
    );
    team.folder
        .write("new.secret", "a-new-secret-of-at-least-thirty-two-bytes");
    team.reload("secret_file = 'new.secret'", "").await;
    assert_eq!(status(&alice).await, 404);
    team.run("user block alice").await;
    eventually("she is out", async || status(&alice).await == 403).await;
}

#[tokio::test]
async fn sessions_and_assertion_keys_outlast_a_rotation_of_the_secret_and_end_with_the_previous_one()
 {
    let team = Team::start("assertion = true").await;
    let initialize = async || {
        team.gateway
            .call(&team.ci, rpc("initialize", json!({})))
            .await
            .header("mcp-session-id")
            .to_owned()
    };
    let status = async |session: &str| {
        send(
            post(&team.gateway.mcp(), rpc("ping", json!({})))
                .bearer_auth(&team.ci)
                .header("mcp-session-id", session),
        )
        .await
        .status
    };
    let keys = async || {
        send(http().get(format!(
            "{}/.well-known/seatgate/jwks.json",
            team.gateway.url
        )))
        .await
        .json()["keys"]
            .take()
    };
    let old = initialize().await;
    let old_key = keys().await[0].take();
    team.folder.write(
        "new.secret",
        "a-new-secret-of-at-least-thirty-two-bytes\r\n",
    );
    team.reload(
        "secret_file = 'new.secret'\nprevious_secret_file = 'seatgate.secret'",
        "assertion = true",
    )
    .await;
    let new = initialize().await;
    let both = keys().await;
    assert!(status(&old).await == 200 && both[0] != old_key && both[1] == old_key);
    team.reload("secret_file = 'new.secret'", "assertion = true")
        .await;
    assert_eq!((status(&old).await, status(&new).await), (404, 200));
}
