//! Each example runs, and serves only its seat.
#![allow(clippy::unwrap_used, reason = "a failed unwrap is a failed test")]

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

#[tokio::test]
async fn each_example_answers_its_seat_by_name_and_refuses_a_stranger() {
    for program in [
        env!("CARGO_BIN_EXE_axum-mount"),
        env!("CARGO_BIN_EXE_hyper-mount"),
    ] {
        let scratch = tempfile::tempdir().unwrap();
        let mut command = tokio::process::Command::new(program);
        let mut child = command
            .env("TMPDIR", scratch.path())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let url = lines.next_line().await.unwrap().unwrap();
        let token = std::fs::read_to_string(lines.next_line().await.unwrap().unwrap()).unwrap();

        let client = reqwest::Client::builder()
            .no_proxy()
            .tls_certs_only([])
            .build()
            .unwrap();
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "whoami"}});
        assert_eq!(
            client.post(&url).json(&call).send().await.unwrap().status(),
            401
        );
        let reply: Value = client
            .post(&url)
            .bearer_auth(token.trim())
            .json(&call)
            .send()
            .await
            .unwrap()
            .json()
            .await
            .unwrap();
        assert_eq!(reply["result"]["content"][0]["text"], "ada");
    }
}
