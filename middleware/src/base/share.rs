//! Fair shares of anything that can be counted.
//!
//! There is one rule: nobody takes more than they leave free. The first holder can so have half, and the next
//! half of the rest.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, Hash, RandomState};
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::digest::DigestHasher;

/// Whose share something counts against: a caller, or before authentication an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Holder(u64);

pub(crate) type ByHolder<T> = HashMap<Holder, T, BuildHasherDefault<DigestHasher>>;

impl Holder {
    /// Returns the holder that `name` stands for.
    pub fn of(name: impl Hash) -> Self {
        // Keyed, so that nobody can aim for another's slot.
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(KEY.hash_one(name))
    }

    pub(crate) fn of_address(address: Option<IpAddr>) -> Self {
        Self::of(address.map(client_network))
    }

    /// The same holder with a share of its own in `scope`.
    pub fn within(self, scope: Self) -> Self {
        Self(self.0 ^ scope.0)
    }

    pub(crate) fn slot<T>(self, slots: &[T]) -> &T {
        // Not by the bits that choose a bucket, since a slot may hold a table.
        &slots[(self.0 >> 32) as usize % slots.len()]
    }
}

/// The address that stands for a client in its shares. Over IPv6, each has a /64 to choose from.
pub fn client_network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
        address => address,
    }
}

/// A number that stands for whom a gate refused with `response`: the caller, or else the client's address.
pub fn refused_sender<B>(response: &http::Response<B>) -> Option<u64> {
    response.extensions().get::<Holder>().map(|holder| holder.0)
}

/// A fixed amount of something, of which each holder may use at most half of what the others leave.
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

/// A part of a pool, given back on drop.
#[derive(Debug)]
pub struct Share {
    pool: Arc<Pool>,
    holder: Holder,
    amount: usize,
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

    /// Nothing yet, for `holder`.
    pub fn share(self: &Arc<Self>, holder: Holder) -> Share {
        Share {
            pool: Arc::clone(self),
            holder,
            amount: 0,
        }
    }

    /// One more for `holder`, who may have at most `most`, and a few whenever there are any.
    pub fn take_one(self: &Arc<Self>, holder: Holder, most: usize) -> Option<Share> {
        const FEW: usize = 4;
        let mut share = self.share(holder);
        share
            .set(1, |used, held| {
                used <= self.total && held <= most && (held <= FEW || held <= self.total - used)
            })
            .then_some(share)
    }
}

impl Share {
    /// A holder's only share needs no more than to fit, and the pool's only share not even that.
    pub fn resize(&mut self, amount: usize) -> bool {
        let total = self.pool.total;
        let shrinks = amount <= self.amount;
        self.set(amount, |used, held| {
            shrinks || used == amount || (used <= total && (held == amount || held <= total - used))
        })
    }

    /// The same, once others have made room.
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

    /// Counts `amount` whatever the rule says.
    pub fn force(&mut self, amount: usize) {
        self.set(amount, |_, _| true);
    }

    /// `allows` is asked about what would be used in all, and by the holder.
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
        if amount < std::mem::replace(&mut self.amount, amount) {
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
