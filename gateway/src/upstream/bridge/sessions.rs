//! The sessions of all bridged routes, by caller, within one bound on their memory.

use std::collections::{BinaryHeap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use seatgate::Refusal;
use tokio::sync::watch;

use super::caller::{Caller, Digest, digest};
use super::instance::Instance;
use super::parked::ParkedCalls;
use super::rpc::Rpc;
use super::session::Session;
use crate::secrets::random_secret;

/// The most sessions of one caller on one route. Many clients never delete theirs.
const MOST_SESSIONS_EACH: usize = 256;
/// The most memory for all sessions together.
pub const TOTAL_BYTES: usize = 16 << 20;
/// The sessions are measured again each time that they may have grown by this much.
const RECOUNT_AFTER: usize = TOTAL_BYTES / 32;
/// Roughly the memory of an [`Owner`] without sessions.
const EMPTY_OWNER: usize = 512;

/// The sessions of a gateway. They last through reloads.
#[derive(Default)]
pub struct Sessions {
    owners: Mutex<HashMap<Digest, Arc<Owner>>>,
    /// The bytes that were added since the sessions were last measured.
    growth: AtomicUsize,
}

/// One caller on one route, with everything of theirs that outlives a server.
#[derive(Default)]
pub struct Owner {
    sessions: Mutex<Vec<Arc<Session>>>,
    pub parked: Mutex<ParkedCalls>,
    /// The newest server for requests without a session. Open `subscriptions/listen` streams move on to it.
    pub newest_server: watch::Sender<Weak<Instance>>,
}

/// Which of its caller's requests a server serves.
#[derive(Clone, PartialEq, Eq)]
pub enum Reach {
    /// All of them.
    Caller,
    /// Those of the session with this id.
    Session(String),
    /// Those without a session.
    Sessionless,
}

/// The clients that one server serves.
#[derive(Clone)]
pub struct Audience {
    pub owner: Arc<Owner>,
    pub reach: Reach,
}

/// A session that ends when this is dropped, unless it is kept.
pub struct SessionGuard {
    owner: Arc<Owner>,
    pub session: Arc<Session>,
    is_kept: bool,
}

impl Sessions {
    /// Returns the state of `caller` on the route at `path`.
    pub fn owner(&self, path: &str, caller: &Caller) -> Arc<Owner> {
        let key = digest([
            path,
            caller.header("x-auth-issuer"),
            caller.header("x-auth-subject"),
            caller.user(),
        ]);
        let owner = {
            let mut owners = self.owners.lock();
            if let Some(owner) = owners.get(&key) {
                return Arc::clone(owner);
            }
            Arc::clone(owners.entry(key).or_default())
        };
        self.note_growth(EMPTY_OWNER);
        owner
    }

    /// Starts a session of `owner` for the client that sent `initialize`.
    ///
    /// # Errors
    ///
    /// Returns [`Refusal::Misconfigured`] if the system gives no random bytes for the id.
    pub fn open(
        self: &Arc<Self>,
        owner: &Arc<Owner>,
        initialize: Rpc,
        caller: &Caller,
    ) -> Result<SessionGuard, Refusal> {
        let id = random_secret().map_err(|_| Refusal::Misconfigured)?;
        let session = Arc::new(Session::new(id, initialize, caller, Arc::downgrade(self)));
        if owner.sessions.lock().len() >= MOST_SESSIONS_EACH {
            owner.evict();
        }
        owner.sessions.lock().push(Arc::clone(&session));
        self.note_growth(session.bytes());
        Ok(SessionGuard {
            owner: Arc::clone(owner),
            session,
            is_kept: false,
        })
    }

    /// Notes that the sessions take `bytes` more, and ends some if they now take too much.
    pub fn note_growth(&self, bytes: usize) {
        if self.growth.fetch_add(bytes, Ordering::Relaxed) + bytes >= RECOUNT_AFTER {
            self.growth.store(0, Ordering::Relaxed);
            self.trim();
        }
    }

    /// Forgets owners that hold nothing. Then ends sessions of whoever takes most, until all fit.
    fn trim(&self) {
        let owners: Vec<Arc<Owner>> = {
            let mut owners = self.owners.lock();
            owners.retain(|_, owner| {
                Arc::strong_count(owner) > 1 || !owner.sessions.lock().is_empty()
            });
            owners.values().cloned().collect()
        };
        let mut total = 0;
        let mut largest = BinaryHeap::new();
        for (index, owner) in owners.iter().enumerate() {
            let bytes: usize = owner.sessions().iter().map(|session| session.bytes()).sum();
            total += bytes;
            largest.push((bytes, index));
        }
        while total > TOTAL_BYTES
            && let Some((bytes, index)) = largest.pop()
        {
            if let Some(freed) = owners[index].evict() {
                total = total.saturating_sub(freed);
                largest.push((bytes.saturating_sub(freed), index));
            }
        }
    }
}

impl Owner {
    /// Returns the session with this id, and notes that it was used.
    ///
    /// # Errors
    ///
    /// Returns [`Refusal::UnknownSession`] if this caller has no such session.
    pub fn session(&self, id: &str) -> Result<Arc<Session>, Refusal> {
        let session = self
            .sessions
            .lock()
            .iter()
            .rev()
            .find(|session| session.id == id)
            .cloned();
        let session = session.ok_or(Refusal::UnknownSession)?;
        session.touch();
        Ok(session)
    }

    /// Ends `session`.
    pub fn close(&self, session: &Session) {
        self.sessions.lock().retain(|other| other.id != session.id);
        session.close();
    }

    fn sessions(&self) -> Vec<Arc<Session>> {
        self.sessions.lock().clone()
    }

    /// Ends the session that will be missed least, and returns the bytes that this frees.
    ///
    /// It is one of the client program with the most sessions. So a program that opens a session for each call does
    /// not push out the one session of an editor.
    fn evict(&self) -> Option<usize> {
        let sessions = self.sessions();
        let mut counts: HashMap<Digest, usize> = HashMap::new();
        for session in &sessions {
            *counts.entry(session.program).or_default() += 1;
        }
        let victim = sessions.iter().min_by_key(|session| {
            (
                std::cmp::Reverse(counts[&session.program]),
                session.importance(),
            )
        })?;
        let bytes = victim.bytes();
        self.close(victim);
        tracing::debug!("ended an unused session: the limit on sessions was reached");
        Some(bytes)
    }
}

impl Audience {
    /// Returns the sessions and `subscriptions/listen` streams that the server serves.
    pub fn sessions(&self) -> Vec<Arc<Session>> {
        let mut sessions = self.owner.sessions();
        match &self.reach {
            Reach::Caller => {}
            Reach::Session(id) => sessions.retain(|session| session.id == *id),
            Reach::Sessionless => sessions.retain(|session| !session.initialize.is_request()),
        }
        sessions
    }

    /// Whether both stand for the same clients of the same caller.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.owner, &other.owner) && self.reach == other.reach
    }
}

impl SessionGuard {
    /// Lets the session go on until its client deletes it.
    pub fn keep(mut self) {
        self.is_kept = true;
    }
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        if !self.is_kept {
            self.owner.close(&self.session);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn open(sessions: &Arc<Sessions>, user: &str, program: &str, padding: usize) -> Arc<Session> {
        let mut caller = Caller::default();
        caller.headers.insert("x-auth-user", user.parse().unwrap());
        let params = json!({"clientInfo": {"name": program}, "padding": "x".repeat(padding)});
        let owner = sessions.owner("/mcp", &caller);
        let guard = sessions
            .open(&owner, Rpc::calling("initialize", &params), &caller)
            .unwrap();
        let session = Arc::clone(&guard.session);
        guard.keep();
        session
    }

    fn live(sessions: &[Arc<Session>]) -> impl Iterator<Item = &Arc<Session>> {
        sessions
            .iter()
            .filter(|session| !session.closed.is_cancelled())
    }

    #[test]
    fn a_program_that_never_deletes_its_sessions_loses_its_own_oldest() {
        let sessions = Arc::default();
        let editor = open(&sessions, "alice", "editor", 0);
        let hosted: Vec<_> = (0..1000)
            .map(|_| open(&sessions, "alice", "hosted", 0))
            .collect();
        assert!(!editor.closed.is_cancelled());
        assert_eq!(live(&hosted).count(), MOST_SESSIONS_EACH - 1);
        assert!(hosted[0].closed.is_cancelled() && !hosted[999].closed.is_cancelled());
    }

    #[test]
    fn all_sessions_stay_within_the_total_at_the_cost_of_those_who_hold_most() {
        let sessions = Arc::default();
        let quiet = open(&sessions, "quiet", "editor", 0);
        let mut large = Vec::new();
        for index in 0..1000 {
            large.push(open(
                &sessions,
                &format!("noisy-{}", index % 8),
                "hosted",
                60_000,
            ));
        }
        let bytes: usize = live(&large).map(|session| session.bytes()).sum();
        assert!((TOTAL_BYTES / 2..=TOTAL_BYTES + RECOUNT_AFTER).contains(&bytes));
        assert!(!quiet.closed.is_cancelled());
    }
}
