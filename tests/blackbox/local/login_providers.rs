//! `login` and its renewal, at providers that read the standards their own way.

use serde_json::json;

use super::login::sign_in_with;
use super::peer::{Peer, request};
use super::provider::{Form, Provider};
use crate::support::Folder;

/// Signs in, and has `connect` renew the login. Returns the authorization, code and renewal requests.
async fn sign_in_and_renew(provider: &Provider, folder: &Folder, flags: &[&str]) -> [Form; 3] {
    let (done, asked) = sign_in_with(provider, folder, &[("code", "c")], flags).await;
    assert_eq!(done.status, Some(0), "{done:?}");
    let stored = folder.read(&provider.login_file());
    assert!(stored.contains("\"expires_at\": \"2"), "{stored}");
    folder.write(
        &provider.login_file(),
        stored.replace("access-1", "expired"),
    );
    let mut peer = Peer::start(&mut folder.command(&["connect", &provider.server.url()]));
    assert_eq!(
        peer.ask(request(1, "ping", json!({}))).await["result"],
        json!({})
    );
    let forms = provider.state().forms.clone();
    [asked, forms[0].clone(), forms[1].clone()]
}

#[tokio::test]
async fn entra_gets_no_consent_prompt_and_renews_by_scope_without_a_resource() {
    let provider = Provider::start().await;
    provider.state().discovery["cloud_instance_name"] = "microsoftonline.com".into();
    let [asked, exchange, renewal] =
        sign_in_and_renew(&provider, &Folder::new(), &["--redirect-host", "localhost"]).await;
    assert!(
        !asked.contains_key("prompt") && asked["redirect_uri"].starts_with("http://localhost:")
    );
    assert!(
        [&asked, &exchange, &renewal]
            .iter()
            .all(|form| !form.contains_key("resource"))
    );
    assert_eq!(renewal["scope"], "openid offline_access mcp:tools");
}

#[tokio::test]
async fn what_is_not_used_of_a_token_reply_can_be_anything() {
    let provider = Provider::start().await;
    // The ID token's `updated_at` is a date.
    let id_token = "eyJhbGciOiJSUzI1NiJ9.eyJ1cGRhdGVkX2F0IjoiMjAyNi0wMS0wMVQwMDowMDowMFoifQ.AA";
    provider.state().granted =
        json!({"expires_in": "3599", "id_token": id_token, "scope": ["a"], "token_type": null});
    let [asked, _, renewal] = sign_in_and_renew(&provider, &Folder::new(), &[]).await;
    assert_eq!(
        (asked["prompt"].as_str(), renewal.get("scope")),
        ("consent", None)
    );
    assert_eq!(renewal["resource"], provider.server.url());
}

#[tokio::test]
async fn google_gets_the_clients_secret_and_the_gateway_its_id_token() {
    let provider = Provider::start().await;
    let folder = Folder::new();
    provider.state().granted = json!({"access_token": "ya29.opaque", "id_token": "access-N"});
    folder.write("google.secret", "GOCSPX-1\r\n");
    let flags = [
        "--id-token",
        "--client-secret-file",
        "google.secret",
        "--resource",
        "",
    ];
    let [asked, exchange, renewal] = sign_in_and_renew(&provider, &folder, &flags).await;
    assert_eq!(
        [&exchange["client_secret"], &renewal["client_secret"]],
        ["GOCSPX-1"; 2]
    );
    assert!(
        [&asked, &exchange, &renewal]
            .iter()
            .all(|form| !form.contains_key("resource"))
    );
    assert!(!asked.contains_key("client_secret"));
}
