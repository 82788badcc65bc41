use std::sync::Barrier;

use super::*;
use crate::mcp::refusal::Refusal;

/// A dump of a file that the first release wrote. Every release has to open it, so it never changes.
const VERSION_1: &str = include_str!("version-1.sql");

#[tokio::test]
async fn a_graph_of_version_1_keeps_its_pins_grants_and_mail() {
    let world = World::restored(VERSION_1, ReplyPolicy::Blocked);
    let alice = world.join("alice").await;
    let bob = world.join("bob").await;
    let newcomer = identity(
        "sso",
        Principal::new("https://sso.example", "another", "alice"),
    );
    assert_eq!(
        world.layer().bind(&newcomer).await,
        Err(Refusal::IdentityCollision)
    );
    assert_eq!(world.inbox(&alice, "role:reviewer").await.unwrap().len(), 1);
    assert!(is_unauthorized(world.inbox(&bob, "alice").await));

    let inbox = world
        .graph
        .messages(&bob, MailQuery::default())
        .await
        .unwrap()
        .items;
    let seen: Vec<_> = inbox
        .iter()
        .map(|mail| (&*mail.from, &*mail.to, mail.read_at.is_some()))
        .collect();
    assert_eq!(
        seen,
        [("@alice", "AGENT:*", true), ("@alice", "@bob", false)]
    );
    assert_eq!(
        world
            .graph
            .message(&bob, &inbox[1].message_id)
            .await
            .unwrap()
            .body
            .unwrap(),
        "body"
    );
    world.send(&bob, "alice").await.unwrap();
}

#[test]
fn a_file_that_is_not_a_graph_of_this_version_is_refused_and_left_alone() {
    let newer =
        |part| format!("{VERSION_1} UPDATE SchemaVersion SET version = 2 WHERE id = '{part}';");
    for (sql, cause) in [
        (None, "not an identity graph"),
        (
            Some("CREATE TABLE accounts (id)".to_owned()),
            "not an identity graph",
        ),
        (
            Some("CREATE TABLE Nodes (id); CREATE TABLE Edges (id)".to_owned()),
            "not an identity graph",
        ),
        (Some(newer("graph")), "graph schema version 2"),
        (Some(newer("seatgate")), "seatgate schema version 2"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        match sql {
            Some(sql) => Connection::open(&path)
                .unwrap()
                .execute_batch(&sql)
                .unwrap(),
            None => std::fs::write(&path, "some notes\n").unwrap(),
        }
        let before = std::fs::read(&path).unwrap();
        let migration = Migration::default().purge("alice").unwrap();
        for error in [
            Graph::open(&path).err(),
            Graph::open_read_only(&path).err(),
            migration.apply(&path).err(),
        ] {
            assert!(
                matches!(&error, Some(Error::File(text)) if text.contains(cause)),
                "{error:?}"
            );
        }
        assert!(Graph::diagnose(&path)[0].fix.is_some());
        assert!(std::fs::read(&path).unwrap() == before);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}

#[tokio::test]
async fn looking_at_a_graph_leaves_no_trace() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("graph.sqlite");
    for files in [0, 1] {
        let before = std::fs::read(&path).ok();
        let graph = Graph::open_read_only(&path).unwrap();
        let verdict = BindLayer::new(&graph)
            .auto_provision(["sso"])
            .bind(&person("alice"))
            .await;
        assert_eq!(verdict, Ok(Some("@alice".into())));
        assert!(matches!(
            graph.unpin("alice").await,
            Err(Error::Unavailable(_))
        ));
        drop(graph);
        assert_eq!(Graph::diagnose(&path)[0].fix, None);
        assert!(std::fs::read(&path).ok() == before);
        assert_eq!(folder.path().read_dir().unwrap().count(), files);
        Graph::open(&path).unwrap();
    }
}

#[test]
fn eight_openers_of_a_missing_file_make_one_private_graph_in_wal_mode() {
    for _ in 0..10 {
        let folder = tempfile::tempdir().unwrap();
        let start = Barrier::new(8);
        let path = folder.path().join("new/graph.sqlite");
        std::thread::scope(|threads| {
            for _ in 0..8 {
                threads.spawn(|| {
                    start.wait();
                    Graph::open(&path).unwrap();
                });
            }
        });
        let mode = Connection::open(&path)
            .unwrap()
            .query_row("PRAGMA journal_mode", [], |row| row.get::<_, String>(0));
        assert_eq!(mode.unwrap(), "wal");
        #[cfg(unix)]
        assert_eq!(
            std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777,
            0o600
        );
    }
}

#[tokio::test]
async fn a_message_that_only_javascript_can_read_does_not_close_the_inbox() {
    let world = World::new(ReplyPolicy::Open);
    let alice = world.join("alice").await;
    let id = world.send(&alice, "alice").await.unwrap();
    world
        .db()
        .execute_batch(r#"UPDATE Nodes SET data = replace(data, '"body"', '"\ud800"')"#)
        .unwrap();
    assert_eq!(world.inbox(&alice, "alice").await.unwrap(), [id]);
}
