//! Divides a limited resource, such as memory or open requests, fairly between callers.
//!
//! A caller may use at most half of what other callers are not using. So the first caller can have
//! half of the resource, and the next one half of the rest.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, Hash, RandomState};
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::digest::DigestHasher;

/// The key under which the use of a [`Pool`] is counted. It stands for a caller or, before
/// authentication, for a client's address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Holder(u64);

pub(crate) type ByHolder<T> = HashMap<Holder, T, BuildHasherDefault<DigestHasher>>;

impl Holder {
    /// Returns the holder that `name` stands for.
    pub fn of(name: impl Hash) -> Self {
        // The hash has a random key, so that a caller cannot choose a name that collides with
        // another caller's. The key never changes, and gates share nothing through it.
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(KEY.hash_one(name))
    }

    pub(crate) fn of_address(address: Option<IpAddr>) -> Self {
        Self::of(address.map(client_network))
    }

    /// Returns a holder that stands for this one within `scope`, such as a route. Its use of a pool
    /// is counted separately for each scope.
    pub fn within(self, scope: Self) -> Self {
        Self(self.0 ^ scope.0)
    }

    /// Returns the one of `slots` that this holder is assigned to. `slots` must not be empty.
    pub(crate) fn slot<T>(self, slots: &[T]) -> &T {
        // A slot may hold a hash table, which chooses its buckets by the low bits.
        &slots[(self.0 >> 32) as usize % slots.len()]
    }
}

/// Returns the address under which a client's use of resources is counted. For IPv6 that is its /64
/// network, since one client can usually choose any address in it.
pub fn client_network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
        address => address,
    }
}

/// Returns a number that identifies whom a layer refused with `response`: the caller if they are
/// known, and otherwise the client's address. It is `None` for a response that is not such a
/// refusal.
pub fn refused_sender<B>(response: &http::Response<B>) -> Option<u64> {
    response.extensions().get::<Holder>().map(|holder| holder.0)
}

/// A fixed amount of a resource. Each [`Holder`] may use at most half of what the others are not
/// using.
#[derive(Debug)]
pub struct Pool {
    total: usize,
    counts: Mutex<Counts>,
    freed: Notify,
}

#[derive(Debug, Default)]
struct Counts {
    used: usize,
    held: ByHolder<usize>,
}

/// An amount that one holder has taken from a [`Pool`]. Dropping it gives the amount back.
#[derive(Debug)]
pub struct Share {
    pool: Arc<Pool>,
    holder: Holder,
    amount: usize,
    holders_total: usize,
}

impl Pool {
    /// Returns a pool of `total` units, none of them in use.
    pub fn new(total: usize) -> Arc<Self> {
        Arc::new(Self {
            total,
            counts: Mutex::default(),
            freed: Notify::new(),
        })
    }

    /// Returns an empty share for `holder`, which [`Share::resize`] can grow.
    pub fn share(self: &Arc<Self>, holder: Holder) -> Share {
        Share {
            pool: Arc::clone(self),
            holder,
            amount: 0,
            holders_total: 0,
        }
    }

    /// Takes one unit for `holder`, or returns `None` if they would then have more than `most` or
    /// more than their fair share. A holder may always have four units, if the pool has them.
    pub fn take_one(self: &Arc<Self>, holder: Holder, most: usize) -> Option<Share> {
        const FEW: usize = 4;
        let mut share = self.share(holder);
        let is_taken = share.set(1, |used, held| {
            used <= self.total && held <= most && (held <= FEW || held <= self.total - used)
        });
        is_taken.then_some(share)
    }
}

impl Share {
    /// Returns how much this share's holder had of the pool in all, when the share last changed.
    pub(crate) fn holders_total(&self) -> usize {
        self.holders_total
    }

    /// Changes the share to `amount`, and returns whether that was allowed. Shrinking always is.
    ///
    /// The limit of half has two exceptions, so that one large message can always be served. A
    /// holder's only share may take all that is free, and the pool's only share may be of any size.
    pub fn resize(&mut self, amount: usize) -> bool {
        let total = self.pool.total;
        let shrinks = amount <= self.amount;
        self.set(amount, |used, held| {
            shrinks || used == amount || (used <= total && (held == amount || held <= total - used))
        })
    }

    /// Changes the share to `amount`, after waiting until [`resize`](Self::resize) allows that.
    pub async fn wait_for(&mut self, amount: usize) {
        let pool = Arc::clone(&self.pool);
        loop {
            let freed = pool.freed.notified();
            if self.resize(amount) {
                return;
            }
            freed.await;
        }
    }

    /// Changes the share to `amount`, even if that exceeds the holder's share or the pool.
    pub fn force(&mut self, amount: usize) {
        self.set(amount, |_, _| true);
    }

    /// Changes the share to `amount` if `allows` agrees. Its arguments are the amounts that would
    /// then be in use in the whole pool, and by this share's holder.
    fn set(&mut self, amount: usize, allows: impl FnOnce(usize, usize) -> bool) -> bool {
        let mut counts = self.pool.counts.lock();
        let used = counts.used - self.amount + amount;
        let held = counts.held.get(&self.holder).unwrap_or(&0) - self.amount + amount;
        if !allows(used, held) {
            return false;
        }
        counts.used = used;
        if held == 0 {
            counts.held.remove(&self.holder);
        } else {
            counts.held.insert(self.holder, held);
        }
        drop(counts);
        let has_shrunk = amount < self.amount;
        self.amount = amount;
        self.holders_total = held;
        if has_shrunk {
            self.pool.freed.notify_waiters();
        }
        true
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        if self.amount > 0 {
            self.force(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn however_many_take_all_they_can_a_newcomer_finds_room() {
        let pool = Pool::new(1024);
        let take_all =
            |name| std::iter::from_fn(|| pool.take_one(Holder::of(name), 400)).collect::<Vec<_>>();
        let greedy: Vec<_> = (0..6).map(take_all).collect();
        assert_eq!(
            greedy.iter().map(Vec::len).collect::<Vec<_>>(),
            [400, 312, 156, 78, 39, 19]
        );
        assert!(pool.take_one(Holder::of("quiet"), 400).is_some());
        drop(greedy);
        assert!(pool.counts.lock().held.is_empty());
    }

    #[test]
    fn a_share_waits_until_its_holder_has_given_enough_back() {
        let pool = Pool::new(48);
        let alice = Holder::of("alice");
        let mut first = pool.share(alice);
        let mut second = pool.share(alice);
        assert!(first.resize(16) && pool.share(Holder::of("bob")).resize(32));
        let mut waiting = std::pin::pin!(second.wait_for(16));
        assert!((&mut waiting).now_or_never().is_none());
        assert!(first.resize(8) && waiting.now_or_never().is_some());
    }

    #[test]
    fn a_share_may_always_shrink_and_the_only_one_may_be_of_any_size() {
        let pool = Pool::new(48);
        let mut large = pool.share(Holder::of("alice"));
        assert!(large.resize(100));
        let mut small = pool.share(Holder::of("bob"));
        assert!(!small.resize(1));
        small.force(1);
        assert!(!large.resize(101));
        assert!(large.resize(99));
    }

    #[test]
    fn the_addresses_of_one_ipv6_network_share() {
        let of = |text: &str| Holder::of_address(text.parse().ok());
        assert!(
            of("2001:db8::1") == of("2001:db8::f:2") && of("::ffff:192.0.2.1") == of("192.0.2.1")
        );
        assert!(
            of("2001:db8::1") != of("2001:db8:0:1::1")
                && of("::ffff:192.0.2.1") != of("::ffff:192.0.2.2")
        );
    }
}
