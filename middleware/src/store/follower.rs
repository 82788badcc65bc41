//! The task that keeps a copy of a table in memory up to date, and knows how far the copy can be trusted.
//!
//! When the table loses changes, the task records that in the table, so that the knowledge outlives this process.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use bytes::Bytes;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::log::{Change, Position, Progress};
use super::table::Table;
use super::{ErrorKind, StoreError};
use crate::base::error::ConfigError;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// However many callers ask for an early poll, the table is read at most this often.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);
/// How long a caller waits for an early poll.
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// How long to wait after a failure to record a loss.
const RECORD_PAUSE: Duration = Duration::from_secs(1);
pub(crate) const DEFAULT_STALE_GRACE: Duration = Duration::from_secs(5);

/// A copy in memory of a table, or of the part of it that is in use.
pub(crate) trait View: Send + Sync + 'static {
    /// Brings the copy up to date after `change`, and says whether a verdict may differ now.
    ///
    /// Calls never overlap. After an error, the next call is for [`Change::AnyKey`].
    fn update(
        &self,
        table: &Table,
        change: Change,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// Takes in the [mark](super::mark) that some follower has left. The next update is for [`Change::AnyKey`].
    fn learn(&self, _mark: &[u8]) {}

    /// Writes to the table what the copy knows and the table has lost. `mark` is the one that the table had.
    ///
    /// It is called after every successful poll, so it must do no I/O while nothing is lost.
    fn write_back(
        &self,
        _table: &Table,
        _mark: Option<&Bytes>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send {
        async { Ok(()) }
    }
}

/// How one kind of state is followed.
pub(crate) struct FollowPolicy {
    /// What the table holds, for the log, such as "the user blocks".
    pub subject: &'static str,
    /// What it means for callers when the copy cannot be used, for the log.
    pub consequence: &'static str,
    /// Whether the copy stands for a whole outage, and not only for the stale grace.
    pub outlasts_outage: bool,
    /// Whether a rollback makes the copy unusable, and is marked in the table. Otherwise the view gets
    /// [`Change::AnyKey`], and decides.
    pub refuses_rollback: bool,
}

/// Polls a table and updates a [`View`] of it, from [`start`](Self::start) until it is dropped.
pub(crate) struct Follower<V> {
    shared: Arc<Shared<V>>,
    task: OnceLock<AbortOnDropHandle<()>>,
}

struct Shared<V> {
    table: Table,
    view: V,
    policy: FollowPolicy,
    stale_grace_millis: AtomicU64,
    state: ArcSwap<FollowState>,
    /// Fires when a verdict may have changed.
    changes: watch::Sender<()>,
    /// When the latest finished poll began.
    polls: watch::Sender<Option<Instant>>,
    poll_wanted: Notify,
}

/// What the polls so far have found.
#[derive(Clone, Default)]
struct FollowState {
    /// The position that the view reflects, or the one that the table's mark says was lost.
    position: Option<Position>,
    /// When the latest successful poll began. Any failure but an outage clears it.
    confirmed_at: Option<Instant>,
    /// Why the latest poll failed, if it did.
    failure: Option<StoreError>,
    /// Whether a rollback was refused and has not been resolved. It stays set through an outage.
    is_rolled_back: bool,
}

/// The latest failure to record a loss.
struct RecordFailure {
    error: StoreError,
    at: Instant,
}

/// Checks the value of a `stale_grace` setting.
pub(crate) fn check_stale_grace(grace: Duration) -> Result<Duration, ConfigError> {
    if (Duration::from_secs(1)..=Duration::from_secs(3600)).contains(&grace) {
        Ok(grace)
    } else {
        Err(ConfigError::new(
            "stale_grace",
            "the grace must be between 1s and 1h",
        ))
    }
}

impl<V: View> Follower<V> {
    pub fn new(table: Table, view: V, policy: FollowPolicy) -> Self {
        let shared = Shared {
            table,
            view,
            policy,
            stale_grace_millis: AtomicU64::new(DEFAULT_STALE_GRACE.as_millis() as u64),
            state: ArcSwap::default(),
            changes: watch::Sender::new(()),
            polls: watch::Sender::new(None),
            poll_wanted: Notify::new(),
        };
        Self {
            shared: Arc::new(shared),
            task: OnceLock::new(),
        }
    }

    /// Starts polling on the current Tokio runtime, unless it has started already.
    pub fn start(&self) {
        self.task.get_or_init(|| {
            let shared = Arc::clone(&self.shared);
            AbortOnDropHandle::new(tokio::spawn(async move { shared.run().await }))
        });
    }

    pub fn view(&self) -> &V {
        &self.shared.view
    }

    /// Sets how long the copy is trusted after the last successful poll.
    pub fn set_stale_grace(&self, grace: Duration) {
        let millis = grace.as_millis() as u64;
        self.shared.stale_grace_millis.store(millis, Relaxed);
    }

    /// Whether callers may be judged by the copy now.
    pub fn is_usable(&self) -> bool {
        self.shared.is_usable(&self.shared.state.load())
    }

    /// Why the latest poll failed, if it did.
    pub fn failure(&self) -> Option<StoreError> {
        self.shared.state.load().failure.clone()
    }

    /// Whether the latest poll got no answer, so that waiting for another is unlikely to help.
    pub fn is_in_outage(&self) -> bool {
        let state = self.shared.state.load();
        state.failure.as_ref().is_some_and(is_outage)
    }

    /// Resolves when a verdict may have changed since this call: the copy changed, or became usable or unusable.
    pub fn changed(&self) -> impl Future<Output = ()> + Send + use<V> {
        let mut changes = self.shared.changes.subscribe();
        async move {
            // An error means that the follower is gone, which is a change too.
            let _ = changes.changed().await;
        }
    }

    /// Asks for an early poll, and waits up to 3 s for one that began after this call. Does nothing before `start`.
    pub async fn catch_up(&self) {
        if self.task.get().is_none() {
            return;
        }
        let asked_at = Some(Instant::now());
        let mut polls = self.shared.polls.subscribe();
        self.shared.poll_wanted.notify_one();
        let next_poll = async {
            while polls.changed().await.is_ok() {
                if *polls.borrow_and_update() >= asked_at {
                    break;
                }
            }
        };
        // The caller finds out from the state whether the copy can be used.
        let _ = timeout(LONGEST_WAIT, next_poll).await;
    }

    /// Makes sure that the copy is usable, with an early poll if it is not.
    pub async fn require_usable(&self) -> Result<(), StoreError> {
        if self.is_usable() {
            return Ok(());
        }
        self.catch_up().await;
        if self.is_usable() {
            return Ok(());
        }
        Err(self.failure().unwrap_or_else(|| {
            let message = format!("{} does not answer; check it", self.shared.table);
            StoreError::new(ErrorKind::Unavailable, message)
        }))
    }

    /// Reads `keys` from the table itself. Fails if it has lost a write that some follower saw, even between polls.
    pub async fn read(&self, keys: Vec<String>) -> Result<Vec<Option<Bytes>>, StoreError> {
        let shared = &self.shared;
        let state = shared.state.load_full();
        if state.is_rolled_back {
            return Err(shared.rolled_back());
        }
        let unread = Position::default();
        let position = state.position.as_ref().unwrap_or(&unread);
        let values = shared.table.read_unless_rolled_back(position, keys).await?;
        values.ok_or_else(|| shared.rolled_back())
    }
}

impl<V: View> Shared<V> {
    async fn run(&self) {
        let mut was_usable = false;
        let mut record_failure = None;
        loop {
            let began = Instant::now();
            let old = self.state.load_full();
            let mut new = FollowState::clone(&old);
            let mut has_changed = false;
            match self.poll(&mut new).await {
                Ok((position, view_changed)) => {
                    has_changed = view_changed;
                    new = FollowState {
                        position: Some(position),
                        confirmed_at: Some(began),
                        ..FollowState::default()
                    };
                }
                Err(error) => {
                    if !is_outage(&error) {
                        new.confirmed_at = None;
                    }
                    new.is_rolled_back |= error.kind() == ErrorKind::RolledBack;
                    new.failure = Some(error);
                }
            }
            let is_usable = self.is_usable(&new);
            if new.failure != old.failure || is_usable != was_usable {
                self.log_health(&old, &new, is_usable);
            }
            self.state.store(Arc::new(new));
            if has_changed || is_usable != was_usable {
                self.changes.send_replace(());
            }
            was_usable = is_usable;
            // This comes after the new state is in force, so that a slow write delays no refusal.
            self.try_to_record_loss(&mut record_failure).await;
            self.polls.send_replace(Some(began));

            sleep(SHORTEST_INTERVAL).await;
            let rest = POLL_INTERVAL - SHORTEST_INTERVAL;
            // Either way it is time for the next poll.
            let _ = timeout(rest, self.poll_wanted.notified()).await;
        }
    }

    /// Updates the view if the table has changed. Returns the new position, and whether a verdict may differ.
    async fn poll(&self, state: &mut FollowState) -> Result<(Position, bool), StoreError> {
        let position = self.table.position().await?;
        let progress = match &state.position {
            Some(known) => self.table.progress(known, &position).await?,
            None => Progress::Advanced(Change::AnyKey),
        };
        let known_mark = state.position.as_ref().and_then(|it| it.mark.as_ref());
        let is_mark_new = position.mark.as_ref() != known_mark;
        let change = match progress {
            Progress::RolledBack if self.policy.refuses_rollback => return Err(self.rolled_back()),
            Progress::TooFarAhead if state.is_rolled_back => return Err(self.rolled_back()),
            _ if self.policy.refuses_rollback && position.mark.is_some() => {
                // This follower can then mark the table again, if the mark is lost too.
                state.position = position.marked_as_lost();
                return Err(self.rolled_back());
            }
            Progress::RolledBack => {
                let subject = self.policy.subject;
                tracing::warn!(
                    fix = "run `seatgate doctor`",
                    "{} has lost recent changes to {subject}",
                    self.table
                );
                Change::AnyKey
            }
            Progress::TooFarAhead => Change::AnyKey,
            // The store may have restarted and lost quiet writes, or the view may be half updated.
            _ if state.failure.is_some() || is_mark_new => Change::AnyKey,
            Progress::Advanced(change) => change,
            Progress::Unchanged => return Ok((position, false)),
        };
        if is_mark_new && let Some(mark) = &position.mark {
            self.view.learn(mark);
        }
        let has_changed = self.view.update(&self.table, change).await?;
        // A writer that keeps no log may have revoked something. Only a log entry lets its loss be noticed.
        if self.policy.refuses_rollback
            && !position.is_stamp_logged()
            && let Err(error) = self.table.begin_log().await
        {
            tracing::debug!(%error, "cannot log a change to {}", self.table);
        }
        Ok((position, has_changed))
    }

    /// Records a loss, if there is one. A store that refuses, such as a read-only one, is asked again every second.
    async fn try_to_record_loss(&self, failure: &mut Option<RecordFailure>) {
        if let Some(failure) = failure
            && failure.at.elapsed() < RECORD_PAUSE
        {
            return;
        }
        let Err(error) = self.record_loss().await else {
            *failure = None;
            return;
        };
        if failure.as_ref().is_none_or(|last| last.error != error) {
            let subject = self.policy.subject;
            let fix = "mend the store before this gateway stops";
            tracing::warn!(%error, fix, "cannot record lost changes to {subject}, so other gateways may not know of them");
        }
        let at = Instant::now();
        *failure = Some(RecordFailure { error, at });
    }

    /// Writes to the table what the latest poll found that it has lost.
    async fn record_loss(&self) -> Result<(), StoreError> {
        let state = self.state.load_full();
        let Some(position) = &state.position else {
            return Ok(());
        };
        let mark = position.mark.as_ref();
        match state.failure.as_ref().map(StoreError::kind) {
            None => self.view.write_back(&self.table, mark).await,
            Some(ErrorKind::RolledBack) => self.table.mark_rollback(position).await,
            Some(_) => Ok(()),
        }
    }

    fn is_usable(&self, state: &FollowState) -> bool {
        let Some(confirmed_at) = state.confirmed_at else {
            return false;
        };
        let grace = Duration::from_millis(self.stale_grace_millis.load(Relaxed));
        self.policy.outlasts_outage || confirmed_at.elapsed() < grace
    }

    fn rolled_back(&self) -> StoreError {
        let message = format!(
            "{} went backwards: it has lost changes to {} that a gateway saw, perhaps a revocation; put the \
             newest data back or run `seatgate restore`, with a backup made now if there is no other",
            self.table, self.policy.subject
        );
        StoreError::new(ErrorKind::RolledBack, message)
    }

    fn log_health(&self, old: &FollowState, new: &FollowState, is_usable: bool) {
        let subject = self.policy.subject;
        let consequence = self.policy.consequence;
        let fix = "run `seatgate doctor`";
        match &new.failure {
            Some(error) if is_usable => {
                tracing::warn!(%error, fix, "the store of {subject} does not answer, so the copy in memory is used for now");
            }
            Some(error) => tracing::error!(fix, "{consequence}, because {error}"),
            None if old.failure.is_some() => tracing::info!("{subject} can be read again"),
            None => {}
        }
    }
}

fn is_outage(error: &StoreError) -> bool {
    error.kind() == ErrorKind::Unavailable
}
