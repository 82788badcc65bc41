//! How often a warm request allocates, from its socket to the upstream's and back.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::json;

use super::*;

/// A route, and the most that a call on it may allocate. Lower a number when a change allows it.
const BUDGETS: [(&str, u64); 3] = [("/json", 37), ("/events", 39), ("/rules", 53)];
const CALL: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","arguments":{"limit":1}}}"#;
const RESULT: &str = r#"{"jsonrpc":"2.0","id":1,"result":{}}"#;

#[test]
fn a_warm_request_allocates_no_more_often_than_its_budget() {
    let folder = tempfile::tempdir().unwrap();
    let key = Ed25519KeyPair::generate().unwrap();
    let route = |path: &str| {
        format!(
            "[[route]]\npath = '{path}'\naudiences = ['a']\nupstream = 'http://{}{path}'\n",
            upstream()
        )
    };
    let config = format!(
        "listen = '127.0.0.1:0'\n[[oidc]]\nissuer = 'https://issuer.invalid'\njwks_file = 'keys'\n{}\
         assertion = true\n[[route.rule]]\neffect = 'allow'\nwhen = 'args.limit < 9'",
        BUDGETS.map(|(path, _)| route(path)).concat()
    );
    let keys = json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "x": URL_SAFE_NO_PAD.encode(key.public_key())}]});
    std::fs::write(folder.path().join("keys"), keys.to_string()).unwrap();
    std::fs::write(folder.path().join("config"), config).unwrap();
    let claims = json!({"iss": "https://issuer.invalid", "aud": "a", "sub": "a", "preferred_username": "a", "exp": u32::MAX});
    let signed = [json!({"alg": "EdDSA"}), claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let token = format!(
        "{signed}.{}",
        URL_SAFE_NO_PAD.encode(key.sign(signed.as_bytes()))
    );

    // Only this thread is counted, and all of the gateway runs on it.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let server = runtime.block_on(Server::bind(ConfigFlag {
        config: Some(folder.path().join("config")),
    }));
    let address = server.as_ref().unwrap().address().unwrap();
    runtime.spawn(server.unwrap().run());
    let counts = BUDGETS.map(|(path, _)| {
        let (go, turns) = mpsc::channel();
        let (done, mut answers) = tokio::sync::mpsc::channel(1);
        let start =
            format!("POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {token}\r\n");
        std::thread::spawn(move || {
            let mut socket = BufReader::new(TcpStream::connect(address).unwrap());
            let mut session = String::new();
            for () in turns {
                let rest = format!(
                    "content-type: application/json\r\ncontent-length: {}\r\n\r\n{CALL}",
                    CALL.len()
                );
                socket
                    .get_mut()
                    .write_all(format!("{start}{session}{rest}").as_bytes())
                    .unwrap();
                let (head, body) = read_message(&mut socket).unwrap();
                session = head
                    .split_inclusive('\n')
                    .filter(|line| line.starts_with("mcp-session-id"))
                    .collect();
                done.blocking_send(body.contains(RESULT)).unwrap();
            }
        });
        let mut call = || {
            go.send(()).unwrap();
            allocation_counter::measure(|| assert!(runtime.block_on(answers.recv()).unwrap()))
                .count_total
        };
        // The median leaves out the first call, and those that meet a poll in the background.
        let mut counts: Vec<u64> = (0..101).map(|_| call()).collect();
        counts.sort_unstable();
        (path, counts[50])
    });
    assert!(
        counts
            .iter()
            .zip(BUDGETS)
            .all(|((_, count), (_, most))| (1..=most).contains(count)),
        "{counts:?}"
    );
}

/// The address of a server that answers `/events` in a session with an event stream, and all else
/// with JSON.
fn upstream() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten().map(BufReader::new) {
            while let Some((head, _)) = read_message(&mut socket) {
                let event = format!("data: {RESULT}\n\n");
                let rest = if head.contains("/events") {
                    let fields = "content-type: text/event-stream\r\nmcp-session-id: a\r\ntransfer-encoding: chunked";
                    format!("{fields}\r\n\r\n{:x}\r\n{event}\r\n0\r\n\r\n", event.len())
                } else {
                    format!(
                        "content-type: application/json\r\ncontent-length: {}\r\n\r\n{RESULT}",
                        RESULT.len()
                    )
                };
                socket
                    .get_mut()
                    .write_all(format!("HTTP/1.1 200 OK\r\n{rest}").as_bytes())
                    .unwrap();
            }
        }
    });
    address
}

fn read_message(socket: &mut BufReader<TcpStream>) -> Option<(String, String)> {
    let mut head = String::new();
    let mut body = String::new();
    while !head.ends_with("\r\n\r\n") {
        socket
            .read_line(&mut head)
            .ok()
            .filter(|length| *length > 0)?;
    }
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())?;
    socket
        .take(length)
        .read_to_string(&mut body)
        .ok()
        .map(|_| (head, body))
}
