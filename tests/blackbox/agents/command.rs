//! `seatgate delegate`.

use super::*;

async fn run(site: &Site, more: &[&str]) -> Output {
    let url = site.gateway.mcp();
    let args = [&["delegate", url.as_str()][..], more].concat();
    site.gateway.folder.run(&args).await
}

#[tokio::test]
async fn it_prints_only_a_token_from_which_the_next_can_be_made() {
    let site = Site::start("").await;
    let seat = ["--name", "ci", "--token-file", "tokens/alice.token"];
    let first = run(
        &site,
        &[&seat[..], &["--tool", "get_*", "--tool", "add"]].concat(),
    )
    .await;
    assert_eq!((first.status, &*first.stderr), (Some(0), ""), "{first:?}");
    let saved = format!("\u{feff}{}\r\n", first.stdout.trim());
    site.gateway.folder.write("my agent.token", saved);

    let more = [
        "--name",
        "reviewer",
        "--ttl",
        "2h",
        "--token-file",
        "my agent.token",
    ];
    let second = run(&site, &more).await;

    assert!(second.stderr.contains("outlasts its parent"), "{second:?}");
    assert_eq!(second.stdout.lines().count(), 1);
    let token = second.stdout.trim();
    assert_eq!(site.reason_for(token, "add").await, "");
    assert_eq!(site.upstream.last().header("x-auth-actor"), "ci/reviewer");
    assert_eq!(site.reason_for(token, "delete").await, "not-delegated");
}

#[tokio::test]
async fn a_mistake_names_its_fix_and_prints_no_token() {
    let site = Site::start("").await;
    let folder = &site.gateway.folder;
    folder.write("junk.token", "sgx_junk");
    let file = "tokens/alice.token";
    for (more, status, words) in [
        (
            &["--name", "a/b", "--token-file", file][..],
            2,
            "ASCII letters",
        ),
        (
            &["--name", "a", "--tool", "", "--token-file", file],
            2,
            "--tool",
        ),
        (
            &["--name", "a", "--ttl", "0s", "--token-file", file],
            2,
            "at least a second",
        ),
        (
            &["--name", "a", "--tool", "a b", "--token-file", file],
            1,
            "without spaces",
        ),
        (
            &["--name", "a", "--token-file", "junk.token"],
            1,
            "not issued here",
        ),
        (
            &["--name", "a", "--token-file", site.seat.as_str()],
            2,
            "the token itself",
        ),
        (&["--name", "a"], 2, "seatgate login"),
    ] {
        let output = run(&site, more).await;
        assert_eq!(
            (output.status, &*output.stdout),
            (Some(status), ""),
            "{output:?}"
        );
        assert!(output.stderr.contains(words), "{output:?}");
        assert!(!output.stderr.contains(&site.seat));
    }
    folder.write(
        "seatgate.toml",
        folder.read("seatgate.toml").replace("[agents]", ""),
    );
    site.gateway.event("reloaded the configuration").await;
    let output = run(&site, &["--name", "a", "--token-file", file]).await;
    assert!(output.stderr.contains("add [agents]"), "{output:?}");
}
