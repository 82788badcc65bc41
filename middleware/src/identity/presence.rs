//! Tracks who has calls or streams open, and who has called recently.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

use super::Identity;
use super::actor::Actor;
use crate::base::clock;
use crate::base::share::{ByHolder, Holder};

/// How long a caller is listed after their last request. A client without a stream has nothing open
/// between its calls.
const MEMORY: Duration = Duration::from_secs(5 * 60);
const SHARDS: usize = 16;
/// How many idle callers a shard holds. Beyond that, it drops those who have nothing open.
const MOST_IDLE: usize = 1024;

/// A table of the current callers of all gates that were [given it](crate::GateBuilder::presence).
/// Clones share the table.
#[derive(Clone, Debug, Default)]
pub struct Presence(Arc<[Mutex<Shard>; SHARDS]>);

/// The activity of one caller, or of one of their agents, at one gate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Present {
    /// The user id.
    pub user: String,
    /// The [name](Actor::name) of the agent that acts for the user, if one does.
    pub actor: Option<String>,
    /// The name of the caller's source.
    pub source: String,
    /// The gate's URL.
    pub url: String,
    /// The number of the caller's running calls.
    pub calls: usize,
    /// The number of the caller's open streams that only listen.
    pub streams: usize,
    /// The time of the caller's latest request, to the second.
    pub last_seen: SystemTime,
}

#[derive(Debug, Default)]
struct Shard {
    callers: ByHolder<Arc<Entry>>,
    /// How many callers had something open when idle ones were last dropped.
    busy: usize,
}

#[derive(Debug)]
struct Entry {
    user: Box<str>,
    actor: Option<Box<str>>,
    source: Arc<str>,
    url: Arc<str>,
    calls: AtomicUsize,
    streams: AtomicUsize,
    last_seen: AtomicU64,
}

/// A gate's handle to the [`Presence`] table.
#[derive(Clone, Debug)]
pub(crate) struct RoutePresence {
    table: Presence,
    url: Arc<str>,
    scope: Holder,
}

/// A request that counts as open until this is dropped.
pub(crate) struct OpenRequest {
    entry: Arc<Entry>,
    is_stream: bool,
}

impl Presence {
    /// Returns everyone who has something open or has called in the last five minutes, sorted by
    /// user id.
    pub fn callers(&self) -> Vec<Present> {
        let mut all = Vec::new();
        for shard in &*self.0 {
            all.extend(shard.lock().callers.values().map(|entry| Present {
                user: entry.user.to_string(),
                actor: entry.actor.as_deref().map(str::to_owned),
                source: entry.source.to_string(),
                url: entry.url.to_string(),
                calls: entry.calls.load(Relaxed),
                streams: entry.streams.load(Relaxed),
                last_seen: UNIX_EPOCH + Duration::from_secs(entry.last_seen.load(Relaxed)),
            }));
        }
        all.retain(|caller| {
            caller.calls + caller.streams > 0 || caller.last_seen + MEMORY > clock::now()
        });
        all.sort_by(|one, other| {
            (&one.user, &one.url, &one.actor).cmp(&(&other.user, &other.url, &other.actor))
        });
        all
    }

    pub(crate) fn at(self, url: &str) -> RoutePresence {
        RoutePresence {
            table: self,
            url: url.into(),
            scope: Holder::of(url),
        }
    }
}

impl RoutePresence {
    /// Counts a new request of `caller` as a running call.
    pub fn enter(&self, caller: &Identity) -> OpenRequest {
        let actor = caller.actor().map(Actor::name);
        let mut key = caller.holder().within(self.scope);
        if let Some(name) = actor {
            key = key.within(Holder::of(("actor", name)));
        }
        let mut shard = key.slot(&*self.table.0).lock();
        let entry = match shard
            .callers
            .get(&key)
            .filter(|entry| *entry.user == *caller.user_id())
        {
            Some(entry) => Arc::clone(entry),
            None => {
                if shard.callers.len() >= shard.busy + MOST_IDLE {
                    shard.drop_idle();
                }
                let entry = Arc::new(Entry {
                    user: caller.user_id().into(),
                    actor: actor.map(Box::from),
                    source: Arc::clone(&caller.0.source_name),
                    url: Arc::clone(&self.url),
                    calls: AtomicUsize::new(0),
                    streams: AtomicUsize::new(0),
                    last_seen: AtomicU64::new(0),
                });
                shard.callers.insert(key, Arc::clone(&entry));
                entry
            }
        };
        drop(shard);
        entry.calls.fetch_add(1, Relaxed);
        entry.last_seen.store(clock::unix(), Relaxed);
        OpenRequest {
            entry,
            is_stream: false,
        }
    }
}

impl Shard {
    /// Drops idle agents, and idle users only if they fill half of the room. Callers name their own
    /// agents, and must not be able to push other users off the list that way.
    fn drop_idle(&mut self) {
        let is_busy = |entry: &Arc<Entry>| Arc::strong_count(entry) > 1;
        self.callers
            .retain(|_, entry| is_busy(entry) || entry.actor.is_none());
        self.busy = self.callers.values().filter(|it| is_busy(it)).count();
        if self.callers.len() >= self.busy + MOST_IDLE / 2 {
            self.callers.retain(|_, entry| is_busy(entry));
        }
    }
}

impl OpenRequest {
    /// Counts the request as a listening stream from now on, and no longer as a call.
    pub fn count_as_stream(&mut self) {
        self.counter().fetch_sub(1, Relaxed);
        self.entry.streams.fetch_add(1, Relaxed);
        self.is_stream = true;
    }

    fn counter(&self) -> &AtomicUsize {
        if self.is_stream {
            &self.entry.streams
        } else {
            &self.entry.calls
        }
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.counter().fetch_sub(1, Relaxed);
    }
}
