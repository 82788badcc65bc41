//! The `state` key.

use std::os::unix::fs::PermissionsExt;

use super::*;

/// The names in `folder`, in order, without SQLite's side files and locks.
fn listing(folder: &Folder, name: &str) -> Vec<String> {
    let mut names = Vec::new();
    for entry in std::fs::read_dir(folder.path(name)).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        if !["-wal", "-shm", ".lock"]
            .iter()
            .any(|end| name.ends_with(end))
        {
            names.push(name);
        }
    }
    names.sort();
    names
}

#[tokio::test]
async fn state_puts_every_store_in_one_private_folder_unless_its_own_key_says_otherwise() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    let folder = Folder::with_config(&config(&issuer, &upstream, "state = 'var/state'", ""));
    let ci = folder.mint("ci").await;
    let gateway = folder.serve().await;
    assert_eq!(gateway.ping(&ci).await.verdict(), SERVED);
    assert_eq!(
        gateway.ping(&issuer.token("ada", AUDIENCE)).await.verdict(),
        SERVED
    );
    assert_eq!(folder.run(&["user", "block", "ada"]).await.status, Some(0));
    assert_eq!(
        listing(&folder, "var/state"),
        [
            "blocks.json",
            "pins.sqlite",
            "registry.json",
            "seatgate.secret"
        ]
    );
    assert_eq!(
        listing(&folder, "."),
        ["audit.jsonl", "seatgate.toml", "tokens", "var"]
    );
    let mode = folder.path("var/state").metadata().unwrap().permissions();
    assert_eq!(mode.mode() & 0o777, 0o700);

    let top = "state = 'state'\nuser_blocks = 'mine.json'";
    let other = Folder::with_config(&config(&issuer, &upstream, top, ""));
    let blocked = other.run(&["user", "block", "--unseen", "ada"]).await;
    assert_eq!(blocked.status, Some(0), "{blocked:?}");
    assert!(other.path("mine.json").exists() && !other.path("state/blocks.json").exists());
}

#[tokio::test]
async fn state_is_refused_until_the_old_files_are_moved_as_it_says() {
    let mut team = Team::start("").await;
    let ada = team.token("ada", &[]);
    assert_eq!(team.gateway.ping(&ada).await.verdict(), SERVED);
    team.run("user block ada").await;
    team.refuses(&ada, "user-blocked").await;

    team.folder.configure(&team.config("state = 'state'", ""));
    team.gateway.event("kept the old configuration").await;
    team.refuses(&ada, "user-blocked").await;
    team.gateway.signal(rustix::process::Signal::TERM);
    team.gateway.child.wait().await.unwrap();

    let files = [
        "blocks.json",
        "pins.sqlite",
        "registry.json",
        "seatgate.secret",
    ];
    for command in ["serve", "check", "seat mint other"] {
        let refused = team.attempt(command).await;
        assert_eq!(refused.status, Some(2), "{refused:?}");
        for text in files
            .iter()
            .chain(&["seatgate.toml:3", "move each of these into state"])
        {
            assert!(refused.stderr.contains(text), "{text}: {refused:?}");
        }
    }
    assert!(!team.folder.path("state").exists());

    std::fs::create_dir(team.folder.path("state")).unwrap();
    for file in files.iter().chain(&["pins.sqlite-wal", "pins.sqlite-shm"]) {
        let to = team.folder.path("state").join(file);
        _ = std::fs::rename(team.folder.path(file), to);
    }
    team.gateway = team.folder.serve().await;
    assert_eq!(team.gateway.ping(&team.ci).await.verdict(), SERVED);
    team.refuses(&ada, "user-blocked").await;
}

#[tokio::test]
async fn a_reload_that_changes_or_removes_state_lifts_no_block() {
    let issuer = Issuer::start().await;
    let upstream = Upstream::start().await;
    // There are no seats, since a missing registry would stop the reload by itself.
    let with = |top: &str| {
        let (source, route) = (issuer.table(), upstream.route());
        format!("{top}\n{source}{route}audiences = ['{AUDIENCE}']")
    };
    let folder = Folder::with_config(&with("state = 'state'"));
    let blocked = folder.run(&["user", "block", "--unseen", "ada"]).await;
    assert_eq!(blocked.status, Some(0), "{blocked:?}");
    let gateway = folder.serve().await;
    let ada = issuer.token("ada", AUDIENCE);

    for (refusals, top) in ["state = 'other'", ""].into_iter().enumerate() {
        folder.configure(&with(top));
        eventually("the reload is refused", async || {
            gateway.events("kept the old").len() > refusals
        })
        .await;
        assert_eq!(gateway.ping(&ada).await.verdict().1, "user-blocked");
    }
    folder.configure(&with("state = './state'"));
    gateway.event("reloaded").await;
    assert_eq!(gateway.ping(&ada).await.verdict().1, "user-blocked");
    assert_eq!(upstream.count(), 0);
}

#[tokio::test]
async fn the_mark_of_an_older_registry_is_reported_and_kept_until_any_backup_is_restored() {
    let mut team = Team::start("").await;
    let empty = Folder::with_config(&team.config("", ""));
    assert_eq!(empty.run(&["backup", "saved"]).await.status, Some(0));
    std::fs::copy(empty.path("saved"), team.folder.path("saved")).unwrap();
    let older = team.folder.read("registry.json");
    let kept = team.folder.mint("kept").await;
    assert_eq!(team.gateway.ping(&kept).await.verdict(), SERVED);
    team.folder.write("registry.json", &older);
    eventually("the mark is written", async || {
        team.folder.path("registry.json.lost").exists()
    })
    .await;
    team.gateway.child.kill().await.unwrap();

    std::fs::remove_file(team.folder.path("audit.jsonl")).unwrap();
    let report = team.attempt("doctor").await.stdout;
    assert!(report.contains("no gateway trusts it"), "{report}");
    std::fs::remove_file(team.folder.path("registry.json")).unwrap();
    let report = team.attempt("doctor").await.stdout;
    assert!(report.contains("a gateway has seen one"), "{report}");
    team.folder.write("registry.json", &older);

    team.folder.configure(&team.config("state = 'state'", ""));
    let refused = team.attempt("check").await.stderr;
    assert!(refused.contains("registry.json.lost"), "{refused}");
    team.folder.configure(&team.config("", ""));

    team.run("restore saved").await;
    team.gateway = team.folder.serve().await;
    assert_eq!(team.gateway.ping(&team.ci).await.verdict(), SERVED);
}

#[tokio::test]
async fn state_may_name_the_folder_where_the_files_already_are() {
    let team = Team::start("").await;
    team.reload("state = '.'", "").await;
    assert_eq!(team.gateway.ping(&team.ci).await.verdict(), SERVED);
}

#[tokio::test]
async fn a_state_that_names_no_place_is_explained() {
    let upstream = Upstream::start().await;
    for (value, fix) in [
        ("redis", "add [redis]"),
        ("redis://127.0.0.1:6379", "the URL in [redis]"),
        ("Redis", "in lower case"),
        ("~/state", "write the whole path"),
        (" ", "state is a folder"),
        ("seatgate.toml", "is a file"),
    ] {
        let config = format!("state = '{value}'\n[seats]\n{}", upstream.route());
        let refused = Folder::with_config(&config).run(&["check"]).await;
        assert_eq!(refused.status, Some(2), "{refused:?}");
        assert!(refused.stderr.contains(fix), "{refused:?}");
    }
}

#[tokio::test]
async fn commands_go_by_the_running_gateways_settings_while_the_file_is_broken() {
    let mut team = Team::start("").await;
    let faults: [(&str, Vec<u8>); 4] = [
        ("ada", team.config("deny_user = []", "").into()),
        ("bob", b"listen = \"127.0".into()),
        ("cy", b"\xff\xfe".into()),
        // This parses, and names a store that the gateway does not read.
        (
            "di",
            team.config("user_blocks = 'other.json'", "accept = ['nobody']")
                .into(),
        ),
    ];
    for (user, text) in faults {
        let token = team.token(user, &[]);
        assert_eq!(team.gateway.ping(&token).await.verdict(), SERVED);
        let refusals = team.gateway.events("kept the old").len();
        team.folder.write("seatgate.toml", text);
        eventually("the reload is refused", async || {
            team.gateway.events("kept the old").len() > refusals
        })
        .await;

        team.run("ready").await;
        assert!(team.run("who").await.contains(user));
        let blocked = team.attempt(&format!("user block {user}")).await;
        assert_eq!(blocked.status, Some(0), "{blocked:?}");
        assert!(blocked.stderr.contains("the running gateway's settings"));
        team.refuses(&token, "user-blocked").await;
        let event = team
            .line(&format!("--event user-block --user {user}"))
            .await;
        assert_eq!(event["caller"], user);
    }
    team.folder.configure("typo");
    team.run("seat revoke ci").await;
    team.refuses(&team.ci, "revoked-token").await;
    team.run("backup all.backup").await;
    assert_eq!(team.attempt("check").await.status, Some(2));

    team.gateway.child.kill().await.unwrap();
    for command in ["user block ada", "who", "audit", "ready"] {
        let refused = team.attempt(command).await;
        assert_eq!(refused.status, Some(2), "{refused:?}");
        assert!(refused.stderr.contains("seatgate.toml:2"), "{refused:?}");
    }
}
