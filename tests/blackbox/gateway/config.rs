//! `seatgate check`, and how a configuration is found.

use super::SEATS;
use crate::support::*;

const ROUTE: &str = "[[route]]\npath = \"/mcp\"\nupstream = \"http://127.0.0.1:1/mcp\"\n";

#[tokio::test]
async fn a_bad_configuration_gets_its_file_its_line_and_the_fix() {
    let route = |rest: &str| format!("{ROUTE}{rest}\n{SEATS}");
    let top = |line: &str| format!("\n{line}\n{ROUTE}{SEATS}");
    for (config, line, fix) in [
        (top("lisen = 1"), 2, "`listen`"),
        (top("listen = \"localhost\""), 2, "127.0.0.1:8080"),
        (top("listen = \"0.0.0.0:8080\""), 2, "public_url"),
        (
            top("public_url = \"mcp.example.com\""),
            2,
            "https://mcp.example.com",
        ),
        (
            top("allowed_origins = [\"*\"]"),
            2,
            "https://app.example.com",
        ),
        (top("allowed_hosts = [\"https://a\"]"), 2, "no scheme"),
        (top("secret_file = \"hunter2\""), 2, "check the path"),
        (top("secret_file = \"short\""), 2, "openssl rand"),
        (top("secret_env = \"hunter2\""), 2, "export it"),
        (top("opaque_tokens = \"nobody\""), 2, "\"seats\""),
        (top("broken = \"hunter2"), 2, "string"),
        (route("profile = \"memory\""), 4, "memory-core"),
        (route("accept = [\"oidc\"]"), 4, "\"seats\""),
        (route("accept = []"), 4, "at least one"),
        (route("audiences = []"), 4, "URL"),
        (route("required_scopes = [\"a b\"]"), 4, "its own entry"),
        (route("[route.guard]\nmode = \"warn\""), 5, "report"),
        (
            route("[route.guard]\nallow = { t = [\"form\"] }"),
            5,
            "\"from\"",
        ),
        (route("[limits]\nbody = \"big\""), 5, "4MiB"),
        (route("[limits]\ndepth = 100000"), 5, "1024"),
        (route("[limits]\nbody_timeout = 30"), 5, "\"30s\""),
        (route("audiences = \"x\""), 4, "write a list"),
        (route("deny_users = []"), 4, "above the first table"),
        (route("map_names = false"), 4, "profile"),
        (route("guard.keys = []"), 4, "off"),
        (
            route("guard.allow = { \"send_*\" = [\"from\"] }"),
            4,
            "exactly",
        ),
        (
            route("").replace("[[route]]", "[route]"),
            1,
            "double brackets",
        ),
        (
            route("").replace("[seats]", "[[seats]]"),
            5,
            "single brackets",
        ),
        (
            route("").replace("path =", "path\u{a0}="),
            2,
            "no-break space",
        ),
        (route("").replace(":1/", ":8080/"), 3, "own address"),
        (route(ROUTE), 5, "overlaps"),
        (
            route(&ROUTE.replace("\"/mcp\"", "\"/mcp/whoami\"")),
            5,
            "overlaps",
        ),
        (route("").replace("\"/mcp\"", "\"mcp\""), 2, "slash"),
        (route("").replace("\"/mcp\"", "\"/a/../b\""), 2, "/mcp"),
        (
            route("").replace("http://", ""),
            3,
            "http://127.0.0.1:3001/mcp",
        ),
        (
            route("").replace("http://", "http://me:hunter2@"),
            3,
            "upstream_bearer_file",
        ),
    ] {
        let folder = Folder::new();
        folder.write("seatgate.toml", &config);
        folder.write("short", "hunter2");
        let Output { status, stderr, .. } = folder.run(&["check"]).await;
        assert_eq!(status, Some(2), "{config}\n{stderr}");
        assert!(
            stderr.contains(&format!("seatgate.toml:{line}: ")) && stderr.contains(fix),
            "{config}\n{stderr}"
        );
        assert!(!stderr.contains("hunter2"), "{stderr}");
    }
}

#[tokio::test]
async fn a_gateway_without_a_source_a_route_or_a_configuration_does_not_start() {
    for (folder, fix) in [
        (Folder::with_config(ROUTE), "[seats]"),
        (Folder::with_config(SEATS), "[[route]]"),
        (Folder::new(), "seatgate dev"),
    ] {
        let output = folder.run(&["serve"]).await;
        assert!(
            output.status == Some(2) && output.stderr.contains(fix),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn check_takes_a_file_as_windows_saves_it_and_calls_nobody() {
    let issuer = Issuer::start().await;
    let folder = Folder::new();
    folder.write(
        "etc/gate.toml",
        format!(
            "\u{feff}secret_file = \"secret\"\n{ROUTE}{}",
            issuer.table()
        )
        .replace('\n', "\r\n"),
    );
    folder.write("etc/secret", "s".repeat(32));
    let by_flag = folder.run(&["check", "--config", "etc/gate.toml"]).await;
    let by_variable = output(
        folder
            .command(&["check"])
            .env("SEATGATE_CONFIG", "etc/gate.toml"),
        "",
    )
    .await;
    assert_eq!(
        (by_flag.status, by_variable.status, issuer.key_fetches()),
        (Some(0), Some(0), 0),
        "{by_flag:?}"
    );

    folder.write("seatgate.toml", [0xff, 0xfe, b'a', 0]);
    assert!(
        folder
            .run(&["check"])
            .await
            .stderr
            .contains("save it as UTF-8")
    );
}
