use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Command;

use super::peer::{Peer, request};
use crate::support::{Folder, Output, output, tool_call};

const SHOW: &str = r#"echo "${NEO_AGENT_IDENTITY-unset} $SEATGATE_IDENTITY_SOURCE""#;
/// Keeps what arrives in the file `seen`.
const RECORD: &str = "/bin/cat > seen";

/// The only `gh` on the PATH is the folder's own.
fn stdio(folder: &Folder, flags: &[&str], script: &str) -> Command {
    let mut command =
        folder.command(&[&["stdio"], flags, &["--", "/bin/sh", "-c", script]].concat());
    command.env("PATH", folder.path("bin"));
    command
}

/// It is a link to the shell, which reads the script `api`: a file that was just written may be too busy to run.
fn with_gh(script: &str) -> Folder {
    let folder = Folder::new();
    folder.write("api", script);
    std::fs::create_dir(folder.path("bin")).unwrap();
    std::os::unix::fs::symlink("/bin/sh", folder.path("bin/gh")).unwrap();
    folder
}

async fn guarded(flags: &[&str], input: &str) -> (Vec<Value>, String) {
    let folder = Folder::new();
    let done = output(&mut stdio(&folder, flags, RECORD), input).await;
    assert_eq!(done.status, Some(0), "{done:?}");
    (
        done.stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect(),
        folder.read("seen"),
    )
}

async fn run(flags: &[&str], script: &str) -> Output {
    output(&mut stdio(&Folder::new(), flags, script), "").await
}

#[tokio::test]
async fn the_variable_wins_and_gh_is_not_asked() {
    let folder = with_gh(": > asked");
    let done = output(
        stdio(&folder, &[], SHOW).env("NEO_AGENT_IDENTITY", " @alice\r\n"),
        "",
    )
    .await;
    assert_eq!(done.stdout, "alice env-var\n");
    assert!(!folder.path("asked").exists());
    assert!(
        done.stderr.contains("alice") && !done.stderr.contains("Some("),
        "{done:?}"
    );
}

#[tokio::test]
async fn gh_names_the_caller_and_takes_none_of_the_input() {
    let folder = with_gh(r#"read line; test "$1" = user && echo '{"login":"octo","name":null}'"#);
    let ping = format!("{}\n", request(1, "ping", json!({})));
    let done = output(
        &mut stdio(&folder, &[], &format!("{SHOW}; /bin/cat")),
        &ping,
    )
    .await;
    assert_eq!(done.stdout, format!("octo gh-cli\n{ping}"));
}

#[tokio::test]
async fn with_no_gh_or_one_that_is_signed_out_the_caller_is_unresolved() {
    for folder in [Folder::new(), with_gh("echo noise >&2; exit 4")] {
        let mut command = stdio(&folder, &[], SHOW);
        command
            .env("NEO_AGENT_IDENTITY", " ")
            .env("SEATGATE_IDENTITY_SOURCE", "forged");
        let done = output(&mut command, "").await;
        assert_eq!(done.stdout, "unset unresolved\n");
        assert!(!done.stderr.contains("noise"));
    }
}

#[tokio::test]
async fn a_gh_that_fails_hangs_or_babbles_does_not_start_the_server_in_single_tenant_mode() {
    for script in [
        r#"echo '{"login":"octo"}'; exit 1"#,
        "exec /bin/sleep 600",
        "while :; do echo y; done",
        "echo '{}'",
    ] {
        let folder = with_gh(script);
        let done = output(&mut stdio(&folder, &[], SHOW), "").await;
        assert_eq!(
            (done.status, done.stdout.as_str()),
            (Some(2), ""),
            "{script}"
        );
        assert!(done.stderr.contains("set NEO_AGENT_IDENTITY"), "{done:?}");
    }
}

#[tokio::test]
async fn lines_that_pass_keep_every_byte() {
    let input = " {\"id\":1e2, \"jsonrpc\":\"2.0\",\"method\":\"x\",\"new\":123456789012345678901234567890}\r\n\n\
                 {\"jsonrpc\":\"2.0\",\"id\":7,\"result\":{\"from\":\"\\u00e9é\"}}";
    assert_eq!(guarded(&[], input).await, (vec![], input.to_owned()));
}

#[tokio::test]
async fn a_spoof_gets_a_tool_error_and_never_reaches_the_server() {
    let fine = format!("{}\n", tool_call("post", json!({"to": "bob"})));
    let (replies, seen) = guarded(
        &[],
        &format!("{}\n{fine}", tool_call("post", json!({"UserId": "bob"}))),
    )
    .await;
    assert_eq!(
        (
            replies.len(),
            &replies[0]["id"],
            &replies[0]["result"]["isError"]
        ),
        (1, &json!(1), &json!(true))
    );
    assert!(
        replies[0]
            .to_string()
            .contains("Identity-override spoof rejected: 'userId'")
    );
    assert_eq!(seen, fine);
}

#[tokio::test]
async fn ambiguous_lines_are_refused_under_their_id() {
    let spoof = tool_call("post", json!({"from": "bob"}));
    for (line, id) in [
        (format!("[{spoof}]"), Value::Null),
        (
            format!("{} {spoof}", request(2, "ping", json!({}))),
            json!(2),
        ),
        (
            r#"{"jsonrpc":"2.0","method":"ping","method":"tools/call","id":"a"}"#.to_owned(),
            json!("a"),
        ),
        (
            format!("{{\"jsonrpc\":\"2.0\",\"id\":3,\"method\":\"ping\",\"x\":\r{spoof}\r}}"),
            json!(3),
        ),
        (format!("\u{feff}{spoof}"), json!(1)),
    ] {
        let (replies, seen) = guarded(&[], &format!("{line}\n")).await;
        assert_eq!(
            (&replies[0]["id"], &replies[0]["error"]["data"]["reason"]),
            (&id, &json!("malformed-message"))
        );
        assert_eq!(seen, "");
    }
}

#[tokio::test]
async fn a_long_line_is_refused_before_it_ends_and_the_next_one_passes() {
    let folder = Folder::new();
    let mut peer = Peer::start(&mut stdio(&folder, &["--max-line", "1KiB"], RECORD));
    peer.write(format!(
        r#"{{"jsonrpc":"2.0","id":5,"method":"x","pad":"{}"#,
        "a".repeat(2000)
    ))
    .await;
    let reply = peer.next().await;
    assert_eq!(
        (&reply["id"], &reply["error"]["data"]["reason"]),
        (&json!(5), &json!("too-large"))
    );
    let ping = request(6, "ping", json!({}));
    peer.send(format!("\"}}\n{ping}")).await;
    peer.end().await;
    assert_eq!(folder.read("seen"), format!("{ping}\n"));
}

#[tokio::test]
async fn a_refusal_waits_for_the_end_of_the_servers_line() {
    let script = r#"printf 'ready\nfirst '; read line; echo half"#;
    let folder = Folder::new();
    let mut peer = Peer::start(&mut stdio(&folder, &[], script));
    assert_eq!(peer.line().await, "ready\n");
    peer.send(format!("nonsense\n{}", request(1, "ping", json!({}))))
        .await;
    assert_eq!(peer.line().await, "first half\n");
    assert_eq!(peer.next().await["error"]["code"], -32600);
}

#[tokio::test]
async fn flags_or_a_route_set_the_guard() {
    let call = |tool, arguments| format!("{}\n", tool_call(tool, arguments));
    let mail = call("mail", json!({"from": "a"}));
    let post = call("post", json!({"from": "a"}));
    let deep = call("post", json!({"a": {"owner": "a"}}));
    let input = format!("{mail}{post}{deep}");
    assert_eq!(
        guarded(&["--allow", "mail=from"], &input).await.1,
        format!("{mail}{deep}")
    );
    assert_eq!(
        guarded(&["--key", "owner", "--nested"], &input).await.1,
        format!("{mail}{post}")
    );
    assert_eq!(guarded(&["--guard", "report"], &input).await.1, input);

    let folder = Folder::with_config(
        "[[route]]\npath = \"/mcp\"\nupstream = \"http://unused.invalid\"\nguard.mode = \"off\"",
    );
    output(
        &mut stdio(&folder, &["--config", "seatgate.toml"], RECORD),
        &post,
    )
    .await;
    assert_eq!(folder.read("seen"), post);
    output(&mut stdio(&folder, &[], RECORD), &post).await;
    assert_eq!(
        folder.read("seen"),
        "",
        "a file that happens to be there must not count"
    );
}

#[tokio::test]
async fn the_server_finishes_after_the_end_of_input_and_its_status_is_ours() {
    let done = run(
        &[],
        "/bin/cat; /bin/sleep 1; printf late; echo log >&2; exit 7",
    )
    .await;
    assert_eq!((done.status, done.stdout.as_str()), (Some(7), "late"));
    assert!(done.stderr.lines().any(|line| line == "log"));
}

#[tokio::test]
async fn a_server_that_outlives_its_grace_is_stopped() {
    assert_eq!(
        run(&["--grace", "100ms"], "exec /bin/sleep 600")
            .await
            .status,
        Some(128 + 15)
    );
}

#[tokio::test]
async fn the_servers_exit_ends_us_while_the_input_is_open_and_a_leftover_holds_its_output() {
    let folder = Folder::new();
    let done = Peer::start(&mut stdio(
        &folder,
        &[],
        "exec 3<&0; /bin/cat <&3 2>&- & echo bye; exit 3",
    ))
    .exit()
    .await;
    assert_eq!((done.status, done.stdout.as_str()), (Some(3), "bye\n"));
}

#[tokio::test]
async fn signals_are_passed_on() {
    let script =
        "trap 'echo hup' HUP; trap 'exit 9' TERM; echo ready; while :; do /bin/sleep 0.05; done";
    let folder = Folder::new();
    let mut peer = Peer::start(&mut stdio(&folder, &[], script));
    assert_eq!(peer.line().await, "ready\n");
    peer.signal(Signal::HUP);
    assert_eq!(peer.line().await, "hup\n");
    peer.signal(Signal::TERM);
    assert_eq!(peer.exit().await.status, Some(9));
}

#[tokio::test]
async fn a_server_that_cannot_start_is_named() {
    let folder = Folder::new();
    folder.write("server", "");
    std::fs::set_permissions(
        folder.path("server"),
        std::fs::Permissions::from_mode(0o600),
    )
    .unwrap();
    let done = output(
        folder
            .command(&["stdio", "--", "./server"])
            .env("NEO_AGENT_IDENTITY", "a"),
        "",
    )
    .await;
    assert!(
        done.status == Some(1) && done.stderr.contains("cannot start ./server"),
        "{done:?}"
    );
}
