//! Remembers what each session's latest list said about the locked tools.
//!
//! Lists differ by caller and by session, so one caller's list vouches for nobody else's call.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::base::share::Holder;

/// How long a list vouches for a tool.
const CONFIRMED_FOR: Duration = Duration::from_secs(30);
/// How long a changed tool is refused without asking again. It is short, so that a server which is
/// rolled back works at once.
const REFUSED_FOR: Duration = Duration::from_secs(1);
/// About how much memory all views may take. A session whose view was evicted is listed again.
const MEMORY: usize = 4 << 20;
const BYTES_BESIDE_VERDICTS: usize = 192;

/// Lets a service that knows when its tools may have changed, such as one that starts and restarts
/// processes, have a [`ToolLockLayer`](crate::ToolLockLayer) check them again at once.
///
/// The service puts its version into the extensions of its response to `tools/list`. The layer puts
/// that version into the extensions of each `tools/call` for which this list vouches. If the service
/// is then at another version, it must not run the call, and responds with its new version in the
/// extensions. The layer lists again, and repeats the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToolsVersion(pub u64);

pub(super) struct Views {
    by_session: Cache<Holder, Arc<View>>,
    tool_count: usize,
    /// Counts the signs of a change at the server.
    epoch: AtomicU64,
}

/// What is known of one session's tools.
#[derive(Default)]
pub(super) struct View {
    latest: Mutex<Option<Listed>>,
    /// Held while the layer lists for this session, so that simultaneous calls share one list.
    pub listing: tokio::sync::Mutex<()>,
}

/// One list, or one page of a list.
pub(super) struct Listed {
    /// For each locked tool, whether the list has it unchanged. It is `None` if the list lacks it.
    verdicts: Vec<Option<bool>>,
    pub stamp: Stamp,
}

/// When a list was asked for, and of which server.
#[derive(Clone, Copy)]
pub(super) struct Stamp {
    time: Instant,
    epoch: u64,
    pub version: Option<ToolsVersion>,
}

/// What a list says about one call.
#[derive(Clone, Copy)]
pub(super) struct Verdict {
    pub is_callable: bool,
    /// The version that the service must still have when it gets the call.
    pub version: Option<ToolsVersion>,
}

impl Views {
    pub fn new(tool_count: usize) -> Self {
        Self {
            by_session: Cache::new(MEMORY / (tool_count + BYTES_BESIDE_VERDICTS) + 1),
            tool_count,
            epoch: AtomicU64::new(0),
        }
    }

    /// Returns the view of the session that `key` stands for. A new one is empty.
    pub fn of(&self, key: Holder) -> Arc<View> {
        let create = || Ok::<_, std::convert::Infallible>(Arc::default());
        let Ok(view) = self.by_session.get_or_insert_with(&key, create);
        view
    }

    pub fn forget(&self, key: Holder) {
        self.by_session.remove(&key);
    }

    /// Makes every session list again before its next call, unless its service has a
    /// [`ToolsVersion`].
    pub fn doubt_all(&self) {
        self.epoch.fetch_add(1, Ordering::Relaxed);
    }

    /// Returns the stamp for a list that is about to be asked for.
    pub fn stamp(&self) -> Stamp {
        Stamp {
            time: Instant::now(),
            epoch: self.epoch.load(Ordering::Relaxed),
            version: None,
        }
    }

    /// Returns a list that has none of the locked tools yet.
    pub fn begin_list(&self, stamp: Stamp) -> Listed {
        Listed {
            verdicts: vec![None; self.tool_count],
            stamp,
        }
    }

    /// Returns whether a call of the tool at `position` can be passed on with no further check.
    pub fn is_confirmed(&self, key: Holder, position: usize) -> bool {
        let view = self.by_session.get(&key);
        let verdict = view.and_then(|view| self.verdict(&view, position));
        verdict.is_some_and(|verdict| verdict.is_callable && verdict.version.is_none())
    }

    /// Returns what `view` says about the tool at `position`, or `None` if it is too old to say.
    ///
    /// It says nothing about a tool that its list lacked. That list may have been one page, or for a
    /// narrower token of the same caller.
    pub fn verdict(&self, view: &View, position: usize) -> Option<Verdict> {
        let latest = view.latest.lock();
        let listed = latest.as_ref()?;
        let lifetime = if listed.verdicts[position]? {
            CONFIRMED_FOR
        } else {
            REFUSED_FOR
        };
        let stamp = listed.stamp;
        let is_doubted =
            stamp.version.is_none() && stamp.epoch != self.epoch.load(Ordering::Relaxed);
        if is_doubted || stamp.time.elapsed() >= lifetime {
            return None;
        }
        Some(listed.verdict(position))
    }
}

impl View {
    pub fn set(&self, listed: Listed) {
        *self.latest.lock() = Some(listed);
    }

    /// Forgets the list if it is of the `outdated` version.
    pub fn forget_version(&self, outdated: ToolsVersion) {
        let mut latest = self.latest.lock();
        latest.take_if(|listed| listed.stamp.version == Some(outdated));
    }
}

impl Listed {
    /// Notes an entry for the tool at `position`. If a list has two, the server could run either, so
    /// both must be the locked one.
    pub fn add(&mut self, position: usize, is_same: bool) {
        let verdict = &mut self.verdicts[position];
        *verdict = Some(is_same && *verdict != Some(false));
    }

    /// Returns the verdict of a whole list. A locked tool that it lacks is left to the server, since
    /// the model can have read no other definition of it.
    pub fn verdict(&self, position: usize) -> Verdict {
        Verdict {
            is_callable: self.verdicts[position] != Some(false),
            version: self.stamp.version,
        }
    }
}
