//! The store, the commands and the records.

use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;

#[tokio::test]
async fn grants_and_clients_outlive_a_kill_and_the_store_holds_no_token_and_nothing_of_a_stranger()
{
    let mut site = Site::start("", "", "").await;
    let folder = site.gateway.folder.clone();
    let stored = || {
        ["grants.sqlite", "grants.sqlite-wal"]
            .map(|name| std::fs::read(folder.path(name)).unwrap())
            .concat()
    };
    let before = stored();
    site.register(json!({"redirect_uris": [REDIRECT]})).await;
    site.allow(&mut Browser::default(), &[]).await;
    assert!(stored() == before);

    let [access, refresh] = site.sign_in(&[]).await;
    site.gateway.child.kill().await.unwrap();
    let written = String::from_utf8_lossy(&stored()).into_owned() + &site.gateway.log();
    let providers = site.provider.state().issued[0].clone();
    assert!(
        written.contains("id-alice")
            && [&access, &refresh, &providers]
                .iter()
                .all(|token| !written.contains(&token[40..]))
    );
    site.gateway = folder.serve().await;
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
    assert_eq!(site.refresh(&refresh, &[]).await.status, 200);
}

#[tokio::test]
async fn an_operator_lists_explains_and_revokes_and_all_of_it_is_audited_and_counted() {
    let site = Site::start("", "", "").await;
    let (folder, [_, refresh]) = (&site.gateway.folder, site.sign_in(&[]).await);
    let [access, _] = site.refresh(&refresh, &[]).await.pair();
    let listed = folder.run(&["grant", "list"]).await.stdout;
    assert!(
        listed.contains("alice") && listed.contains("Notes"),
        "{listed}"
    );
    let explained = output(&mut folder.command(&["explain"]), &access).await;
    assert!(
        explained.status == Some(0) && explained.stdout.contains("alice"),
        "{explained:?}"
    );

    let stream = http()
        .get(site.gateway.mcp())
        .bearer_auth(&access)
        .send()
        .await
        .unwrap();
    assert_eq!(
        folder
            .run(&["grant", "revoke", "--user", "bob"])
            .await
            .status,
        Some(1)
    );
    assert_eq!(
        folder
            .run(&["grant", "revoke", "--user", "alice"])
            .await
            .status,
        Some(0)
    );
    ended(stream).await;
    assert_eq!(site.refusal(&access).await, "revoked-token");
    for event in ["sign-in", "refresh", "revocation"] {
        eventually(event, async || {
            folder
                .read("audit.log")
                .contains(&format!(r#""event":"{event}""#))
        })
        .await;
    }
    let admin = site.gateway.event("listening").await["admin"]
        .as_str()
        .unwrap()
        .to_owned();
    let metrics = send(http().get(format!("http://{admin}/metrics")))
        .await
        .text;
    assert!(
        metrics.lines().any(|line| line
            .starts_with("seatgate_grant_events_total{event=\"refresh\"")
            && line.ends_with(" 1")),
        "{metrics}"
    );
}

#[tokio::test]
async fn grants_and_clients_outlast_a_rotation_of_the_secret() {
    let mut site = Site::start("", "", "").await;
    let ([access, refresh], folder) = (site.sign_in(&[]).await, site.gateway.folder.clone());
    folder.write("new.secret", "a-new-secret-of-at-least-thirty-two-bytes");
    let keys = "secret_file = 'new.secret'\nprevious_secret_file = 'seatgate.secret'";
    folder.write(
        "seatgate.toml",
        format!("{keys}\n{}", folder.read("seatgate.toml")),
    );
    site.gateway = folder.serve().await;
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
    let [access, _] = site.refresh(&refresh, &[]).await.pair();
    folder.write(
        "seatgate.toml",
        folder.read("seatgate.toml").replace("previous_", "# "),
    );
    site.gateway = folder.serve().await;
    assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_secret_that_is_replaced_outright_ends_the_tokens_in_use() {
    let site = Site::start("", "", "").await;
    let ([access, _], folder) = (site.sign_in(&[]).await, &site.gateway.folder);
    let stream = http()
        .get(site.gateway.mcp())
        .bearer_auth(&access)
        .send()
        .await
        .unwrap();
    folder.write("new.secret", "a-new-secret-of-at-least-thirty-two-bytes");
    folder.write(
        "seatgate.toml",
        format!(
            "secret_file = 'new.secret'\n{}",
            folder.read("seatgate.toml")
        ),
    );
    ended(stream).await;
    assert_eq!(site.refusal(&access).await, "invalid-token");
}

#[tokio::test]
async fn a_restore_brings_back_lost_grants_and_none_that_was_revoked_or_renewed_since() {
    let mut site = Site::start("", "", "").await;
    let folder = site.gateway.folder.clone();
    let [kept, revoked, renewed] = [
        site.sign_in(&[]).await,
        site.sign_in(&[]).await,
        site.sign_in(&[]).await,
    ];
    assert_eq!(folder.run(&["backup", "saved"]).await.status, Some(0));
    site.post("/oauth/revoke", &[("token", &revoked[1])], &[])
        .await;
    site.refresh(&renewed[1], &[]).await.pair();
    eventually("it is recorded", async || {
        folder.read("audit.log").contains(r#""event":"refresh""#)
    })
    .await;
    assert!(
        folder
            .run(&["restore", "saved"])
            .await
            .stdout
            .contains("grants: 0 restored")
    );

    site.gateway.child.kill().await.unwrap();
    for end in ["", "-wal", "-shm"] {
        std::fs::remove_file(folder.path(&format!("grants.sqlite{end}"))).unwrap();
    }
    site.gateway = folder.serve().await;
    assert_eq!(site.refusal(&kept[0]).await, "revoked-token");
    assert!(
        folder
            .run(&["restore", "saved"])
            .await
            .stdout
            .contains("grants: 1 restored")
    );
    eventually("it is back", async || {
        site.gateway.ping(&kept[0]).await.verdict() == SERVED
    })
    .await;
    assert_eq!(
        [
            site.refusal(&revoked[0]).await,
            site.refusal(&renewed[0]).await
        ],
        ["revoked-token"; 2]
    );
}

#[tokio::test]
async fn doctor_tries_the_application_and_prints_its_redirect_uri() {
    let site = Site::start("", "", "").await;
    // So that doctor calls nothing but loopback.
    let folder = Folder::new();
    folder.write(
        "seatgate.toml",
        site.gateway
            .folder
            .read("seatgate.toml")
            .replace(PUBLIC, &site.gateway.url),
    );
    for (secret, status) in [("hush", "ok"), ("wrong", "failed")] {
        folder.write("client.secret", secret);
        let report = folder.run(&["doctor"]).await.stdout;
        let line = report
            .lines()
            .find(|line| line.contains(", sign-in:"))
            .unwrap();
        assert!(
            line.starts_with(status) && line.contains(&site.url("/oauth/callback")),
            "{report}"
        );
        assert!(!report.contains("does not advertise PKCE"), "{report}");
    }
}

#[tokio::test]
async fn login_needs_no_client_id_and_logout_revokes() {
    let mut site = Site::start("", "", "").await;
    let browser = &mut Browser::default();
    let folder = site.gateway.folder.clone();
    folder.write(
        "seatgate.toml",
        folder
            .read("seatgate.toml")
            .replace("public_url", "# public_url"),
    );
    site.gateway = folder.serve().await;
    let mut login = folder
        .command(&["login", &site.gateway.mcp(), "--no-browser"])
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(login.stderr.take().unwrap()).lines();
    let mut line = String::new();
    while !line.contains("/oauth/authorize?") {
        line = lines.next_line().await.unwrap().unwrap();
    }
    let page = browser.send(http().get(line.trim())).await;
    let callback = site
        .callback(&browser.send(site.decision(&page, "allow")).await)
        .await;
    send(http().get(site.arrive(browser, &callback).await.header("location"))).await;
    assert!(login.wait().await.unwrap().success());
    assert!(
        folder
            .run(&["grant", "list"])
            .await
            .stdout
            .contains("alice")
    );
    assert_eq!(
        folder.run(&["logout", &site.gateway.mcp()]).await.status,
        Some(0)
    );
    assert!(
        !folder
            .run(&["grant", "list"])
            .await
            .stdout
            .contains("alice")
    );
}

#[tokio::test]
async fn settings_that_cannot_be_safe_are_refused_with_the_fix() {
    let issuer = "[[route]]\npath = '/mcp'\nupstream = 'http://127.0.0.1:1/'\n[[oidc]]\nissuer = 'https://auth.example.com'";
    for (top, keys, text) in [
        ("public_url = 'http://mcp.example.com'", "", "https"),
        (
            "",
            "allow_redirects = ['https://*.example.com/']",
            "wildcard",
        ),
        ("", "store = 'redis'", "secret_file"),
        ("", "source = 'gitlab'", "one of"),
        ("", "scopes = ['profile']", "openid"),
    ] {
        let done = Folder::with_config(&format!(
            "{top}\n{issuer}\n[sign_in]\nclient_id = 'a'\n{keys}"
        ))
        .run(&["check"])
        .await;
        assert!(
            done.status == Some(2) && done.stderr.contains(text),
            "{keys}: {done:?}"
        );
    }
}
