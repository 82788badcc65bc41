//! The records of recent callers, and the task that keeps them true.

use foldhash::HashMap;
use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::claim::PinRequest;
use super::record::{Record, Transaction, account_key};
use super::store::{PinError, Store};
use crate::mcp::refusal::Refusal;

/// How soon an operator's change is noticed.
const POLL: Duration = Duration::from_secs(1);
const REMEMBERED_BYTES: usize = 32 << 20;
const ENTRY_OVERHEAD: usize = 256;
const MOST_REFUSALS: usize = 1024;
const BATCH: usize = 500;

pub(super) struct Cache {
    known: RwLock<CachedRecords>,
    /// Keeps a refused caller who retries from crowding newcomers out of the store.
    refusals: Mutex<HashMap<[String; 3], (Instant, Refusal)>>,
    changed: Notify,
    following: Once,
}

#[derive(Default)]
struct CachedRecords {
    /// By issuer, then by subject.
    records: HashMap<String, HashMap<String, Arc<Record>>>,
    bytes: usize,
    /// Counts refreshes. A record that was read before one began may be out of date, and is not kept.
    epoch: u64,
}

impl Cache {
    pub fn get(&self, issuer: &str, subject: &str) -> Option<Arc<Record>> {
        self.read().records.get(issuer)?.get(subject).cloned()
    }

    pub fn epoch(&self) -> u64 {
        self.read().epoch
    }

    pub fn insert(&self, issuer: &str, subject: &str, record: Arc<Record>, epoch: u64) {
        let mut known = self.write();
        known.remove(issuer, subject);
        if known.epoch != epoch {
            return;
        }
        if known.bytes > REMEMBERED_BYTES {
            known.shed();
        }
        known.bytes += weight(subject, &record);
        known
            .records
            .entry(issuer.to_owned())
            .or_default()
            .insert(subject.to_owned(), record);
    }

    pub fn recent_refusal(&self, claim: PinRequest<'_>) -> Option<Refusal> {
        let refusals = self.refusals.lock();
        let (time, refusal) = refusals.get(&key(claim))?;
        (time.elapsed() < POLL).then(|| refusal.clone())
    }

    pub fn refuse(&self, claim: PinRequest<'_>, refusal: Refusal) {
        let mut refusals = self.refusals.lock();
        if refusals.len() >= MOST_REFUSALS {
            refusals.clear();
        }
        refusals.insert(key(claim), (Instant::now(), refusal));
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// Follows `store` from now on, for as long as this cache lives.
    pub fn follow(self: &Arc<Self>, store: &Arc<dyn Store>) {
        self.following
            .call_once(|| drop(tokio::spawn(poll(Arc::downgrade(self), Arc::clone(store)))));
    }

    /// Forgets the records that the store no longer has, if it has changed since `revision`.
    pub async fn refresh(
        &self,
        store: &dyn Store,
        revision: &mut Option<String>,
    ) -> Result<(), PinError> {
        let current = Transaction::over(store, Vec::new())
            .await?
            .revision()
            .unwrap_or_default()
            .to_owned();
        if revision.as_ref() == Some(&current) {
            return Ok(());
        }
        let accounts = self.write().begin_refresh();
        for batch in accounts.chunks(BATCH) {
            let keys = batch
                .iter()
                .map(|(issuer, subject)| account_key(issuer, subject));
            let stored = Transaction::over(store, keys.collect()).await?;
            for (issuer, subject) in batch {
                let record = stored.record(issuer, subject).ok();
                if self.get(issuer, subject).as_deref() != record.as_ref() {
                    self.write().remove(issuer, subject);
                }
            }
        }
        *revision = Some(current);
        self.changed.notify_waiters();
        Ok(())
    }

    fn read(&self) -> RwLockReadGuard<'_, CachedRecords> {
        self.known.read()
    }

    fn write(&self) -> RwLockWriteGuard<'_, CachedRecords> {
        self.known.write()
    }
}

impl Default for Cache {
    fn default() -> Self {
        let (known, refusals, changed) = Default::default();
        Self {
            known,
            refusals,
            changed,
            following: Once::new(),
        }
    }
}

impl CachedRecords {
    fn remove(&mut self, issuer: &str, subject: &str) {
        if let Some(record) = self
            .records
            .get_mut(issuer)
            .and_then(|records| records.remove(subject))
        {
            self.bytes -= weight(subject, &record);
        }
    }

    /// Drops an arbitrary eighth, which spares a warm request from keeping count of who was last seen.
    fn shed(&mut self) {
        let mut turn = 0_usize;
        for records in self.records.values_mut() {
            records.retain(|subject, record| {
                turn += 1;
                let is_dropped = turn.is_multiple_of(8);
                self.bytes -= if is_dropped {
                    weight(subject, record)
                } else {
                    0
                };
                !is_dropped
            });
        }
    }

    fn begin_refresh(&mut self) -> Vec<(String, String)> {
        self.epoch += 1;
        let issuers = self.records.iter();
        issuers
            .flat_map(|(issuer, all)| all.keys().map(|subject| (issuer.clone(), subject.clone())))
            .collect()
    }
}

async fn poll(cache: Weak<Cache>, store: Arc<dyn Store>) {
    let mut revision = None;
    let mut is_failing = false;
    loop {
        sleep(POLL).await;
        let Some(cache) = cache.upgrade() else { return };
        let outcome = cache.refresh(&*store, &mut revision).await;
        match &outcome {
            Err(error) if !is_failing => {
                tracing::warn!(
                    fix = "run `seatgate doctor`",
                    "only known callers are served: {error}"
                );
            }
            Ok(()) if is_failing => tracing::info!("the user pins can be read again"),
            _ => {}
        }
        is_failing = outcome.is_err();
    }
}

fn key(claim: PinRequest<'_>) -> [String; 3] {
    [claim.issuer, claim.subject, claim.name].map(str::to_owned)
}

fn weight(subject: &str, record: &Record) -> usize {
    let names = record
        .name
        .iter()
        .chain(&record.aliases)
        .map(|name| size_of::<String>() + name.len());
    ENTRY_OVERHEAD + subject.len() + names.sum::<usize>()
}
