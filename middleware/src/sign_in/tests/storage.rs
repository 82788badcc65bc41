//! Grants when their store fails, loses data, or comes from the first release.

use super::*;
use crate::sign_in::storage::{STAMP_KEY, login_key, to_text};
use crate::store::table::BATCH;
use crate::store::tests::MemoryBackend;

const SECOND: Duration = Duration::from_secs(1);
const FORMAT_1: &str = include_str!("../fixtures/grants-1.sql");
const UNAVAILABLE: Result<String, Refusal> = Err(Refusal::StoreUnavailable);
const REVOKED: Result<String, Refusal> = Err(Refusal::RevokedToken);

/// Opens the grants as one more process would.
fn open(backend: &MemoryBackend) -> Grants {
    Grants::new(backend.table_stamped_at(STAMP_KEY))
}

/// Returns a gateway on `backend`, and the access token and refresh token of a person who has used it.
async fn signed_in(backend: &MemoryBackend) -> (Site, String, String) {
    let site = Site::on(open(backend), |builder| builder);
    let (grant, code) = site.grant();
    site.sign_in.grants().insert(&grant).await.unwrap();
    let reply = site.redeem(&code).await;
    let token = |name: &str| reply[name].as_str().unwrap().to_owned();
    sleep(SECOND).await;
    assert_eq!(site.user(&token("access_token")).await.unwrap(), "alice");
    (site, token("access_token"), token("refresh_token"))
}

fn access_token_of_fixture() -> &'static str {
    let mut lines = FORMAT_1.lines();
    lines
        .find_map(|line| line.strip_prefix("-- access: "))
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_rollback_revives_no_revoked_grant_not_even_after_a_restore() {
    let backend = MemoryBackend::default();
    let (site, access, refresh) = signed_in(&backend).await;
    let older = backend.snapshot();
    let backup = open(&backend).backup().await.unwrap();
    assert_eq!(open(&backend).revoke(&encode(ID), None).await, Ok(true));
    sleep(SECOND).await;
    assert_eq!(site.user(&access).await, REVOKED);

    backend.roll_back(&older);
    let form = format!("client_id=app&grant_type=refresh_token&refresh_token={refresh}");
    let reply = site.post("/oauth/token", form).await;
    assert_eq!(reply["error"], "temporarily_unavailable");
    sleep(SECOND).await;
    assert_eq!(site.user(&access).await, UNAVAILABLE);

    let restored = open(&backend).restore(&backup, |_, _, _| false).await;
    assert_eq!(restored, Ok(0));
    assert_eq!(site.user(&access).await, REVOKED);
}

#[tokio::test(start_paused = true)]
async fn a_flush_is_an_outage_until_a_restore_and_a_damaged_grant_does_not_stop_that() {
    let backend = MemoryBackend::default();
    let (site, access, _) = signed_in(&backend).await;
    backend.set("g:a-damaged-one", "{");
    let backup = open(&backend).backup().await.unwrap();
    backend.flush();
    sleep(SECOND).await;
    assert_eq!(site.user(&access).await, UNAVAILABLE);

    let grants = open(&backend);
    let is_alices =
        |id: &str, issuer: &str, subject: &str| (id, issuer, subject) == (&encode(ID), ISSUER, "7");
    assert_eq!(grants.restore(&backup, is_alices).await, Ok(0));
    assert_eq!(site.user(&access).await, REVOKED);
    let written = grants.restore_and_report(&backup, |_, _, _| false).await;
    let report = written.unwrap().value;
    assert_eq!([report.added, report.damaged], [1, 1]);
    sleep(SECOND).await;
    assert_eq!(site.user(&access).await.unwrap(), "alice");
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_the_store_has_lost_is_not_served_from_memory() {
    let backend = MemoryBackend::default();
    open(&backend).records().table.begin_log().await.unwrap();
    let before_sign_in = backend.snapshot();
    let (site, access, _) = signed_in(&backend).await;
    backend.roll_back(&before_sign_in);
    sleep(SECOND).await;
    assert_eq!(site.user(&access).await, REVOKED);
}

#[tokio::test(start_paused = true)]
async fn tokens_work_through_an_outage_for_the_stale_grace() {
    let backend = MemoryBackend::default();
    let (site, access, _) = signed_in(&backend).await;
    let grants = site.sign_in.grants().clone();
    grants.stale_grace(60 * SECOND).unwrap();
    backend.set_down(true);
    sleep(59 * SECOND).await;
    assert_eq!(site.user(&access).await.unwrap(), "alice");
    sleep(SECOND).await;
    assert_eq!(site.user(&access).await, UNAVAILABLE);
}

#[tokio::test(start_paused = true)]
async fn a_revocation_that_a_replica_lacks_is_in_force_and_counted() {
    let backend = MemoryBackend::default();
    let (site, access, _) = signed_in(&backend).await;
    backend.lose_replica();
    let grants = site.sign_in.grants();
    let ids = [encode(ID), "unknown".into()];
    let written = grants.revoke_all(&ids, None).await.unwrap();
    assert!(written.unconfirmed.is_some());
    assert_eq!(written.value.len(), 1);
    assert_eq!(grants.count(Event::Revocation, true), 1);
    assert_eq!(site.user(&access).await, REVOKED);
}

#[tokio::test]
async fn a_deleted_file_is_an_outage_until_it_is_restored() {
    let site = Site::new(FORMAT_1);
    let access = access_token_of_fixture();
    assert_eq!(site.user(access).await.unwrap(), "alice");
    let grants = site.sign_in.grants();
    let backup = grants.backup().await.unwrap();
    let folder = site.folder.as_ref().unwrap().path();
    std::fs::remove_dir_all(folder).unwrap();
    while grants.follower().is_usable() {
        grants.follower().catch_up().await;
    }
    assert_eq!(site.user(access).await, UNAVAILABLE);

    let command = Grants::open(folder.join("grants.sqlite")).unwrap();
    assert_eq!(command.restore(&backup, |_, _, _| false).await, Ok(1));
    while !grants.follower().is_usable() {
        grants.follower().catch_up().await;
    }
    assert_eq!(site.user(access).await.unwrap(), "alice");
}

#[tokio::test]
async fn a_file_of_format_1_is_read_in_place_and_its_revocations_outlast_the_migration() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("grants.sqlite");
    let db = rusqlite::Connection::open(&path).unwrap();
    db.execute_batch(FORMAT_1).unwrap();
    let before = std::fs::read(&path).unwrap();
    let backup = Grants::open_read_only(&path)
        .unwrap()
        .backup()
        .await
        .unwrap();
    assert!(!backup.is_empty());
    assert_eq!(std::fs::read(&path).unwrap(), before);

    let revoke = "INSERT INTO endings (id) SELECT id FROM grants; DELETE FROM grants";
    db.execute_batch(revoke).unwrap();
    let grants = Grants::open(&path).unwrap();
    for _ in 0..2 {
        assert_eq!(grants.restore(&backup, |_, _, _| false).await, Ok(0));
    }
    // A gateway of the first release that still has the file open gets an error, and so admits nobody.
    assert!(db.execute_batch("SELECT * FROM endings").is_err());
}

#[tokio::test(start_paused = true)]
async fn more_logins_than_one_write_takes_are_all_restored_and_all_reviewed_after_a_revocation() {
    let backend = MemoryBackend::default();
    let site = Site::on(open(&backend), |builder| builder);
    let (mut grant, _) = site.grant();
    let mut ids = Vec::new();
    for number in 0..=BATCH {
        grant.id = encode((number as u128).to_be_bytes());
        grant.person.subject = number.to_string();
        site.sign_in.grants().insert(&grant).await.unwrap();
        let mut login = Login::new(grant.owner(), ISSUER);
        login.review_at = grant.expires_at;
        backend.set(
            &login_key(&login.owner),
            str::from_utf8(&to_text(&login)).unwrap(),
        );
        ids.push(grant.id.clone());
    }
    let backup = open(&backend).backup().await.unwrap();

    let grants = open(&MemoryBackend::default());
    assert_eq!(
        grants.restore(&backup, |_, _, _| false).await,
        Ok(BATCH + 1)
    );
    assert_eq!(grants.restore(&backup, |_, _, _| false).await, Ok(0));
    assert_eq!(grants.logins_to_review().await.unwrap().len(), 0);
    grants.revoke_all(&ids, None).await.unwrap().log_warning();
    assert_eq!(grants.logins_to_review().await.unwrap().len(), BATCH + 1);
}
