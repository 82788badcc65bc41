//! `seatgate import`, on files as the clients' users save them.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::gateway::SEATS;
use crate::support::*;

/// In every secret of these files.
const SECRET: &str = "hush";

/// Imports `text` from the file `name`, and returns the routes and the whole output.
async fn import(
    folder: &Folder,
    name: &str,
    text: impl ToString,
    flags: &[&str],
) -> (Value, Output) {
    folder.write(name, text.to_string());
    let output = folder.run(&[&["import", name], flags].concat()).await;
    assert!(!format!("{output:?}").contains(SECRET), "{output:?}");
    let config: Value = toml::from_str(&output.stdout).unwrap();
    (config["route"].clone(), output)
}

async fn assert_valid(folder: &Folder, routes: &str) {
    folder.configure(&format!("secret_file = 'gateway.key'\n{routes}{SEATS}"));
    folder.write("gateway.key", "k".repeat(32));
    let mut check = folder.command(&["check", "--offline"]);
    let output = output(check.env("PATH", "/usr/bin:/bin").env("TOKEN", "a"), "").await;
    assert_eq!(output.status, Some(0), "{routes}{output:?}");
}

const DESKTOP: &str = r#"{
  // Saved by hand.
  "globalShortcut": "Ctrl+Space",
  "mcpServers": {
    /* "old": {"command": "gone"}, */
    "My Notes": {
      "command": "cmd",
      "args": ["/c", "sh", "--tools=a,b", "--url", "https://example.com//a", "--db=/data/notes.db", 8,],
      "env": {"NOTES_API_KEY": "hush", "REGION": "us-east-1", "DB": "pg://a:hush@db/a", "PASSWORD": "",},
      "autoApprove": ["read"],
    },
  },
}
"#;

#[tokio::test]
async fn a_desktop_file_reads_the_same_with_crlf_or_a_bom_and_its_secrets_become_private_files() {
    let folder = Folder::new();
    let (routes, first) = import(&folder, "desktop file.json", DESKTOP, &[]).await;
    let expected = json!([{
        "path": "/my-notes",
        "title": "My Notes",
        "command": ["sh", "--tools=a,b", "--url", "https://example.com//a", "--db=notes.db", "8"],
        "process": {
            "env": {"PASSWORD": "", "REGION": "us-east-1"},
            "secret_files": {"DB": "secrets/my-notes.DB", "NOTES_API_KEY": "secrets/my-notes.NOTES_API_KEY"},
        },
    }]);
    assert_eq!(routes, expected);
    for said in [
        "secrets/my-notes.NOTES_API_KEY",
        "autoApprove",
        "`ports`",
        "not copied",
    ] {
        assert!(first.stderr.contains(said), "{said}: {first:?}");
    }
    let key = "secrets/my-notes.NOTES_API_KEY";
    let mode = folder.path(key).metadata().unwrap().permissions().mode();
    assert_eq!((folder.read(key).as_str(), mode & 0o777), ("hush\n", 0o600));
    assert_valid(&folder, &first.stdout).await;

    for text in [DESKTOP.replace('\n', "\r\n"), format!("\u{feff}{DESKTOP}")] {
        let (_, again) = import(&folder, "desktop file.json", text, &[]).await;
        assert_eq!(
            (again.stdout, again.stderr),
            (first.stdout.clone(), first.stderr.clone())
        );
    }
    folder.write(key, "newer");
    let (_, refused) = import(&folder, "desktop file.json", DESKTOP, &[]).await;
    assert_eq!((refused.status, refused.stdout.as_str()), (Some(1), ""));
    assert!(refused.stderr.contains(key) && folder.read(key) == "newer");
}

#[tokio::test]
async fn a_remote_server_gets_its_token_and_headers_also_from_behind_mcp_remote() {
    let upstream = Upstream::start().await;
    let route: Value = toml::from_str(&upstream.route()).unwrap();
    let url = &route["route"][0]["upstream"];
    let file = json!({"mcpServers": {
        "direct": {"type": "http", "url": url, "headers": {
            "Authorization": "Bearer hush", "X-Team": "blue", "Content-Type": "application/json",
        }},
        "bridged": {
            "command": "npx",
            "args": ["-y", "mcp-remote@latest", url, "--header", "Authorization:${AUTH}", "--header", "X-Team: blue"],
            "env": {"AUTH": "Bearer hush"},
        },
    }});
    let folder = Folder::new();
    let (_, output) = import(&folder, ".mcp.json", file, &[]).await;
    folder.configure(&(output.stdout + SEATS));
    let token = folder.mint("alice").await;
    let gateway = folder.serve().await;
    for path in ["direct", "bridged"] {
        let ping = post(&format!("{}/{path}", gateway.url), rpc("ping", json!({})));
        assert_eq!(send(ping.bearer_auth(&token)).await.verdict(), SERVED);
        let seen = upstream.last();
        assert_eq!(seen.header("authorization"), "Bearer hush");
        assert_eq!(seen.header("x-team"), "blue");
    }
}

#[tokio::test]
async fn variables_and_projects_are_carried_over_and_an_open_upstream_closes_port_443() {
    let folder = Folder::new();
    folder.write("app/server.sh", "");
    let local = json!({"command": "sh -e", "args": ["${workspaceFolder}/server.sh", "--mode=${MODE:-fast}"],
                       "env": {"TOKEN": "${env:TOKEN}", "HOME": "/home/a"}});
    let file = json!({
        "mcpServers": {"a/b": local, "oauth": {"url": "https://mcp.example.com/sse"}},
        "projects": {
            "/one": {"mcpServers": {"a/b": local}},
            "/two": {"mcpServers": {"a/b": {"url": "https://example.com", "headers": {"Authorization": "Bearer ${TOKEN}"}}}},
        },
    });
    let (routes, output) = import(&folder, "app/.cursor/mcp.json", file, &[]).await;
    let script = folder.path("app/server.sh").canonicalize().unwrap();
    let expected = json!([
        {"path": "/a-b", "title": "a/b", "command": ["sh", "-e", script, "--mode=fast"],
         "process": {"pass_env": ["TOKEN"], "network": ["*"]}},
        {"path": "/oauth-2", "title": "oauth", "upstream": "https://mcp.example.com/sse", "transport": "sse"},
        {"path": "/a-b-2", "title": "a/b", "upstream": "https://example.com", "upstream_bearer_env": "TOKEN"},
    ]);
    assert_eq!(routes, expected);
    assert_valid(&folder, &output.stdout).await;
}

#[tokio::test]
async fn vs_codes_inputs_placeholders_and_with_the_flag_any_key_become_personal() {
    let file = json!({
        "inputs": [{"id": "key", "type": "promptString", "description": "Tracker key", "password": true}],
        "servers": {
            "a": {"command": "sh", "args": ["--no-auth", "a"], "env": {"MAX_TOKENS": 4096, "TRACKER_KEY": "${input:key}"}},
            "b": {"url": "https://example.com", "headers": {"X-Api-Key": "<YOUR_KEY>"}},
            "c": {"url": "https://example.com", "headers": {"Authorization": "Bearer hush"}},
        },
    });
    let folder = Folder::new();
    let (routes, output) = import(&folder, ".vscode/mcp.json", &file, &["--personal"]).await;
    let keys: Vec<&Value> = (0..3)
        .map(|index| &routes[index]["upstream_token"])
        .collect();
    let expected = json!([
        {"kind": "key", "label": "Tracker key", "env": "TRACKER_KEY"},
        {"kind": "key", "label": "X-Api-Key for b", "header": "X-Api-Key"},
        {"kind": "key", "label": "Authorization for c"},
    ]);
    assert_eq!(json!(keys), expected);
    assert!(!folder.path("secrets").exists());
    assert!(output.stderr.contains("on their account page"));
    assert_valid(&folder, &output.stdout).await;

    let settings = json!({"editor.tabSize": 2, "mcp": file});
    let (routes, _) = import(&folder, "settings.json", settings, &["--secrets", "keys"]).await;
    assert_eq!(routes[0]["upstream_token"], expected[0]);
    assert_eq!(routes[2]["upstream_bearer_file"], "keys/c.Authorization");
}

#[tokio::test]
async fn what_cannot_be_carried_over_is_a_comment_with_its_reason_and_the_rest_is_imported() {
    let folder = Folder::new();
    let injected = "\n[[route]]\npath = '/evil'\r\n\u{1b}";
    for (server, reason) in [
        (
            json!({"command": "npx", "args": ["a", "--api-key", "hush"]}),
            "argument 3 looks like a secret",
        ),
        (
            json!({"command": "npx a postgresql://a:hush@db/a"}),
            "argument 2 looks like a secret",
        ),
        (
            json!({"url": "https://example.com/mcp?apiKey=hush"}),
            "URL seems to hold a secret",
        ),
        (json!({"url": "wss://example.com"}), "not one of HTTP"),
        (
            json!({"command": "docker", "env": {"TOKEN": "hush"}}),
            "sandbox = \"off\"",
        ),
        (
            json!({"command": "uv", "args": ["C:\\Users\\a"]}),
            "path on Windows",
        ),
        (
            json!({"command": "uv", "args": ["${input:dir}"]}),
            "has a variable",
        ),
        (
            json!({"command": "sh", "args": [injected], "disabled": true}),
            "disabled",
        ),
        (
            json!({"command": "sh", "args": "hush"}),
            "`args` is not of the kind",
        ),
        (
            json!({"command": "sh", "env": {"../KEY=hush": "a"}}),
            "no variable's",
        ),
        (json!("hush"), "neither `command` nor `url`"),
    ] {
        let file = json!({"mcpServers": {"fine": {"command": "sh"}, injected: server}});
        let (routes, output) = import(&folder, "mcp.json", file, &[]).await;
        assert_eq!(
            routes,
            json!([{"path": "/fine", "title": "fine", "command": ["sh"]}])
        );
        assert!(
            output.stderr.contains(reason) && output.stdout.contains(reason),
            "{output:?}"
        );
        assert!(output.stderr.contains("Imported 1 of 2") && !output.stderr.contains('\u{1b}'));
    }
    assert!(!folder.path("secrets").exists());
}

#[tokio::test]
async fn a_password_that_is_a_plain_word_is_not_printed_wherever_it_stands() {
    let lines = [
        "npx -y mysql-mcp -p hush",
        "mysql-mcp -phush",
        "npx -y erp-mcp admin hush",
        "uvx erp-mcp --read-only -- hush",
        "mcp-proxy -H authorization 'Bearer hush'",
        "npx mcp-remote https://example.com --header Authorization: Bearer hush",
        "bash -c 'server --password hush'",
        "server --dbpass hush",
        "server --db ${DB_PASSWORD:-hush}",
        "server --user admin:hush",
        "server --connect scott/hush@db:1521/xe",
        "server https://example.com?k=hush",
        "docker run -e DB=hush image",
        "env DB=hush server",
        "DB=hush server",
    ];
    let urls = [
        "https://example.com/mcp?k=hush",
        "https://example.com/mcp?hush",
        "https://example.com/p_hush-3fA_9x-Qw7Lk",
        "https://example.com/${TOKEN:-hush}",
        "https://${HOST}/mcp?k=hush",
    ];
    let env = json!({"DB": "hush", "PGPASS": "hush", "MYSQL_PASS": "/hush", "DB_USER": "me:hush"});
    let mut servers = json!({
        "env": {"command": "sh", "env": env},
        "header": {"url": "https://example.com", "headers": {"X-Access": "hush"}},
    });
    for (index, line) in lines.iter().enumerate() {
        servers[format!("line{index}")] = json!({"command": line});
    }
    for (index, url) in urls.iter().enumerate() {
        servers[format!("url{index}")] = json!({"url": url});
    }
    let folder = Folder::new();
    let (_, output) = import(&folder, "mcp.json", json!({"mcpServers": servers}), &[]).await;
    assert!(output.stderr.contains("Imported 2 of 22"), "{output:?}");
    assert_eq!(folder.read("secrets/env.DB"), "hush\n");
    assert_eq!(folder.read("secrets/header.X-Access"), "hush\n");
    assert_valid(&folder, &output.stdout).await;
}

#[tokio::test]
async fn usual_commands_are_printed_and_a_doubtful_word_only_on_request() {
    let folder = Folder::new();
    for line in [
        "npx -y @azure/mcp@latest server start",
        "npx -p typescript -p some-mcp some-mcp --browser chrome --port 8080",
        "uvx --from git+https://example.com/a.git --with mcp==1.2 a --local-timezone=Europe/Berlin",
        "uv --directory /srv/absent run main.py",
        "python3 -m weather https://example.com/v1?read_only=true",
        "java -jar server.jar -t stdio",
    ] {
        let file = json!({"mcpServers": {"a": {"command": line}}});
        let (routes, output) = import(&folder, "mcp.json", file, &[]).await;
        let words: Vec<&str> = line.split(' ').collect();
        assert_eq!(routes[0]["command"], json!(words), "{output:?}");
    }
    let file = json!({"mcpServers": {
        "a": {"command": "npx devops-mcp contoso"},
        "b": {"command": "npx devops-mcp --token hush"},
    }});
    let (_, output) = import(&folder, "mcp.json", &file, &[]).await;
    assert!(output.stderr.contains("--show-args") && !output.stdout.contains("contoso"));
    let (routes, output) = import(&folder, "mcp.json", &file, &["--show-args"]).await;
    assert_eq!(routes[0]["command"][2], "contoso");
    assert!(output.stderr.contains("Imported 1 of 2"));
}

#[tokio::test]
async fn what_held_only_on_the_clients_machine_is_replaced_or_named() {
    let folder = Folder::new();
    folder.write("app/main.py", "");
    let file = json!({
        "a": {"command": "/absent/.nvm/bin/npx", "env": {"PATH": "/opt/bin:/usr/bin", "DB_PORT": 3306}},
        "b": {"command": "cmd", "args": ["/c", "npx -y b"], "env": {"PATH": "C:\\Windows"}},
        "c": {"command": "uv", "args": ["--directory", ".", "run", "c"]},
        "d": {"url": "https://example.com", "headers": {"Authorization": "Bearer $API_KEY"}},
    });
    let (routes, output) = import(&folder, "app/.mcp.json", file, &[]).await;
    assert_eq!(routes[0]["command"], json!(["npx"]));
    assert_eq!(routes[0]["process"]["env"]["PATH"], "/opt/bin:/usr/bin");
    assert!(output.stderr.contains("DB_PORT, add that to `ports`"));
    assert_eq!(routes[1]["command"], json!(["npx", "-y", "b"]));
    assert_eq!(routes[1]["process"], Value::Null);
    let app = folder.path("app").canonicalize().unwrap();
    assert_eq!(routes[2]["command"][2], json!(app));
    assert_eq!(routes[3]["upstream_token"]["kind"], "key");
    assert!(!folder.path("secrets").exists());
}

#[tokio::test]
async fn a_file_that_cannot_be_used_is_named_with_the_cause() {
    let folder = Folder::new();
    for (text, cause) in [
        (
            "{\n\"mcpServers\": {\"a\": hush}}",
            "mcp.json:2:21: this is not JSON",
        ),
        ("{\"mcpServers\": {}}", "mcp.json has no servers"),
        ("", "mcp.json has no servers"),
        ("[1]", "mcp.json has no servers"),
        (&"[".repeat(100_000), "this is not JSON"),
    ] {
        let (_, output) = import(&folder, "mcp.json", text, &[]).await;
        assert!(
            output.status == Some(2) && output.stderr.contains(cause),
            "{output:?}"
        );
    }
}
