//! Minting, rotating and revoking. The first five tests are the five promises of a seat token.

use super::*;
use crate::store::disk;
use crate::verifiers::seat::digest::Digest;

#[tokio::test]
async fn minted_once_per_generation() {
    let site = Site::new();
    let token = site.mint("alice").await;
    let before = site.read();
    let again = SeatError::AlreadyMinted("alice".into());
    assert_eq!(
        site.registry.mint(["bob", "@alice"]).await.unwrap_err(),
        again
    );
    assert_eq!(site.read(), before);
    assert_eq!(
        fs::read_to_string(site.path("tokens/alice.token"))
            .unwrap()
            .trim(),
        token
    );
    assert!(!site.path("tokens/bob.token").exists());

    site.registry.revoke("alice").await.unwrap();
    assert_eq!(site.registry.mint(["alice"]).await.unwrap_err(), again);
    assert!(site.registry.rotate().await.unwrap().is_empty());
    assert_eq!(site.verdict(&site.mint("alice").await).await, "alice");
    assert_eq!(site.verdict(&token).await, "stale-generation");
}

#[tokio::test]
async fn bound_once_per_generation() {
    let site = Site::new();
    let token = site.mint("alice").await;
    // Use consumes nothing, and other writes do not move the binding.
    for other in ["bob", "carol"] {
        site.mint(other).await;
        assert_eq!(site.verdict(&token).await, "alice");
    }
    site.write(site.read().replace("@alice", "@mallory"));
    assert_eq!(site.verdict(&token).await, "store-unavailable");
}

#[tokio::test]
async fn bound_to_one_identity() {
    let site = Site::new();
    let alice = site.mint("alice").await;
    let bob = site.mint("bob").await;
    assert_eq!(
        [site.verdict(&alice).await, site.verdict(&bob).await],
        ["alice", "bob"]
    );

    site.write(site.read().replace(
        &Digest::of(&bob).to_string(),
        &Digest::of(&alice).to_string(),
    ));
    assert_eq!(
        verdict(&SeatVerifier::new(&site.registry).unwrap(), &alice).await,
        "store-unavailable"
    );
}

#[tokio::test]
async fn invalidated_by_the_next_generation() {
    let site = Site::new();
    let mut tokens = vec![site.mint("alice").await];
    for generation in 2..=4 {
        let seats = site.registry.rotate().await.unwrap();
        assert_eq!((seats.len(), seats[0].generation()), (1, generation));
        for old in &tokens {
            assert_eq!(site.verdict(old).await, "stale-generation");
        }
        assert_eq!(site.verdict(seats[0].expose_token()).await, "alice");
        tokens.push(seats[0].expose_token().to_owned());
    }
}

#[tokio::test]
async fn fails_closed() {
    let site = Site::new();
    let token = site.mint("alice").await;
    assert_eq!(
        site.verdict(&token[..token.len() - 1]).await,
        "malformed-token"
    );
    assert_eq!(
        site.verdict(&Site::new().mint("alice").await).await,
        "unknown-token"
    );
    assert_eq!(
        site.verdict(&Site::of_plane("other").mint("alice").await)
            .await,
        "wrong-plane"
    );

    let good = site.read();
    for (content, reason) in [
        (good[..good.len() / 2].to_owned(), "store-unavailable"),
        (String::new(), "store-unavailable"),
        (good.replace("\"local\"", "\"other\""), "wrong-plane"),
    ] {
        site.write(content);
        assert_eq!(site.verdict(&token).await, reason);
        assert!(!site.verifier.status().ready);
        site.write(&good);
        assert_eq!(site.verdict(&token).await, "alice");
    }
    fs::remove_file(site.path("registry.json")).unwrap();
    assert_eq!(site.verdict(&token).await, "store-unavailable");
    assert_eq!(site.verdict(&"A".repeat(43)).await, "store-unavailable");
    assert_eq!(site.verdict("glpat-someone-elses").await, "not mine");
}

#[tokio::test]
async fn a_revoked_seat_is_listed_and_left_out_of_rotations() {
    let site = Site::new();
    let alice = site.mint("alice").await;
    let bob = site.mint("bob").await;
    for _ in 0..2 {
        site.registry.revoke("@bob").await.unwrap();
    }
    assert_eq!(
        [site.verdict(&alice).await, site.verdict(&bob).await],
        ["alice", "revoked-token"]
    );
    assert_eq!(
        site.registry.revoke("eve").await,
        Err(SeatError::UnknownSeat("eve".into()))
    );

    assert_eq!(site.registry.rotate().await.unwrap().len(), 1);
    let roster = site.registry.list().await.unwrap();
    let seats: Vec<_> = roster
        .seats
        .iter()
        .map(|seat| (&*seat.name, seat.generation, seat.revoked))
        .collect();
    assert_eq!(
        (roster.revision, seats),
        (4, vec![("alice", 2, false), ("bob", 1, true)])
    );
}

#[tokio::test]
async fn each_of_many_seats_gets_its_own_file() {
    let site = Site::new();
    let seats = site
        .registry
        .mint((0..100).map(|n| format!("seat{n}")))
        .await
        .unwrap();
    assert_eq!(seats.len(), 100);
    for (n, seat) in seats.iter().enumerate() {
        let token = fs::read_to_string(site.path(&format!("tokens/seat{n}.token"))).unwrap();
        assert_eq!(token.trim(), seat.expose_token());
        assert_eq!(
            verdict(&site.verifier, token.trim()).await,
            format!("seat{n}")
        );
    }
}

#[tokio::test]
async fn a_name_must_be_safe_as_a_file_name() {
    let site = Site::new();
    for name in [
        "",
        "@",
        "../x",
        "a/b",
        ".hidden",
        "-f",
        "a b",
        "zoë",
        &"a".repeat(129),
    ] {
        assert!(
            matches!(site.registry.mint([name]).await, Err(SeatError::BadName(_))),
            "{name}"
        );
    }
    assert!(matches!(
        site.registry.mint(["a", "A"]).await,
        Err(SeatError::SimilarName(..))
    ));
    assert!(matches!(
        site.registry.list().await,
        Err(SeatError::NoRegistry(_))
    ));
}

#[tokio::test]
async fn a_token_file_that_cannot_be_written_loses_no_token_and_blocks_no_revocation() {
    let site = Site::new();
    fs::create_dir_all(site.path("tokens/alice.token")).unwrap();
    let error = site.registry.mint(["alice", "bob"]).await.unwrap_err();
    assert!(error.to_string().contains("alice.token"), "{error}");
    site.registry.revoke("bob").await.unwrap();

    fs::remove_dir(site.path("tokens/alice.token")).unwrap();
    assert_eq!(site.verdict(&site.mint("alice").await).await, "alice");
}

#[tokio::test]
async fn neither_the_registry_nor_debug_output_holds_a_token() {
    let site = Site::new();
    let seats = site.registry.mint(["alice"]).await.unwrap();
    let secret = seats[0].expose_token().split('_').nth(3).unwrap();
    assert!(!format!("{} {seats:?} {:?}", site.read(), site.verifier).contains(secret));
}

#[cfg(unix)]
#[tokio::test]
async fn a_write_keeps_the_registrys_link_and_mode_and_makes_token_files_private() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let site = Site::new();
    site.mint("alice").await;
    let failed = async || -> Vec<&str> {
        let findings = site.verifier.diagnose().await;
        findings
            .iter()
            .filter(|finding| finding.fix.is_some())
            .map(|finding| finding.check)
            .collect()
    };
    assert_eq!(failed().await, [""; 0]);
    fs::rename(site.path("registry.json"), site.path("real.json")).unwrap();
    symlink("real.json", site.path("registry.json")).unwrap();
    for name in ["real.json", "tokens/alice.token"] {
        fs::set_permissions(site.path(name), fs::Permissions::from_mode(0o646)).unwrap();
    }
    assert_eq!(failed().await, ["registry mode", "token files"]);

    site.registry.rotate().await.unwrap();
    assert!(site.path("registry.json").is_symlink());
    assert_eq!(
        ["real.json", "tokens/alice.token"].map(|name| disk::mode(&site.path(name))),
        [Some(0o646), Some(0o600)]
    );
}
