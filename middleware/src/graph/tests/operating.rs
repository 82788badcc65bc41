use super::*;

#[tokio::test]
async fn a_seed_opens_a_roles_inbox_and_never_overwrites_a_seeded_node() {
    let world = World::new(ReplyPolicy::Blocked);
    let bob = world.join("bob").await;
    let seed = |name| {
        json!({
            "identity": [{"login": "@ada", "displayName": name}, {"login": "bob", "modelFamily": name}],
            "grant": [grant("bob", "CAN_READ_INBOX_OF", "role:reviewer")],
        })
    };
    assert_eq!(world.seed(seed("first")).unwrap().seeded, ["@ada", "@bob"]);
    let writes = world.writes();
    assert_eq!(world.seed(seed("second")).unwrap().kept, ["@ada", "@bob"]);
    assert_eq!(world.writes(), writes);
    assert_eq!(world.node("@bob")["properties"]["modelFamily"], "first");

    let ada = world.join("ada").await;
    let id = world.send(&ada, "role:reviewer").await.unwrap();
    assert_eq!(world.inbox(&bob, "role:reviewer").await.unwrap(), [id]);
    assert!(is_unauthorized(world.inbox(&ada, "role:reviewer").await));
    world
        .seed(json!({"revoke": [grant("bob", "CAN_READ_INBOX_OF", "role:reviewer")]}))
        .unwrap();
    assert!(is_unauthorized(world.inbox(&bob, "role:reviewer").await));
}

#[test]
fn a_seed_with_one_bad_entry_changes_nothing() {
    let world = World::new(ReplyPolicy::Open);
    let ada = json!({"login": "ada"});
    let good = grant("ada", "CAN_REPLY_TO", "role:r");
    for seed in [
        json!({"identity": [ada, {"login": "@ada"}]}),
        json!({"identity": [ada], "grant": [good, grant("nobody", "CAN_REPLY_TO", "ada")]}),
        json!({"identity": [ada], "grant": [grant("ada", "CAN_REPLY_TO", "nobody")]}),
        json!({"identity": [ada], "revoke": [grant("ada", "CAN_REPLY_TO", "nobody")]}),
        json!({"identity": [ada], "grant": [good], "revoke": [good]}),
    ] {
        assert!(world.seed(seed.clone()).is_err(), "{seed}");
    }
    assert_eq!(world.writes(), 0);
}

#[test]
fn a_seed_that_fails_neither_creates_a_graph_nor_adds_to_memory_cores() {
    let world = World::new(ReplyPolicy::Open);
    let additions = "DROP TABLE SeatgatePins; DELETE FROM SchemaVersion WHERE id = 'seatgate'";
    world.db().execute_batch(additions).unwrap();
    let seed =
        json!({"identity": [{"login": "ada"}], "grant": [grant("bob", "CAN_REPLY_TO", "ada")]});
    let seed: Seed = serde_json::from_value(seed).unwrap();
    let new = world.folder.path().join("new");
    for path in [world.path(), new.join("graph.sqlite")] {
        assert_eq!(seed.apply(path), Err(Error::UnknownIdentity("@bob".into())));
    }
    assert_eq!((new.exists(), world.count("SchemaVersion")), (false, 1));
}

/// `@opus` and `@op` are aliases of `@ada`, and `@stray` is a leftover.
async fn tangled() -> (World, Migration, String) {
    let world = World::new(ReplyPolicy::Open);
    let bob = world.join("bob").await;
    let opus = world.join("opus").await;
    for name in ["ada", "op", "stray"] {
        world.join(name).await;
    }
    for (to, scope) in [
        ("opus", Scope::CanReplyTo),
        ("ada", Scope::CanReplyTo),
        ("opus", Scope::CanReadInboxOf),
        ("op", Scope::CanReadInboxOf),
        ("stray", Scope::CanReplyTo),
    ] {
        world.graph.grant(&bob, to, scope).await.unwrap();
    }
    world
        .graph
        .grant(&opus, "bob", Scope::CanReplyTo)
        .await
        .unwrap();
    let id = world.send(&bob, "opus").await.unwrap();
    let aliases = [("opus", "ada"), ("@op", "@ada"), ("bob", "missing")];
    let migration = aliases
        .into_iter()
        .try_fold(Migration::default(), |all, (old, new)| all.alias(old, new));
    (world, migration.unwrap().purge("stray").unwrap(), id)
}

fn lines(changes: Result<Vec<Change>, Error>) -> Vec<String> {
    changes.unwrap().iter().map(ToString::to_string).collect()
}

#[tokio::test]
async fn a_migration_does_what_its_plan_says_once() {
    let (world, migration, id) = tangled().await;
    let writes = world.writes();
    let plan = lines(migration.plan(world.path()));
    assert_eq!(world.writes(), writes);
    assert_eq!(
        plan,
        [
            "skip @bob: the canonical node @missing is missing, so seed it first",
            "rewrite edge @op CAN_READ_INBOX_OF @bob as @ada CAN_READ_INBOX_OF @bob",
            "drop duplicate edge @opus CAN_REPLY_TO @bob",
            "drop duplicate edge @opus CAN_READ_INBOX_OF @bob",
            "rewrite edge @bob CAN_REPLY_TO @opus as @bob CAN_REPLY_TO @ada",
            &format!("rewrite edge {id} SENT_TO @opus as {id} SENT_TO @ada"),
            "drop edge @stray CAN_REPLY_TO @bob with its purged node",
            "delete node @op",
            "delete node @opus",
            "delete node @stray",
        ]
    );
    assert_eq!(lines(migration.apply(world.path())), plan);
    assert_eq!(
        world.count("Edges WHERE data LIKE '%opus%' OR user_id = 'opus'"),
        0
    );
    assert_eq!(
        world.count("Edges WHERE source != data ->> 'source' OR target != data ->> 'target'"),
        0
    );
    assert_eq!(world.node(&id)["properties"]["to"], "@ada");
    assert_eq!(
        world.inbox(&world.join("ada").await, "ada").await.unwrap(),
        [id]
    );

    let writes = world.writes();
    assert!(
        migration
            .apply(world.path())
            .unwrap()
            .iter()
            .all(Change::is_skip)
    );
    assert_eq!(world.writes(), writes);
}

#[tokio::test]
async fn a_migration_that_fails_at_its_last_step_changes_nothing() {
    let (world, migration, _) = tangled().await;
    let trap = "CREATE TRIGGER trap BEFORE DELETE ON Nodes WHEN OLD.id = '@stray' BEGIN SELECT RAISE(FAIL, 'no'); END";
    world.db().execute_batch(trap).unwrap();
    let writes = world.writes();
    assert!(migration.apply(world.path()).is_err());
    assert_eq!(world.writes(), writes);
}

#[test]
fn a_migration_that_contradicts_itself_is_refused() {
    let start = || Migration::default().alias("a", "b").unwrap();
    for (old, canonical) in [
        ("a", "c"),
        ("b", "c"),
        ("c", "a"),
        ("c", "@c"),
        ("c", "AGENT:*"),
        ("", "b"),
    ] {
        assert!(
            matches!(start().alias(old, canonical), Err(Error::Invalid(_))),
            "{old}={canonical}"
        );
    }
    for id in ["a", "@b", "AGENT:*"] {
        assert!(matches!(start().purge(id), Err(Error::Invalid(_))), "{id}");
    }
}
