//! Stored formats. The fixtures stand for files that users hold, so they must never be edited.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use proptest::prelude::*;

use super::*;
use crate::verifiers::seat::document::Document;

const MEMORY_CORE: &str = include_str!("fixtures/memory-core.json");
const FORMAT_1: &str = include_str!("fixtures/format-1.json");
pub(super) const ADA: &str =
    "sgs_local_2_0101010101010101010101010101010101010101010101010101010101010101_df9bbeb8";
const GRACE: &str =
    "sgs_local_2_0202020202020202020202020202020202020202020202020202020202020202_cb46d1f2";

/// A token as Memory Core mints them.
fn bare(byte: u8) -> String {
    URL_SAFE_NO_PAD.encode([byte; 32])
}

fn holding(content: impl AsRef<[u8]>) -> Site {
    let site = Site::new();
    site.write(content);
    site
}

#[tokio::test]
async fn format_1_is_read_and_written_unchanged() {
    let site = holding(FORMAT_1);
    assert_eq!(site.verdict(ADA).await, "ada");
    assert_eq!(site.verdict(GRACE).await, "revoked-token");
    assert_eq!(site.verdict(&bare(3)).await, "stale-generation");
    assert_eq!(
        Document::parse(FORMAT_1.as_bytes(), "")
            .unwrap()
            .to_bytes()
            .unwrap(),
        FORMAT_1.as_bytes()
    );
}

#[tokio::test]
async fn a_mint_that_was_killed_after_its_commit_is_finished_from_a_format_1_journal() {
    let site = holding(FORMAT_1);
    fs::create_dir(site.path("tokens")).unwrap();
    fs::write(
        site.path("tokens/.pending"),
        include_str!("fixtures/format-1.pending"),
    )
    .unwrap();
    assert_eq!(site.mint("ada").await, ADA);
    assert_eq!(
        fs::read_to_string(site.path("tokens/ada.token")).unwrap(),
        format!("{ADA}\n")
    );
    assert_eq!(site.read(), FORMAT_1);
    assert!(
        !site.path("tokens/.pending").exists()
            && !site.path("tokens/never-committed.token").exists()
    );
}

#[tokio::test]
async fn a_memory_core_registry_works_as_it_is() {
    for content in [
        MEMORY_CORE.to_owned(),
        format!("\u{feff}{}", MEMORY_CORE.replace('\n', "\r\n")),
    ] {
        let site = holding(&content);
        assert_eq!(site.verdict(&bare(1)).await, "ada");
        assert_eq!(site.verdict(&bare(2)).await, "grace");
        assert_eq!(site.verdict(&bare(3)).await, "stale-generation");
        assert_eq!(site.verdict(&bare(4)).await, "not mine");
        assert_eq!(site.read(), content);
    }
}

#[tokio::test]
async fn a_memory_core_registry_cannot_be_put_back_after_a_write() {
    let site = holding(MEMORY_CORE);
    assert_eq!(site.verdict(&site.mint("bob").await).await, "bob");
    site.write(MEMORY_CORE);
    assert_eq!(site.verdict(&bare(1)).await, "store-unavailable");
}

#[tokio::test]
async fn writing_to_a_memory_core_registry_keeps_its_unknown_fields_and_its_old_tokens_stale() {
    let site = holding(MEMORY_CORE);
    site.registry.revoke("grace").await.unwrap();
    assert_eq!(site.verdict(&bare(2)).await, "revoked-token");
    for _ in 0..3 {
        site.registry.rotate().await.unwrap();
    }
    for byte in 1..=3 {
        assert_eq!(site.verdict(&bare(byte)).await, "stale-generation");
    }
    assert!(site.read().contains("123456789012345678901234567890"));
    let stored: serde_json::Value = serde_json::from_str(&site.read()).unwrap();
    assert_eq!(stored["rows"][0]["harness"], "codex");
    assert_eq!(
        [
            &stored["formatVersion"],
            &stored["revision"],
            &stored["generation"]
        ],
        [1, 4, 6]
    );
}

#[tokio::test]
async fn memory_core_can_go_on_rotating_but_not_bring_back_a_row() {
    let site = holding(MEMORY_CORE);
    assert_eq!(site.verdict(&bare(2)).await, "grace");
    let mut without: serde_json::Value = serde_json::from_str(MEMORY_CORE).unwrap();
    without["rows"].as_array_mut().unwrap().pop();
    site.write(without.to_string());
    assert_eq!(site.verdict(&bare(2)).await, "not mine");
    site.write(MEMORY_CORE);
    assert_eq!(site.verdict(&bare(2)).await, "store-unavailable");

    without["generation"] = 4.into();
    site.write(without.to_string());
    assert_eq!(site.verdict(&bare(1)).await, "ada");
}

#[tokio::test]
async fn a_foreign_name_cannot_lead_a_token_out_of_its_folder() {
    let site = holding(MEMORY_CORE.replace("\"grace\"", "\"../grace\""));
    let seats = site.registry.rotate().await.unwrap();
    assert_eq!(
        seats[1].path().unwrap(),
        site.path("tokens/..%2Fgrace.token")
    );
}

#[tokio::test]
async fn a_registry_that_cannot_be_understood_is_named_and_left_alone() {
    for (content, cause) in [
        (
            FORMAT_1.replace("\"formatVersion\": 1", "\"formatVersion\": 2"),
            "upgrade Seatgate",
        ),
        (
            FORMAT_1.replace("\"generation\": 2", "\"generation\": 0"),
            "bad `generation`",
        ),
        (
            FORMAT_1.replace("previousGenerationHashes", "x"),
            "lacks `previousGenerationHashes`",
        ),
        (
            FORMAT_1.replace("\"tokenHash\": \"", "\"tokenHash\": \"0"),
            "bad `tokenHash`",
        ),
        (format!("\"{ADA}\""), "not a JSON object"),
        (String::new(), "not a JSON object"),
    ] {
        let site = holding(&content);
        let error = site.registry.mint(["new"]).await.unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains(ADA), "{error}");
        assert_eq!(site.read(), content);
    }
}

proptest! {
    #![proptest_config(crate::base::test_support::seeded())]

    #[test]
    fn whatever_a_damaged_registry_parses_as_can_be_written_and_read_again(
        at in 0..FORMAT_1.len(), cut in 0..8_usize, patch in "[ -~é]{0,4}",
    ) {
        let damaged = [&FORMAT_1[..at], &patch, &FORMAT_1[(at + cut).min(FORMAT_1.len())..]].concat();
        if let Ok(document) = Document::parse(damaged.as_bytes(), "") {
            let written = document.to_bytes().unwrap();
            prop_assert_eq!(Document::parse(&written, "").unwrap().to_bytes().unwrap(), written);
        }
    }
}
