use serde_json::json;

use super::{identities, identity};
use crate::support::Folder;

const SEED: &str = r#"[[identity]]
login = "ada"
displayName = "Ada"
modelFamily = "claude"

[[identity]]
login = "@opus"

[[grant]]
grantee = "opus"
granter = "role:reviewer"
scope = "CAN_READ_INBOX_OF"
"#;

async fn seeded() -> Folder {
    let folder = Folder::with_config("[graph]\npath = \"graph.sqlite\"\n");
    folder.write("seed.toml", SEED);
    identity(&folder, &["seed", "seed.toml"]).await;
    folder
}

fn bytes(folder: &Folder) -> Vec<u8> {
    std::fs::read(folder.path("graph.sqlite")).unwrap()
}

#[tokio::test]
async fn seeding_again_changes_nothing_however_the_file_was_saved() {
    let folder = seeded().await;
    let before = bytes(&folder);
    folder.write(
        "seed.toml",
        format!("\u{feff}{}", SEED.replace('\n', " \r\n")),
    );
    assert!(
        identity(&folder, &["seed", "seed.toml"])
            .await
            .ends_with("nothing changed\n")
    );
    assert!(bytes(&folder) == before);
    assert_eq!(
        identity(&folder, &["list"]).await,
        "@ada  \"Ada\"  agent  seeded\n@opus  \"opus\"  agent  seeded\n  CAN_READ_INBOX_OF role:reviewer\n"
    );
}

#[tokio::test]
async fn a_bad_seed_names_its_fault_and_changes_nothing() {
    let folder = seeded().await;
    let before = bytes(&folder);
    for (good, bad, cause) in [
        (
            "CAN_READ_INBOX_OF",
            "ADMIN",
            "seed.toml:12: \"ADMIN\" is not a scope",
        ),
        ("displayName", "name", "seed.toml:3: unknown field `name`"),
        ("\"@opus\"", "\"\"", "seed.toml:7: \"\" is not a login"),
        ("\"opus\"", "\"nobody\"", "there is no identity \"@nobody\""),
    ] {
        folder.write(
            "seed.toml",
            SEED.replace("\"ada\"", "\"new\"").replace(good, bad),
        );
        let output = folder.run(&["identity", "seed", "seed.toml"]).await;
        assert!(
            output.status == Some(2) && output.stderr.contains(cause),
            "{output:?}"
        );
    }
    assert!(bytes(&folder) == before);
}

#[tokio::test]
async fn normalize_plans_then_applies_then_does_nothing() {
    let folder = seeded().await;
    let before = bytes(&folder);
    let args = [
        "normalize",
        "--db",
        "graph.sqlite",
        "--alias",
        "@opus=@ada",
        "--apply",
    ];
    let plan = identity(&folder, &args[..5]).await;
    assert!(
        plan.contains("delete node @opus\nchanges planned: 2"),
        "{plan}"
    );
    assert!(bytes(&folder) == before);

    assert!(identity(&folder, &args).await.contains("restart"));
    let [ada] = &identities(&folder).await[..] else {
        panic!("there should be one node")
    };
    assert_eq!(
        ada["grants"],
        json!([{"grantee": "@ada", "granter": "role:reviewer", "scope": "CAN_READ_INBOX_OF"}])
    );
    let after = bytes(&folder);
    assert!(identity(&folder, &args).await.contains("no-op"));
    assert!(bytes(&folder) == after);
}

#[tokio::test]
async fn bad_usage_is_status_2_and_creates_no_file() {
    let folder = Folder::with_config("");
    folder.write("seed.toml", SEED.replace("\"opus\"", "\"nobody\""));
    for (args, cause) in [
        ("list", "add [graph]"),
        ("normalize --db x", "--alias"),
        ("normalize --db x --alias opus", "OLD=NEW"),
        (
            "normalize --db x --alias a=b --alias b=c",
            "both an alias and canonical",
        ),
        (
            "normalize --db x --purge a --apply",
            "no identity graph at x",
        ),
        (
            "normalize --db seatgate.toml --purge a --apply",
            "is not an identity graph",
        ),
        ("list --db x", "no identity graph at x"),
        ("seed seed.toml --db x", "there is no identity \"@nobody\""),
        ("unpin a --db x", "no identity graph at x"),
        ("seed missing.toml --db x", "cannot read missing.toml"),
    ] {
        let output = folder
            .run(
                &["identity"]
                    .into_iter()
                    .chain(args.split(' '))
                    .collect::<Vec<_>>(),
            )
            .await;
        assert!(
            output.status == Some(2) && output.stderr.contains(cause),
            "{output:?}"
        );
    }
    assert_eq!(folder.path("").read_dir().unwrap().count(), 2);
}
