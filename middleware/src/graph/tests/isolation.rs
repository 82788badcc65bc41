//! Random operations by several tenants, against the rules written out over plain lists.

use std::collections::HashSet;

use proptest::prelude::*;

use super::*;

const TENANTS: usize = 4;
const ADDRESSES: [&str; 7] = ["@a", "@b", "@c", "@d", "role:r", "human:a", "AGENT:*"];
const EVERYONE: usize = 6;

#[derive(Clone, Copy, Debug)]
enum Action {
    Grant(Scope),
    Revoke(Scope),
    Send,
    /// The operator opens the inbox at the address to the actor.
    Open,
}

#[derive(Default)]
struct Model {
    grants: HashSet<(usize, Scope, usize)>,
    mail: Vec<(String, usize, usize)>,
}

impl Model {
    fn may_send(&self, policy: ReplyPolicy, from: usize, to: usize) -> bool {
        let has = |scope| self.grants.contains(&(from, scope, to));
        let was_reached = self
            .mail
            .iter()
            .any(|(_, by, at)| *by == to && [from, EVERYONE].contains(at));
        to >= TENANTS
            || to == from
            || !has(Scope::BlockedBy)
                && (policy == ReplyPolicy::Open || has(Scope::CanReplyTo) || was_reached)
    }

    fn may_read(&self, reader: usize, owner: usize) -> bool {
        [reader, EVERYONE].contains(&owner)
            || self
                .grants
                .contains(&(reader, Scope::CanReadInboxOf, owner))
    }

    fn listing(&self, reader: usize, owner: usize, folder: Folder) -> Option<Vec<String>> {
        let is_listed = |by: usize, at: usize| {
            let is_received = at == owner || at == EVERYONE && owner < TENANTS && by != owner;
            folder != Folder::Outbox && is_received || folder != Folder::Inbox && by == owner
        };
        let listed = self
            .mail
            .iter()
            .rev()
            .filter(|(_, by, at)| is_listed(*by, *at));
        (self.may_read(reader, owner) && (folder == Folder::Inbox || owner == reader))
            .then(|| listed.map(|(id, ..)| id.clone()).collect())
    }
}

async fn play(policy: ReplyPolicy, script: Vec<(usize, Action, usize)>) {
    let world = World::new(policy);
    let mut model = Model::default();
    let mut tenants = Vec::new();
    for node in &ADDRESSES[..TENANTS] {
        tenants.push(world.join(&node[1..]).await);
    }
    for (actor, action, other) in script {
        let me = &tenants[actor];
        let to = ADDRESSES[other];
        match action {
            Action::Grant(scope) => {
                let expected =
                    (other < TENANTS).then(|| model.grants.insert((other, scope, actor)));
                assert_eq!(world.graph.grant(me, to, scope).await.ok(), expected);
            }
            Action::Revoke(scope) => {
                let expected =
                    (other < TENANTS).then(|| model.grants.remove(&(other, scope, actor)));
                assert_eq!(world.graph.revoke(me, to, scope).await.ok(), expected);
            }
            Action::Send => {
                let sent = world.send(me, to).await;
                assert_eq!(sent.is_ok(), model.may_send(policy, actor, other));
                model.mail.extend(sent.map(|id| (id, actor, other)));
            }
            Action::Open => {
                let seeded = world
                    .seed(json!({"grant": [grant(ADDRESSES[actor], "CAN_READ_INBOX_OF", to)]}));
                assert_eq!(seeded.is_ok(), other != EVERYONE);
                model
                    .grants
                    .extend(seeded.map(|_| (actor, Scope::CanReadInboxOf, other)));
            }
        }
        // The one whose access has just changed, or else any.
        read_everything(&world, &model, &tenants, other % TENANTS).await;
    }
    for reader in 0..TENANTS {
        read_everything(&world, &model, &tenants, reader).await;
    }
}

async fn read_everything(world: &World, model: &Model, tenants: &[Tenant], reader: usize) {
    let me = &tenants[reader];
    for (id, by, at) in &model.mail {
        assert_eq!(
            world.graph.message(me, id).await.is_ok(),
            *by == reader || model.may_read(reader, *at)
        );
    }
    for (owner, address) in ADDRESSES.into_iter().enumerate() {
        for folder in [Folder::Inbox, Folder::Outbox, Folder::All] {
            let query = MailQuery {
                owner: Some(address.into()),
                folder,
                ..MailQuery::default()
            };
            assert_eq!(
                world.list(me, query).await.ok(),
                model.listing(reader, owner, folder)
            );
        }
    }
    let listed = world
        .graph
        .permissions(me, Page::default())
        .await
        .unwrap()
        .items;
    let at = |node: &str| {
        ADDRESSES
            .iter()
            .position(|address| *address == node)
            .unwrap()
    };
    let listed: HashSet<_> = listed
        .iter()
        .map(|grant| (at(&grant.grantee), grant.scope, at(&grant.granter)))
        .collect();
    assert_eq!(
        listed,
        model
            .grants
            .iter()
            .copied()
            .filter(|(a, _, b)| [*a, *b].contains(&reader))
            .collect()
    );
}

fn action() -> impl Strategy<Value = Action> {
    let scope = || prop::sample::select([&Scope::ALL[..], &Scope::ALL[..3]].concat());
    prop_oneof![
        6 => scope().prop_map(Action::Grant),
        4 => scope().prop_map(Action::Revoke),
        8 => Just(Action::Send),
        1 => Just(Action::Open),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, ..crate::base::test_support::seeded() })]

    #[test]
    fn tenants_read_and_send_exactly_what_the_rules_allow(
        policy in prop::sample::select(&[ReplyPolicy::Open, ReplyPolicy::Blocked][..]),
        script in prop::collection::vec((0..TENANTS, action(), 0..ADDRESSES.len()), 1..48),
    ) {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(play(policy, script));
    }
}

proptest! {
    #![proptest_config(crate::base::test_support::seeded())]

    #[test]
    fn every_spelling_of_a_name_is_one_target(name in "[^@:]{1,20}", text in "[@:a\\PC]{0,6}") {
        for spelling in [name.clone(), format!("@{name}"), format!("@@{name}")] {
            prop_assert_eq!(normalize_target(&spelling), format!("@{name}"));
        }
        let target = normalize_target(&text);
        prop_assert!(target.starts_with('@') || target == text && text.contains(':'));
    }
}
