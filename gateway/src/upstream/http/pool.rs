//! One route's idle connections to its upstream, each kept for the caller who last used it.
//!
//! Taking and keeping a connection cost the same however many callers there are, except that a pool
//! which is half full is searched for an agent's user. The pool belongs to one route of one
//! configuration, so no connection passes between routes or outlives a reload by more than its
//! running call.

use std::collections::VecDeque;
use std::hash::RandomState;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tokio::sync::SemaphorePermit;
use tokio::time::{Instant, sleep};

use super::connection::Connection;
use super::idle_timeout::{IdleTimeout, LONGEST_IDLE};
use super::owner::Owner;
use crate::process::descriptors;

/// The most idle connections of one route.
const MOST_IDLE: usize = 512;
/// The most idle connections of one owner, so that one caller's burst leaves room for the others.
const MOST_IDLE_PER_OWNER: usize = MOST_IDLE / 2;

/// The idle connections of one route.
#[derive(Default)]
pub(super) struct Pool(Mutex<PoolState>);

#[derive(Default)]
struct PoolState {
    /// Each owner's connections, oldest first. No list is empty. The owner who used one longest ago
    /// comes first.
    by_owner: LinkedHashMap<Owner, VecDeque<IdleConnection>, RandomState>,
    count: usize,
    timeout: IdleTimeout,
    has_sweeper: bool,
}

struct IdleConnection {
    connection: Box<Connection>,
    since: Instant,
    /// Its place in the limit on idle connections of all routes.
    permit: SemaphorePermit<'static>,
}

impl Pool {
    /// Takes the connection that `owner` used last, so that the others of a burst can expire.
    pub fn take(&self, owner: &Owner) -> Option<Box<Connection>> {
        let state = &mut *self.0.lock();
        let connections = state.by_owner.get_mut(owner)?;
        let newest = connections.back_mut()?;
        let is_open = newest.check_open(&mut state.timeout);
        if is_open && newest.since.elapsed() >= state.timeout.usable_for() {
            // It stays until the next sweep, to show when the upstream really closes it.
            return None;
        }
        let newest = connections.pop_back()?;
        state.count -= 1;
        if connections.is_empty() {
            state.by_owner.remove(owner);
        }
        is_open.then_some(newest.connection)
    }

    /// Keeps `connection` for the next request of `owner`, if it can carry one. A full pool closes
    /// another for it.
    pub fn keep(self: &Arc<Self>, owner: Owner, mut connection: Box<Connection>) {
        if !connection.check_idle() {
            return;
        }
        let mut state = self.0.lock();
        let surplus = state.insert(owner, connection);
        if !state.has_sweeper {
            state.has_sweeper = true;
            tokio::spawn(Self::sweep(Arc::downgrade(self)));
        }
        drop(state);
        // With more callers than places this happens on every request, so it must not use up the
        // local ports.
        if let Some(mut surplus) = surplus {
            surplus.reset();
        }
    }

    /// Records the timeout for idle connections that the upstream has announced.
    pub fn note_announced_timeout(&self, timeout: Duration) {
        self.0.lock().timeout.note_announced(timeout);
    }

    /// Closes expired connections every few seconds, until the pool is empty or gone.
    async fn sweep(pool: Weak<Self>) {
        loop {
            sleep(LONGEST_IDLE).await;
            let Some(pool) = pool.upgrade() else { return };
            let mut state = pool.0.lock();
            state.close_expired();
            if state.count == 0 {
                state.has_sweeper = false;
                return;
            }
        }
    }
}

impl PoolState {
    /// Adds `connection`, and returns the one that has to be closed for it. That is `connection`
    /// itself if other routes have all the places.
    fn insert(&mut self, owner: Owner, connection: Box<Connection>) -> Option<Box<Connection>> {
        let mut surplus = None;
        let loser = self.loser_at_limit(&owner);
        let free = match loser {
            Some(_) => None,
            None => self.new_permit(),
        };
        let permit = match free {
            Some(permit) => permit,
            None => {
                let Some(evicted) = self.evict(loser) else {
                    return Some(connection);
                };
                surplus = Some(evicted.connection);
                evicted.permit
            }
        };
        let idle = IdleConnection {
            connection,
            since: Instant::now(),
            permit,
        };
        // `or_insert_with` also moves an owner who is already there to the end.
        let connections = self.by_owner.entry(owner).or_insert_with(VecDeque::new);
        connections.push_back(idle);
        self.count += 1;
        surplus
    }

    /// Returns a place for one more connection, unless the pool or the process has none left.
    fn new_permit(&self) -> Option<SemaphorePermit<'static>> {
        if self.count >= MOST_IDLE {
            return None;
        }
        descriptors::for_idle()
    }

    /// Returns who has to make room if `owner` is at their limit. A user's agents have one limit
    /// together with the user, and the least recent of them all makes room.
    fn loser_at_limit(&self, owner: &Owner) -> Option<Owner> {
        if self.count < MOST_IDLE_PER_OWNER {
            return None;
        }
        if !owner.is_agent() {
            let held = self.by_owner.get(owner)?.len();
            return (held >= MOST_IDLE_PER_OWNER).then(|| owner.clone());
        }
        let all = self.by_owner.iter();
        let mut related = all.filter(|(other, _)| other.has_user_of(owner));
        let (least_recent, connections) = related.next()?;
        let others: usize = related.map(|(_, connections)| connections.len()).sum();
        (connections.len() + others >= MOST_IDLE_PER_OWNER).then(|| least_recent.clone())
    }

    /// Removes the oldest connection of `loser`, or else of the least recent owner.
    fn evict(&mut self, loser: Option<Owner>) -> Option<IdleConnection> {
        let loser = match loser {
            Some(loser) => loser,
            None => self.by_owner.front()?.0.clone(),
        };
        let connections = self.by_owner.get_mut(&loser)?;
        let evicted = connections.pop_front()?;
        self.count -= 1;
        if connections.is_empty() {
            self.by_owner.remove(&loser);
        }
        Some(evicted)
    }

    fn close_expired(&mut self) {
        self.count = 0;
        self.by_owner.retain(|_, connections| {
            connections.retain_mut(|idle| {
                idle.check_open(&mut self.timeout) && idle.since.elapsed() < LONGEST_IDLE
            });
            self.count += connections.len();
            !connections.is_empty()
        });
    }
}

impl IdleConnection {
    /// Whether the upstream has left this connection open. Either answer is recorded in `timeout`.
    fn check_open(&mut self, timeout: &mut IdleTimeout) -> bool {
        if let Some(closed_at) = self.connection.closed_at() {
            timeout.note_closed(closed_at.duration_since(self.since), closed_at);
            return false;
        }
        timeout.note_open(self.since.elapsed());
        true
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use seatgate::testing::{principal, unverified_identity};
    use tokio::io::{AsyncReadExt, DuplexStream};

    use super::*;

    /// Puts a new connection into the pool, and returns the upstream's end of it.
    async fn keep(pool: &Arc<Pool>, owner: Owner) -> DuplexStream {
        let (ours, theirs) = tokio::io::duplex(1024);
        pool.keep(owner, Connection::new(Box::new(ours)).await.unwrap());
        theirs
    }

    fn caller(number: usize) -> Owner {
        let mut request = http::Request::new(());
        let identity = unverified_identity(principal(&format!("user{number}")));
        request.extensions_mut().insert(identity);
        Owner::of(&request).unwrap()
    }

    fn is_closed(upstream: &mut DuplexStream) -> bool {
        tokio::task::unconstrained(upstream.read_to_end(&mut Vec::new()))
            .now_or_never()
            .is_some()
    }

    #[tokio::test(start_paused = true)]
    async fn an_idle_connection_is_not_used_late_and_is_closed_without_any_request() {
        let pool = Arc::<Pool>::default();
        for _ in 0..2 {
            let mut first = keep(&pool, caller(0)).await;
            sleep(LONGEST_IDLE / 2).await;
            let mut second = keep(&pool, caller(0)).await;
            sleep(LONGEST_IDLE + Duration::from_millis(10)).await;
            assert!(is_closed(&mut first));
            assert!(pool.take(&caller(0)).is_none());
            sleep(LONGEST_IDLE).await;
            assert!(is_closed(&mut second));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_given_up_before_an_upstream_that_keeps_closing_them_does_so() {
        let pool = Arc::<Pool>::default();
        for is_used in [true, true, true, false] {
            let _open = keep(&pool, caller(0)).await;
            sleep(Duration::from_millis(1100)).await;
            assert_eq!(pool.take(&caller(0)).is_some(), is_used);

            let upstream = keep(&pool, caller(1)).await;
            sleep(Duration::from_secs(2)).await;
            drop(upstream);
            assert!(pool.take(&caller(1)).is_none());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn ten_thousand_callers_stay_within_the_bound_and_the_least_recent_make_room() {
        let pool = Arc::<Pool>::default();
        let mut regular = keep(&pool, Owner::Anonymous).await;
        let mut upstreams = Vec::new();
        for number in 0..10_000 {
            upstreams.push(keep(&pool, caller(number)).await);
            pool.keep(Owner::Anonymous, pool.take(&Owner::Anonymous).unwrap());
        }
        let first_open = upstreams.iter_mut().position(|end| !is_closed(end));
        assert_eq!(first_open, Some(10_000 - (MOST_IDLE - 1)));
        assert_eq!(pool.0.lock().by_owner.len(), MOST_IDLE);
        assert!(!is_closed(&mut regular));
        assert!(pool.take(&caller(10_000)).is_none());
        assert!(pool.take(&caller(9_999)).is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn one_callers_burst_takes_no_other_callers_connection() {
        let pool = Arc::<Pool>::default();
        let _quiet = keep(&pool, caller(0)).await;
        let mut burst = Vec::new();
        for _ in 0..2 * MOST_IDLE {
            burst.push(keep(&pool, caller(1)).await);
        }
        assert_eq!(pool.0.lock().count, MOST_IDLE_PER_OWNER + 1);
        assert!(pool.take(&caller(0)).is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn one_users_agents_take_no_other_users_connection() {
        let pool = Arc::<Pool>::default();
        let _quiet = keep(&pool, caller(0)).await;
        let mut burst = Vec::new();
        for number in 0..2 * MOST_IDLE {
            let actor = seatgate::Actor::new(&format!("agent{number}"), None).unwrap();
            let mut request = http::Request::new(());
            let identity = unverified_identity(principal("user1").with_actor(actor));
            request.extensions_mut().insert(identity);
            burst.push(keep(&pool, Owner::of(&request).unwrap()).await);
        }
        assert_eq!(pool.0.lock().count, MOST_IDLE_PER_OWNER + 1);
        assert!(pool.take(&caller(0)).is_some());
    }
}
