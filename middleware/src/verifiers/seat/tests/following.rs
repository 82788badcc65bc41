//! How a verifier follows its registry.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::*;
use crate::store::tests::MemoryBackend;

#[tokio::test]
async fn a_token_works_as_soon_as_it_is_minted() {
    let site = Site::new();
    for name in ["alice", "bob"] {
        assert_eq!(verdict(&site.verifier, &site.mint(name).await).await, name);
    }
    let seats = site.registry.rotate().await.unwrap();
    assert_eq!(
        verdict(&site.verifier, seats[0].expose_token()).await,
        "alice"
    );
    let status = site.verifier.status();
    assert_eq!((status.ready, status.generation), (true, Some(2)));
}

#[tokio::test(start_paused = true)]
async fn a_revocation_is_announced_within_a_second_and_nothing_else_is() {
    let site = Site::new();
    let token = site.mint("alice").await;
    assert_eq!(site.verdict(&token).await, "alice");
    assert!(
        timeout(Duration::from_secs(2), site.verifier.changed())
            .await
            .is_err()
    );

    let changed = site.verifier.changed();
    let start = Instant::now();
    site.registry.revoke("alice").await.unwrap();
    changed.await;
    assert_eq!(verdict(&site.verifier, &token).await, "revoked-token");
    assert!(start.elapsed() < Duration::from_millis(500));
}

#[tokio::test]
async fn a_restored_copy_cannot_undo_a_revocation_even_once_its_revision_has_caught_up() {
    let site = Site::new();
    let token = site.mint("alice").await;
    let copy = site.read();
    site.registry.revoke("alice").await.unwrap();
    let newest = site.read();
    assert_eq!(site.verdict(&token).await, "revoked-token");

    site.write(copy);
    for name in ["bob", "carol", "dave"] {
        assert_eq!(site.verdict(&token).await, "store-unavailable");
        site.mint(name).await;
    }
    site.write(newest);
    assert_eq!(site.verdict(&token).await, "revoked-token");
}

#[tokio::test]
async fn history_carries_over_to_the_next_verifier_and_through_the_store_to_a_fresh_one() {
    let site = Site::new();
    let history = History::default();
    let token = site.mint("alice").await;
    let copy = site.read();
    site.registry.rotate().await.unwrap();
    let remembering = || SeatVerifier::with_history(&site.registry, history.clone()).unwrap();
    assert_eq!(verdict(&remembering(), &token).await, "stale-generation");

    site.write(copy);
    let witness = remembering();
    assert_eq!(verdict(&witness, &token).await, "store-unavailable");
    while !site.path("registry.json.lost").exists() {
        witness.follower.catch_up().await;
    }
    assert_eq!(
        verdict(&SeatVerifier::new(&site.registry).unwrap(), &token).await,
        "store-unavailable"
    );
}

#[tokio::test(start_paused = true)]
async fn a_mark_passes_from_verifier_to_verifier_until_the_registry_is_mended() {
    let backend = MemoryBackend::default();
    let registry = Registry::new(backend.table(), "local").unwrap();
    let seats = registry.mint(["alice", "bob"]).await.unwrap();
    let [alice, bob] = [0, 1].map(|number| seats[number].expose_token());
    let older = backend.snapshot();
    registry.mint(["carol"]).await.unwrap();
    registry.revoke("alice").await.unwrap();
    let mut verifier = SeatVerifier::new(&registry).unwrap();
    assert_eq!(verdict(&verifier, alice).await, "revoked-token");

    // Each loss takes the mark with it, and only the verifier that was started last outlives it.
    for content in [&Default::default(), &older, &older] {
        backend.roll_back(content);
        tokio::time::sleep(Duration::from_secs(1)).await;
        verifier = SeatVerifier::new(&registry).unwrap();
        assert_eq!(verdict(&verifier, bob).await, "store-unavailable");
    }

    let backup = registry.backup().await.unwrap().unwrap();
    registry.restore(&backup, &[], |_| false).await.unwrap();
    assert_eq!(verdict(&verifier, alice).await, "store-unavailable");
    registry.revoke("alice").await.unwrap();
    assert_eq!(verdict(&verifier, bob).await, "bob");
    assert_eq!(verdict(&verifier, alice).await, "revoked-token");
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(!backend.snapshot().contains_key("~lost"));
}

#[tokio::test]
async fn an_older_registry_is_refused_even_where_no_mark_can_be_written() {
    let site = Site::new();
    let token = site.mint("alice").await;
    let copy = site.read();
    site.registry.revoke("alice").await.unwrap();
    let newest = site.read();
    assert_eq!(site.verdict(&token).await, "revoked-token");

    // A folder in the draft's place makes the write fail for any user.
    fs::create_dir(site.path("registry.json.lost.draft")).unwrap();
    site.write(copy);
    assert_eq!(site.verdict(&token).await, "store-unavailable");
    assert!(!site.path("registry.json.lost").exists());
    site.write(newest);
    assert_eq!(site.verdict(&token).await, "revoked-token");
}

#[tokio::test]
async fn a_restore_may_bring_back_the_tokens_of_a_registry_that_was_lost_and_begun_anew() {
    let site = Site::new();
    let token = site.mint("alice").await;
    assert_eq!(site.verdict(&token).await, "alice");
    let backup = site.registry.backup().await.unwrap().unwrap();
    fs::remove_file(site.path("registry.json")).unwrap();
    assert_eq!(site.verdict(&site.mint("bob").await).await, "bob");

    fs::remove_file(site.path("registry.json")).unwrap();
    site.registry
        .restore(&backup, &[], |_| false)
        .await
        .unwrap();
    assert_eq!(site.verdict(&token).await, "alice");
}

#[tokio::test]
async fn a_registry_that_is_begun_anew_replaces_the_old_one_for_good() {
    let site = Site::new();
    site.mint("alice").await;
    let old = site.registry.rotate().await.unwrap().remove(0);
    let copy = site.read();
    assert_eq!(site.verdict(old.expose_token()).await, "alice");

    fs::remove_file(site.path("registry.json")).unwrap();
    assert_eq!(site.verdict(&site.mint("alice").await).await, "alice");
    assert_eq!(site.verdict(old.expose_token()).await, "unknown-token");
    site.write(copy);
    assert_eq!(site.verdict(old.expose_token()).await, "store-unavailable");
}

#[tokio::test]
async fn an_earlier_copy_is_refused_even_if_no_token_that_it_holds_was_seen_withdrawn() {
    for rotates in [false, true] {
        let site = Site::new();
        let history = History::default();
        let token = site.mint("alice").await;
        let copy = site.read();
        if rotates {
            site.registry.rotate().await.unwrap();
            site.registry.rotate().await.unwrap();
        }
        let bob = site.mint("bob").await;
        let remembering = || SeatVerifier::with_history(&site.registry, history.clone()).unwrap();
        assert_eq!(verdict(&remembering(), &bob).await, "bob");

        site.write(copy);
        assert_eq!(verdict(&remembering(), &token).await, "store-unavailable");
    }
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_the_copy_serves_until_its_grace_ends_and_calls_no_token_unknown() {
    let backend = MemoryBackend::default();
    let registry = Registry::new(backend.table(), "local").unwrap();
    let verifier = SeatVerifier::new(&registry).unwrap();
    let seat = registry.mint(["alice"]).await.unwrap().remove(0);
    let unseen = Site::new().mint("bob").await;
    assert_eq!(verdict(&verifier, seat.expose_token()).await, "alice");

    backend.set_down(true);
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert_eq!(verdict(&verifier, seat.expose_token()).await, "alice");
    assert_eq!(verdict(&verifier, &unseen).await, "store-unavailable");
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(
        verdict(&verifier, seat.expose_token()).await,
        "store-unavailable"
    );
}

#[tokio::test]
async fn several_seats_are_revoked_in_one_write_and_a_missing_replica_is_only_a_warning() {
    let backend = MemoryBackend::default();
    let registry = Registry::new(backend.table(), "local").unwrap();
    registry.mint(["alice", "bob", "carol"]).await.unwrap();
    backend.lose_replica();
    let names = ["@alice", "nobody", "carol", "alice"].map(String::from);
    for _ in 0..2 {
        let written = registry
            .apply(SeatChange::Revoke(names.to_vec()))
            .await
            .unwrap();
        assert!(written.unconfirmed.is_some());
        assert_eq!(written.value.revoked, ["alice", "carol"]);
        assert_eq!(written.value.unknown, ["nobody"]);
        assert_eq!(written.value.revision, 2);
    }
    let seats = registry.list().await.unwrap().seats;
    let revoked: Vec<bool> = seats.iter().map(|seat| seat.revoked).collect();
    assert_eq!(revoked, [true, false, true]);
}

#[test]
fn a_verifier_outside_a_runtime_is_an_error_and_no_panic() {
    assert!(SeatVerifier::new(&Registry::file("registry.json", "local").unwrap()).is_err());
}
