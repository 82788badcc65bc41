//! Messages that lead a newcomer to the fix: unknown keys, files, claims, and the order of `doctor`.

use serde_json::json;

use crate::gateway::{SEATS, route_to};
use crate::support::*;

/// Returns the error for a configuration with `top` above its route, and `rest` in it.
async fn error_of(folder: &Folder, top: &str, rest: &str) -> String {
    let route = route_to("https://127.0.0.1:1/mcp");
    folder.configure(&format!("{top}\n{route}{rest}\n{SEATS}"));
    let output = folder.run(&["check", "--offline"]).await;
    assert_eq!(output.status, Some(2), "{output:?}");
    output.stderr
}

#[tokio::test]
async fn an_unknown_key_leads_to_ours() {
    let folder = Folder::new();
    for (top, rest, advice) in [
        ("publicUrl = 'a'", "", "did you mean `public_url`?"),
        (
            "",
            "upsteam_socket = 'a'",
            "did you mean `upstream_socket`?",
        ),
        ("", "upstream_bearer = 'hunter2'", "`upstream_bearer_file`"),
        (
            "",
            "profile = 'knowledgebase'",
            "did you mean `knowledge-base`?",
        ),
        ("", "args = ['-y']", "put the arguments into `command`"),
        ("", "env = { A = 'hunter2' }", "`env` under [route.process]"),
        ("", "url = 'a'", "the server's URL is `upstream`"),
        ("", "command = 'npx -y a'", "the program and each argument"),
        ("", "process.args = []", "`command`, in [[route]]"),
        ("", "network = 'none'", "belongs under [route.process]"),
        ("", "state = 'a'", "above the first table"),
        ("[mcpServers.a]", "", "`seatgate import FILE`"),
        ("", "name = 'a'", "its `title`"),
        ("", "type = 'stdio'", "`command` or `upstream`"),
        (r#"{"mcpServers": {}}"#, "", "looks like JSON"),
        ("", "upstream_token = 'hunter2'", "expected a table"),
        ("redis = 'redis://:hunter2@db'", "", "expected a table"),
        ("", "process.env = 'A=hunter2'", "expected a table"),
        ("", "command = 'a -p hunter2'", "each argument"),
        ("zzzzzz = 1", "", "expected one of `listen`"),
    ] {
        let error = error_of(&folder, top, rest).await;
        assert!(
            error.contains(advice) && !error.contains("hunter2"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_message_about_a_file_names_the_file_but_never_a_pasted_secret() {
    let folder = Folder::new();
    folder.write("keys/junk.txt", "junk");
    let oidc = "[[oidc]]\nissuer = 'https://127.0.0.1:1'";
    for file in ["keys/junk.txt", "absent.pem"] {
        for (top, rest) in [
            (format!("secret_file = '{file}'"), String::new()),
            (String::new(), format!("upstream_ca_file = '{file}'")),
            (String::new(), format!("{oidc}\njwks_file = '{file}'")),
            (String::new(), format!("{oidc}\nca_file = '{file}'")),
            (
                String::new(),
                format!("[local_bearer]\ntoken_file = '{file}'"),
            ),
            (String::new(), format!("[redis]\nurl_file = '{file}'")),
        ] {
            let error = error_of(&folder, &top, &rest).await;
            assert_eq!(error.matches(file).count(), 1, "{top}{rest}: {error}");
        }
    }
    for secret in [
        "hunter2",
        "redis://:pw@db/0",
        "q83v/EjRWeJq83vEjRWeJq83vEjRWeJq",
    ] {
        let error = error_of(&folder, &format!("secret_file = '{secret}'"), "").await;
        assert!(
            error.contains("`secret_file`") && !error.contains(secret),
            "{error}"
        );
    }
}

#[tokio::test]
async fn explain_names_the_claim_behind_a_name_and_behind_a_refusal() {
    let issuer = Issuer::start().await;
    let route = route_to("http://127.0.0.1:1/mcp");
    let table = issuer.table();
    let folder = Folder::with_config(&format!(
        "{table}user_claim = 'upn'\n{route}audiences = ['mcp']"
    ));
    for (audience, claims, said) in [
        ("mcp", json!({"upn": "alice"}), "claim:    upn"),
        (
            "mcp",
            json!({"upn": "alice", "groups": ["a"]}),
            r#"claims:   ["groups"]"#,
        ),
        ("other", json!({"upn": "alice"}), "claim:    aud"),
        (
            "mcp",
            json!({"upn": "alice", "token_use": "id"}),
            "claim:    token_use",
        ),
        (
            "mcp",
            json!({"upn": "alice", "nbf": "soon"}),
            "claim:    nbf",
        ),
    ] {
        let token = issuer.token_with("1", audience, claims);
        let output = output(&mut folder.command(&["explain"]), &token).await;
        assert!(output.stdout.contains(said), "{said}: {output:?}");
    }
}

#[tokio::test]
async fn doctor_prints_what_needs_attention_first_and_no_log_lines() {
    let (dead, _socket) = dead_port();
    let route = route_to(&format!("http://{dead}/mcp"));
    let folder = Folder::with_config(&format!("{route}required_scopes = ['a']\n{SEATS}"));
    folder.mint("alice").await;
    let report = folder.run(&["doctor"]).await;
    assert_eq!((report.status, report.stderr.as_str()), (Some(1), ""));
    let mut statuses: Vec<&str> = report
        .stdout
        .lines()
        .filter_map(|line| line.split(' ').next())
        .collect();
    statuses.retain(|word| word.starts_with(char::is_alphabetic));
    statuses.dedup();
    assert_eq!(
        statuses,
        ["failed", "warning", "skipped", "ok"],
        "{report:?}"
    );
    assert_eq!(
        report.stdout.matches("only OIDC tokens are asked").count(),
        1
    );

    let logged = output(folder.command(&["doctor"]).env("SEATGATE_LOG", "info"), "").await;
    assert!(logged.stderr.contains("only OIDC tokens are asked"));
}
