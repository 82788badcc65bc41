//! Seats that expire, are in groups or have an owner.

use std::time::Duration;

use serde_json::Value;

use super::formats::ADA;
use super::*;
use crate::identity::principal::Principal;
use crate::verifiers::seat::document::Document;

const TERMS_1: &str = include_str!("fixtures/terms-1.json");
const HOUR: Duration = Duration::from_secs(3600);

impl Site {
    async fn mint_with(&self, name: &str, terms: SeatTerms) -> String {
        let change = SeatChange::MintWith(vec![name.to_owned()], terms);
        let outcome = self.registry.apply(change).await.unwrap().value;
        outcome.minted[0].expose_token().to_owned()
    }

    async fn principal(&self, token: &str) -> Principal {
        self.verifier.follower.catch_up().await;
        match self.verifier.verify(&Token::new(token)).await {
            Verdict::Valid(seat) => seat,
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test]
async fn the_format_of_terms_is_read_and_written_unchanged() {
    let site = Site::new();
    site.write(TERMS_1);
    let seat = site.principal(ADA).await;
    assert_eq!(seat.groups(), ["ci"]);
    assert_eq!(seat.owner().unwrap().accounts[0].1, "id-alice");
    assert!(seat.expires_at().is_some());
    let document = Document::parse(TERMS_1.as_bytes(), "").unwrap();
    assert_eq!(document.to_bytes().unwrap(), TERMS_1.as_bytes());
}

#[tokio::test]
async fn a_term_from_a_later_release_is_not_ignored() {
    let site = Site::new();
    site.write(TERMS_1.replace("\"groups\"", "\"networks\""));
    assert_eq!(site.verdict(ADA).await, "store-unavailable");
}

#[tokio::test]
async fn a_generation_that_an_earlier_release_opened_ends_the_token() {
    let site = Site::new();
    site.write(TERMS_1.replace("\"generation\": 2", "\"generation\": 3"));
    assert_eq!(site.verdict(ADA).await, "stale-generation");
    let minted = site.registry.rotate_seat("ada", HOUR).await.unwrap();
    assert_eq!(site.principal(minted.expose_token()).await.groups(), ["ci"]);
    assert_eq!(site.verdict(ADA).await, "stale-generation");
}

#[tokio::test]
async fn no_change_puts_a_seat_with_terms_where_an_earlier_release_reads() {
    let site = Site::new();
    site.mint("plain").await;
    assert!(!site.read().to_lowercase().contains("terms"));
    let terms = SeatTerms::default().ttl(HOUR).unwrap().group("ci");
    site.mint_with("nightly", terms.clone()).await;
    for change in [
        SeatChange::Rotate {
            name: "nightly".into(),
            overlap: HOUR,
        },
        SeatChange::Revoke(vec!["nightly".into()]),
        SeatChange::Reinstate("nightly".into()),
        SeatChange::RotateAll,
    ] {
        site.registry.apply(change).await.unwrap().log_warning();
        let mut stored: Value = serde_json::from_str(&site.read()).unwrap();
        stored.as_object_mut().unwrap().remove("withTerms").unwrap();
        assert!(!stored.to_string().contains("nightly"), "{stored}");
        assert_eq!(site.registry.list().await.unwrap().seats[0].terms, terms);
    }
}

#[tokio::test]
async fn an_overlap_does_not_outlast_the_seat() {
    let site = Site::new();
    let terms = SeatTerms::default().ttl(HOUR).unwrap();
    let old = site.mint_with("nightly", terms.clone()).await;
    site.registry
        .rotate_seat("nightly", 9 * HOUR)
        .await
        .unwrap();
    assert_eq!(site.principal(&old).await.expires_at(), terms.expires_at());
}
