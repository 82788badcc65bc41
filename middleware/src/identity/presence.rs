//! Who is calling now.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

use super::Identity;
use crate::base::clock;
use crate::base::share::{ByHolder, Holder};

/// A client without a stream holds nothing open between its calls.
const MEMORY: Duration = Duration::from_secs(5 * 60);
const SHARDS: usize = 16;
/// Of a shard. Past that, only those with something open are remembered.
const MOST_IDLE: usize = 1024;

/// The callers of the gates that were [given it](crate::GateBuilder::presence). Clones share one table.
#[derive(Clone, Debug, Default)]
pub struct Presence(Arc<[Mutex<Shard>; SHARDS]>);

/// One caller at one gate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Present {
    /// The user id.
    pub user: String,
    /// The name of their source.
    pub source: String,
    /// The gate's URL.
    pub url: String,
    /// Their running calls.
    pub calls: usize,
    /// Their open streams that only listen.
    pub streams: usize,
    /// When their latest request came, to the second.
    pub last_seen: SystemTime,
}

#[derive(Debug, Default)]
struct Shard {
    callers: ByHolder<Arc<Entry>>,
    /// How many had something open at the last sweep.
    busy: usize,
}

#[derive(Debug)]
struct Entry {
    user: Box<str>,
    source: Arc<str>,
    url: Arc<str>,
    /// Calls, and streams.
    open: [AtomicUsize; 2],
    last_seen: AtomicU64,
}

/// One gate's way into the table.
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
    /// All who have something open or have called in the last five minutes, by user id.
    pub fn callers(&self) -> Vec<Present> {
        let mut all = Vec::new();
        for shard in &*self.0 {
            all.extend(shard.lock().callers.values().map(|entry| Present {
                user: entry.user.to_string(),
                source: entry.source.to_string(),
                url: entry.url.to_string(),
                calls: entry.open[0].load(Relaxed),
                streams: entry.open[1].load(Relaxed),
                last_seen: UNIX_EPOCH + Duration::from_secs(entry.last_seen.load(Relaxed)),
            }));
        }
        all.retain(|caller| {
            caller.calls + caller.streams > 0 || caller.last_seen + MEMORY > clock::now()
        });
        all.sort_by(|one, other| (&one.user, &one.url).cmp(&(&other.user, &other.url)));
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
    pub fn enter(&self, caller: &Identity) -> OpenRequest {
        let key = caller.holder().within(self.scope);
        let mut shard = key.slot(&*self.table.0).lock();
        let entry = match shard
            .callers
            .get(&key)
            .filter(|entry| *entry.user == *caller.user_id())
        {
            Some(entry) => Arc::clone(entry),
            None => {
                if shard.callers.len() >= shard.busy + MOST_IDLE {
                    shard
                        .callers
                        .retain(|_, entry| Arc::strong_count(entry) > 1);
                    shard.busy = shard.callers.len();
                }
                let user = caller.user_id().into();
                let source = Arc::clone(&caller.0.source_name);
                let (open, last_seen) = Default::default();
                let entry = Arc::new(Entry {
                    user,
                    source,
                    url: Arc::clone(&self.url),
                    open,
                    last_seen,
                });
                shard.callers.insert(key, Arc::clone(&entry));
                entry
            }
        };
        drop(shard);
        entry.open[0].fetch_add(1, Relaxed);
        entry.last_seen.store(clock::unix(), Relaxed);
        OpenRequest {
            entry,
            is_stream: false,
        }
    }
}

impl OpenRequest {
    pub fn count_as_stream(&mut self) {
        self.entry.open[usize::from(self.is_stream)].fetch_sub(1, Relaxed);
        self.entry.open[1].fetch_add(1, Relaxed);
        self.is_stream = true;
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.entry.open[usize::from(self.is_stream)].fetch_sub(1, Relaxed);
    }
}
