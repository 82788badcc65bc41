use super::*;

#[tokio::test]
async fn under_the_blocked_policy_a_sender_needs_a_grant_or_a_message() {
    let world = World::new(ReplyPolicy::Blocked);
    let alice = world.join("alice").await;
    let bob = world.join("bob").await;
    let carol = world.join("carol").await;
    assert!(is_unauthorized(world.send(&alice, "bob").await));
    world
        .graph
        .grant(&bob, "alice", Scope::CanReplyTo)
        .await
        .unwrap();
    assert!(is_unauthorized(world.send(&bob, "alice").await));
    world.send(&alice, "bob").await.unwrap();
    world.send(&bob, "alice").await.unwrap();
    assert!(is_unauthorized(world.send(&bob, "carol").await));
    world.send(&carol, "AGENT:*").await.unwrap();
    world.send(&bob, "carol").await.unwrap();
}

#[tokio::test]
async fn a_block_beats_everything_in_one_direction_until_it_is_revoked() {
    for policy in [ReplyPolicy::Open, ReplyPolicy::Blocked] {
        let world = World::new(policy);
        let alice = world.join("alice").await;
        let bob = world.join("bob").await;
        for (granter, to, scope) in [
            (&bob, "alice", Scope::BlockedBy),
            (&bob, "alice", Scope::CanReplyTo),
            (&alice, "bob", Scope::CanReplyTo),
            (&alice, "alice", Scope::BlockedBy),
        ] {
            world.graph.grant(granter, to, scope).await.unwrap();
        }
        world.send(&bob, "alice").await.unwrap();
        assert_eq!(
            world.graph.revoke(&alice, "bob", Scope::BlockedBy).await,
            Ok(false)
        );
        assert!(is_unauthorized(world.send(&alice, "bob").await));
        for to in ["AGENT:*", "role:reviewer", "human:bob", "alice"] {
            world.send(&alice, to).await.unwrap();
        }
        assert_eq!(
            world.graph.revoke(&bob, "alice", Scope::BlockedBy).await,
            Ok(true)
        );
        world.send(&alice, "bob").await.unwrap();
    }
}

#[tokio::test]
async fn bad_input_is_refused_and_changes_nothing() {
    let world = World::new(ReplyPolicy::Open);
    let alice = world.join("alice").await;
    let id = world.send(&alice, "role:reviewer").await.unwrap();
    let writes = world.writes();
    for to in ["nobody", "Alice", "AGENT:alice", "' OR 1=1 --", &id] {
        assert!(
            matches!(world.send(&alice, to).await, Err(Error::UnknownIdentity(_))),
            "{to}"
        );
    }
    for to in ["nobody", "AGENT:*", "role:reviewer", &id] {
        assert!(matches!(
            world.graph.grant(&alice, to, Scope::BlockedBy).await,
            Err(Error::UnknownIdentity(_))
        ));
        assert!(matches!(
            world.graph.revoke(&alice, to, Scope::BlockedBy).await,
            Err(Error::UnknownIdentity(_))
        ));
    }
    let with = |key: &str, value| Draft {
        details: [(key.to_owned(), value)].into_iter().collect(),
        ..Draft::new("alice", "", "")
    };
    let drafts =
        ["", "@", "role:", "role:a\nb", &"x".repeat(2000)].map(|to| Draft::new(to, "", ""));
    let deep = (0..33).fold(json!(1), |inner, _| json!([inner]));
    let more = [
        with("from", json!("@bob")),
        with("task", deep),
        with("task", json!("x".repeat(256 << 10))),
    ];
    for draft in drafts.into_iter().chain(more) {
        assert!(matches!(
            world.graph.send(&alice, draft).await,
            Err(Error::Invalid(_))
        ));
    }
    assert!(
        "can_reply_to"
            .parse::<Scope>()
            .unwrap_err()
            .to_string()
            .contains("CAN_REPLY_TO")
    );
    assert!(Page::new(Some(0), None).is_err() && Page::new(None, Some(u32::MAX)).is_err());
    assert_eq!(
        world.send(&person("bob").into(), "alice").await,
        Err(Error::Unbound)
    );
    assert_eq!(world.writes(), writes);
}

#[tokio::test]
async fn each_reader_marks_a_broadcast_for_themselves_and_a_delegate_marks_nothing() {
    let world = World::new(ReplyPolicy::Open);
    let alice = world.join("alice").await;
    let bob = world.join("bob").await;
    let all = world.send(&alice, "AGENT:*").await.unwrap();
    let direct = world.send(&alice, "bob").await.unwrap();
    let carol = world.join("carol").await;
    world
        .graph
        .grant(&bob, "carol", Scope::CanReadInboxOf)
        .await
        .unwrap();
    for (reader, id) in [(&carol, &direct), (&alice, &direct), (&alice, &all)] {
        assert!(is_unauthorized(world.graph.mark_read(reader, id).await));
    }
    for id in [&all, &direct] {
        let at = world.graph.mark_read(&bob, id).await.unwrap();
        assert_eq!(world.graph.mark_read(&bob, id).await.unwrap(), at);
    }
    let only = |read| MailQuery {
        read: Some(read),
        ..MailQuery::default()
    };
    assert_eq!(
        world.list(&bob, only(true)).await.unwrap(),
        [direct, all.clone()]
    );
    assert_eq!(world.list(&bob, only(false)).await, Ok(vec![]));
    assert_eq!(world.list(&carol, only(false)).await.unwrap(), [all]);
}

#[tokio::test]
async fn pages_hold_each_message_once_and_filters_narrow_them() {
    let world = World::new(ReplyPolicy::Open);
    let alice = world.join("alice").await;
    let bob = world.join("bob").await;
    let mut sent = Vec::new();
    for (from, to) in [
        (&bob, "alice"),
        (&alice, "alice"),
        (&bob, "AGENT:*"),
        (&alice, "bob"),
    ]
    .repeat(3)
    {
        sent.insert(0, world.send(from, to).await.unwrap());
    }
    let mut listed = Vec::new();
    let mut offset = Some(0);
    while offset.is_some() {
        let page = Page::new(Some(4), offset).unwrap();
        let query = MailQuery {
            folder: Folder::All,
            page,
            ..MailQuery::default()
        };
        let page = world.graph.messages(&alice, query).await.unwrap();
        assert!(page.items.len() == 4 && page.items.iter().all(|mail| mail.body.is_none()));
        listed.extend(page.items.into_iter().map(|mail| mail.message_id));
        offset = page.next_offset;
    }
    assert_eq!(listed, sent);

    let mut draft = Draft::new("alice", "", "");
    draft.details =
        serde_json::from_value(json!({"partOfThread": "t", "taggedConcepts": ["a", "b"]})).unwrap();
    world.graph.send(&bob, draft).await.unwrap();
    let any = MailQuery::default;
    for (query, count) in [
        (
            MailQuery {
                from: Some("bob".into()),
                ..any()
            },
            7,
        ),
        (
            MailQuery {
                thread: Some("t".into()),
                ..any()
            },
            1,
        ),
        (
            MailQuery {
                concepts: vec!["b".into(), "a".into()],
                ..any()
            },
            1,
        ),
        (
            MailQuery {
                concepts: vec!["a".into(), "c".into()],
                ..any()
            },
            0,
        ),
        (
            MailQuery {
                owner: Some("AGENT:*".into()),
                ..any()
            },
            3,
        ),
    ] {
        assert_eq!(world.list(&alice, query).await.unwrap().len(), count);
    }
}

#[tokio::test]
async fn all_five_scopes_are_granted_once_and_listed_for_both_parties_only() {
    let world = World::new(ReplyPolicy::Open);
    let alice = world.join("alice").await;
    let bob = world.join("bob").await;
    let carol = world.join("carol").await;
    for scope in Scope::ALL {
        assert_eq!(world.graph.grant(&bob, "@@alice", scope).await, Ok(true));
        assert_eq!(world.graph.grant(&bob, "alice", scope).await, Ok(false));
    }
    assert_eq!(
        world.count("Edges WHERE user_id = 'bob' AND source = '@alice' AND target = '@bob'"),
        5
    );
    for party in [&alice, &bob] {
        let page = world
            .graph
            .permissions(party, Page::new(Some(3), Some(1)).unwrap())
            .await
            .unwrap();
        assert_eq!(
            page.items
                .iter()
                .map(|grant| grant.scope)
                .collect::<Vec<_>>(),
            Scope::ALL[1..4]
        );
        assert_eq!(page.next_offset, Some(4));
    }
    assert_eq!(
        world
            .graph
            .permissions(&carol, Page::default())
            .await
            .unwrap()
            .items,
        []
    );
}

#[tokio::test]
async fn listing_an_inbox_takes_the_same_steps_however_much_mail_others_have() {
    let world = World::new(ReplyPolicy::Open);
    let alice = world.join("alice").await;
    let bob = world.join("bob").await;
    let _ = world.join("carol").await;
    for to in ["alice", "AGENT:*"].repeat(5) {
        world.send(&bob, to).await.unwrap();
    }
    let db = world.db();
    let steps_after = |more: usize| {
        db.execute_batch("BEGIN").unwrap();
        for _ in 0..more {
            mailbox::deliver(&db, &bob.bound().unwrap(), "@carol", json!({})).unwrap();
        }
        db.execute_batch("COMMIT").unwrap();
        let query = MailQuery {
            read: Some(false),
            from: Some("@bob".into()),
            ..MailQuery::default()
        };
        assert_eq!(
            listing::list(&db, &alice.bound().unwrap(), "@alice", &query)
                .unwrap()
                .items
                .len(),
            10
        );
        let statement = db.prepare_cached(&listing::newest()).unwrap();
        assert_eq!(statement.get_status(rusqlite::StatementStatus::Sort), 0);
        statement.reset_status(rusqlite::StatementStatus::VmStep)
    };
    let few = steps_after(10);
    let many = steps_after(1000);
    assert!(few > 0 && few == many, "{few} and {many}");

    let mut plan = db
        .prepare(&format!("EXPLAIN QUERY PLAN {}", permission::GRANTS))
        .unwrap();
    let plan = plan
        .query_map(("@alice", "[]", 1), |row| row.get::<_, String>(3))
        .unwrap();
    let reads: Vec<String> = plan
        .map(Result::unwrap)
        .filter(|step| step.contains("Edges"))
        .collect();
    assert!(
        reads.len() == 2 && reads.iter().all(|step| step.ends_with("AND type=?)")),
        "{reads:?}"
    );
}
