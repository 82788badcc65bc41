use futures_util::future::join_all;
use serde_json::{Value, json};

use super::peer::{Peer, error_text, request};
use super::provider::Provider;
use crate::support::Folder;

const FUTURE: &str = "2999-01-01T00:00:00Z";

/// A login as the first release wrote it, whose token has expired, with `changes`.
async fn stored(changes: Value) -> (Provider, Folder) {
    let provider = Provider::start().await;
    let folder = Folder::new();
    let text = include_str!("fixtures/login-v1.json")
        .replace("https://mcp.example.com/mcp", &provider.server.url())
        .replace("https://auth.example.com", &provider.issuer);
    let mut login: Value = serde_json::from_str(&text).unwrap();
    login
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    folder.write(&provider.login_file(), login.to_string());
    (provider, folder)
}

async fn ping(provider: &Provider, folder: &Folder) -> Value {
    Peer::start(&mut folder.command(&["connect", &provider.server.url()]))
        .ask(request(1, "ping", json!({})))
        .await
}

#[tokio::test]
async fn processes_that_share_an_expired_login_renew_it_once() {
    let (provider, folder) = stored(json!({"later": [1]})).await;
    for reply in join_all((0..8).map(|_| ping(&provider, &folder))).await {
        assert_eq!(reply["result"], json!({}), "{reply}");
    }
    let forms = provider.state().forms.clone();
    assert_eq!(
        (
            forms.len(),
            &forms[0]["resource"],
            forms[0]["client_id"].as_str()
        ),
        (1, &provider.server.url(), "cli")
    );
    let login: Value = serde_json::from_str(&folder.read(&provider.login_file())).unwrap();
    assert_eq!(
        (&login["refresh_token"], &login["later"]),
        (&json!("refresh-1"), &json!([1]))
    );
}

#[tokio::test]
async fn a_token_that_is_refused_before_its_time_is_renewed() {
    let (provider, folder) =
        stored(json!({"access_token": "withdrawn", "renew_at": FUTURE, "expires_at": FUTURE}))
            .await;
    assert_eq!(ping(&provider, &folder).await["result"], json!({}));
    assert_eq!(provider.state().forms.len(), 1);
}

#[tokio::test]
async fn a_token_that_is_still_good_outlives_the_providers_outage() {
    let (provider, folder) = stored(json!({"expires_at": FUTURE})).await;
    provider.state().down = true;
    let mut peer = Peer::start(&mut folder.command(&["connect", &provider.server.url()]));
    assert_eq!(
        peer.ask(request(1, "ping", json!({}))).await["result"],
        json!({})
    );
    peer.end().await;
    assert_eq!(provider.state().forms.len(), 1);
}

#[tokio::test]
async fn calls_are_answered_while_a_renewal_hangs() {
    let (asked, mut requests) = tokio::sync::mpsc::channel(8);
    let silent = crate::support::serve_with("http", move |socket| {
        asked.try_send(socket).unwrap();
        async {}
    });
    let silent = silent.await;
    let (provider, folder) =
        stored(json!({"expires_at": FUTURE, "token_endpoint": silent.url})).await;
    let mut peer = Peer::start(&mut folder.command(&["connect", &provider.server.url()]));
    for id in 1..=5 {
        assert_eq!(
            peer.ask(request(id, "ping", json!({}))).await["result"],
            json!({})
        );
    }
    let _renewal = requests.recv().await;
    assert!(requests.is_empty());
}

#[tokio::test]
async fn a_refresh_token_is_spent_once_where_its_successor_cannot_be_written() {
    let (provider, folder) = stored(json!({})).await;
    let ours = folder.command(&["connect", &provider.server.url()]);
    let mut shell = tokio::process::Command::new("/bin/sh");
    // As on a full disk, every write to a file fails.
    shell
        .args(["-c", r#"trap '' XFSZ; ulimit -f 0; exec "$0" "$@""#])
        .arg(ours.as_std().get_program());
    let pipe = std::process::Stdio::piped;
    shell
        .args(ours.as_std().get_args())
        .env("HOME", folder.path(""))
        .stdin(pipe())
        .stdout(pipe())
        .stderr(pipe());
    let mut peer = Peer::start(&mut shell);
    for id in 1..=3 {
        assert_eq!(
            peer.ask(request(id, "ping", json!({}))).await["result"],
            json!({})
        );
    }
    assert!(peer.end().await.stderr.contains("seatgate login"));
    assert!(provider.state().forms.len() == 1 && !provider.login_path(&folder).exists());
}

#[tokio::test]
async fn a_login_that_cannot_be_renewed_is_kept_and_the_error_names_the_command() {
    let (provider, folder) = stored(json!({"refresh_token": "ended"})).await;
    let before = folder.read(&provider.login_file());
    let reply = ping(&provider, &folder).await;
    let command = format!("seatgate login {} --client-id cli", provider.server.url());
    assert!(
        error_text(&reply).contains("invalid_grant") && error_text(&reply).contains(&command),
        "{reply}"
    );
    assert_eq!(folder.read(&provider.login_file()), before);
}

#[tokio::test]
async fn a_file_that_cannot_be_used_is_named_and_not_quoted() {
    for (changes, text) in [
        (json!({"version": 2}), "later release"),
        (json!({"renew_at": "access-0"}), "not a stored login"),
        (
            json!({"token_endpoint": "http://auth.invalid/token"}),
            "not a stored login",
        ),
        (json!({"url": "https://other.invalid/mcp"}), "another URL"),
    ] {
        let (provider, folder) = stored(changes).await;
        let done = folder.run(&["connect", &provider.server.url()]).await;
        assert!(
            done.status == Some(2)
                && done.stderr.contains(text)
                && !done.stderr.contains("access-0"),
            "{done:?}"
        );
    }
}
