//! `seatgate seat` and `[seats]`.

use std::os::unix::fs::PermissionsExt;

use futures_util::future::join_all;
use serde_json::json;

use super::*;

#[tokio::test]
async fn a_minted_token_is_private_is_not_printed_and_names_its_seat_to_the_upstream() {
    let (folder, upstream) = site("plane = \"lab\"\nuser_prefix = \"agent.\"").await;
    let printed = seat(
        &folder,
        &["mint", "@alice", "bob", "--config", "seatgate.toml"],
    )
    .await;
    assert_eq!(
        printed,
        "minted alice in generation 1: tokens/alice.token\nminted bob in generation 1: tokens/bob.token\n"
    );
    let mode = |name| folder.path(name).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(
        [
            mode("tokens"),
            mode("tokens/alice.token"),
            mode("registry.json")
        ],
        [0o700, 0o600, 0o600]
    );

    let gateway = folder.serve().await;
    assert_eq!(
        gateway.ping(&token(&folder, "alice")).await.verdict(),
        SERVED
    );
    let stamped = ["user", "source", "issuer", "plane", "generation"]
        .map(|name| upstream.last().header(&format!("x-auth-{name}")));
    assert_eq!(
        stamped,
        [
            "agent.alice",
            "seat-token",
            "urn:seatgate:plane:lab",
            "lab",
            "1"
        ]
    );
}

#[tokio::test]
async fn list_shows_each_seats_state() {
    let (folder, _upstream) = site("").await;
    for args in [
        &["mint", "bob", "alice"][..],
        &["revoke", "bob"],
        &["rotate"],
    ] {
        seat(&folder, args).await;
    }
    let roster = roster(&folder).await;
    assert_eq!(
        json!([roster["plane"], roster["generation"], roster["revision"]]),
        json!(["local", 2, 3])
    );
    let seats = roster["seats"].as_array().unwrap().iter();
    let seats: Vec<_> = seats
        .map(|seat| json!([seat["name"], seat["status"], seat["generation"]]))
        .collect();
    assert_eq!(
        seats,
        [json!(["alice", "active", 2]), json!(["bob", "revoked", 1])]
    );
    assert!(
        seat(&folder, &["list"])
            .await
            .contains("\nbob    revoked  1 ")
    );
}

#[tokio::test]
async fn a_command_that_cannot_work_says_why_and_changes_nothing() {
    let (folder, _upstream) = site("").await;
    let fails = async |args: &[&str], status, cause: &str| {
        let output = folder.run(&[&["seat"], args].concat()).await;
        assert!(
            output.status == Some(status) && output.stderr.contains(cause),
            "{output:?}"
        );
    };
    fails(&["rotate"], 1, "`seat mint NAME` creates it").await;
    folder.mint("alice").await;
    let before = folder.read("registry.json");
    fails(&["mint", "bob", "alice"], 1, "already had a token").await;
    fails(&["mint", "../bob"], 2, "letters, digits").await;
    fails(&["revoke", "bob"], 1, "no seat \"bob\"").await;
    folder.configure("[seats]\nplane = \"other\"");
    fails(
        &["rotate"],
        2,
        "seatgate.toml:3: the registry belongs to the plane \"local\"",
    )
    .await;
    folder.configure("");
    fails(&["list"], 2, "add a [seats] table").await;
    assert_eq!(folder.read("registry.json"), before);
}

#[tokio::test]
async fn check_creates_no_file_and_names_a_bad_setting_without_its_password() {
    let (folder, _upstream) = site("").await;
    assert_eq!(folder.run(&["check"]).await.status, Some(0));
    assert_eq!(std::fs::read_dir(folder.path("")).unwrap().count(), 1);

    for (keys, cause) in [
        ("plane = \"a/b\"", ":6: a plane's name cannot be a path"),
        ("stale_grace = \"0s\"", ":6: the grace must be"),
        (
            "session_lease = \"5s\"",
            ":6: this has no effect without single_session",
        ),
        ("registry = \"redis\"", ":6: add a [redis] table"),
        (
            "[redis]\nurl = \"tcp://:hunter2@127.0.0.1\"",
            ":7: this is not a Redis URL",
        ),
        ("[redis]", "exactly one of url"),
    ] {
        let output = site(keys).await.0.run(&["check"]).await;
        assert!(
            output.status == Some(2) && output.stderr.contains(cause),
            "{output:?}"
        );
        assert!(!output.stderr.contains("hunter2"));
    }
}

#[tokio::test]
async fn concurrent_commands_lose_no_update() {
    let (folder, _upstream) = site("").await;
    seat(&folder, &["mint", "old0", "old1", "old2", "old3"]).await;
    let lines: Vec<String> = (0..4)
        .flat_map(|n| {
            [
                format!("mint new{n}"),
                format!("revoke old{n}"),
                "rotate".to_owned(),
            ]
        })
        .collect();
    join_all(
        lines
            .iter()
            .map(async |line| seat(&folder, &line.split(' ').collect::<Vec<_>>()).await),
    )
    .await;

    let roster = roster(&folder).await;
    assert_eq!([&roster["generation"], &roster["revision"]], [5, 13]);
    let gateway = folder.serve().await;
    for n in 0..4 {
        assert_eq!(
            gateway
                .ping(&token(&folder, &format!("new{n}")))
                .await
                .verdict(),
            SERVED
        );
        assert_eq!(
            gateway
                .ping(&token(&folder, &format!("old{n}")))
                .await
                .status,
            401
        );
    }
}

#[tokio::test]
async fn of_several_mints_of_one_seat_exactly_one_wins() {
    let (folder, _upstream) = site("").await;
    let outputs = join_all((0..6).map(|_| folder.run(&["seat", "mint", "alice"]))).await;
    assert_eq!(
        outputs
            .iter()
            .filter(|output| output.status == Some(0))
            .count(),
        1
    );
    assert_eq!(
        folder
            .serve()
            .await
            .ping(&token(&folder, "alice"))
            .await
            .verdict(),
        SERVED
    );
}
