//! `seatgate dev`.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::*;

async fn dev(folder: &Folder, args: &[&str]) -> Gateway {
    let gateway = folder
        .start(&mut folder.command(&[&["dev", "--listen", "127.0.0.1:0"], args].concat()))
        .await;
    eventually("the instructions were printed", async || {
        gateway.stdout().contains("connect")
    })
    .await;
    gateway
}

/// Sends what the printed line says, since curl itself may not be installed. The interop tests run it.
async fn follow_curl_line(gateway: &Gateway) -> Reply {
    let stdout = gateway.stdout();
    let words = shlex::split(
        stdout
            .lines()
            .find(|line| line.trim_start().starts_with("curl "))
            .unwrap(),
    )
    .unwrap();
    let values = |flag: &'static str| {
        words
            .windows(2)
            .filter(move |pair| pair[0] == flag)
            .map(|pair| pair[1].clone())
    };
    let url = words
        .iter()
        .find(|word| word.starts_with("http://"))
        .unwrap();
    let request = values("-d")
        .next()
        .map_or_else(|| http().get(url), |body| http().post(url).body(body));
    send(values("-H").fold(request, |request, header| {
        let header = header.strip_prefix('@').map_or(header.clone(), |file| {
            std::fs::read_to_string(file).unwrap()
        });
        let (name, value) = header.trim().split_once(": ").unwrap();
        request.header(name, value)
    }))
    .await
}

#[tokio::test]
async fn the_printed_call_returns_the_seats_name_and_no_token_is_printed() {
    let folder = Folder::new();
    let gateway = dev(&folder, &["--seat", "@ada", "--dir", "it's here"]).await;
    assert_eq!(
        follow_curl_line(&gateway).await.json()["result"]["content"][0]["text"],
        "ada"
    );

    let token = folder.read("it's here/tokens/ada.token");
    let echoed = gateway
        .call(token.trim(), tool_call("echo", json!({"text": "hello"})))
        .await;
    assert_eq!(echoed.json()["result"]["content"][0]["text"], "hello");
    assert!(!(gateway.stdout() + &gateway.log()).contains(token.trim()));
    for file in ["gateway.secret", "tokens/ada.token", "curl.header"] {
        assert_eq!(
            folder
                .path("it's here")
                .join(file)
                .metadata()
                .unwrap()
                .permissions()
                .mode()
                & 0o777,
            0o600
        );
        assert!(
            folder
                .read("it's here/.gitignore")
                .contains(file.split('/').next().unwrap())
        );
    }
}

#[tokio::test]
async fn a_second_run_keeps_tokens_and_edits_and_follows_its_flags() {
    let folder = Folder::new();
    let upstream = Upstream::start().await;
    drop(dev(&folder, &[]).await);
    let token = folder.read(".seatgate/tokens/agent.token");
    folder.write(
        ".seatgate/seatgate.toml",
        folder.read(".seatgate/seatgate.toml") + "\n[limits]\nbody = \"1KiB\"\n",
    );

    let gateway = dev(
        &folder,
        &[
            "--upstream",
            &upstream.url(),
            "--profile",
            "memory-core",
            "--seat",
            "bob",
            "--seat",
            "agent",
        ],
    )
    .await;
    assert_eq!(follow_curl_line(&gateway).await.json()["userId"], "bob");
    let config = folder.read(".seatgate/seatgate.toml");
    assert!(
        folder
            .run(&["dev", "--listen", "127.0.0.1:0"])
            .await
            .stderr
            .contains("another `seatgate dev`")
    );
    assert_eq!(folder.read(".seatgate/seatgate.toml"), config);
    assert_eq!(gateway.ping(token.trim()).await.verdict(), SERVED);
    assert_eq!(upstream.last().header("x-preferred-username"), "agent");
    assert_eq!(
        gateway.call(token.trim(), " ".repeat(2000)).await.verdict(),
        (413, "too-large")
    );
    assert_eq!(folder.run(&["check"]).await.status, Some(0));
}

#[tokio::test]
async fn bad_flags_and_a_configuration_of_someone_elses_change_nothing() {
    let folder = Folder::with_config(super::SEATS);
    let before = folder.read("seatgate.toml");
    for (args, fix) in [
        (["--listen", "0.0.0.0:0"], "loopback"),
        (["--upstream", "mc:3001"], "http://"),
        (["--dir", "."], "another --dir"),
    ] {
        let output = folder.run(&[&["dev"], &args[..]].concat()).await;
        assert!(
            output.status == Some(2) && output.stderr.contains(fix),
            "{output:?}"
        );
    }
    assert_eq!(
        (
            folder.read("seatgate.toml"),
            folder.path(".seatgate").exists()
        ),
        (before, false)
    );
}
