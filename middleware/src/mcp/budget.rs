//! Counts the bytes of requests and replies that are held in memory, against `limits.buffered`.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::refusal::Refusal;
use crate::base::scheduler::Scheduler;
use crate::base::share::{Holder, Pool, Share};

/// A message of up to this size is not counted. It is smaller than a connection's own buffers, so
/// the limit on open requests bounds it.
const UNCOUNTED: usize = 2 << 10;
/// Messages of up to this size have a quarter of the budget to themselves.
pub(crate) const SMALL: usize = 256 << 10;
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const OVER: Refusal = Refusal::OverShare("memory for large messages");

/// The memory for messages, in one pool for small messages and one for large ones.
#[derive(Debug)]
pub(crate) struct Budget {
    small: Arc<Pool>,
    large: Arc<Pool>,
    /// Shares the time that it takes to parse and edit those messages.
    pub scheduler: Scheduler,
}

impl Budget {
    pub fn new(total: usize, scheduler: Scheduler) -> Arc<Self> {
        Arc::new(Self {
            small: Pool::new(total / 4),
            large: Pool::new(total - total / 4),
            scheduler,
        })
    }

    /// Returns a budget that draws on the same memory, with another scheduler.
    pub fn with_scheduler(&self, scheduler: Scheduler) -> Arc<Self> {
        Arc::new(Self {
            small: Arc::clone(&self.small),
            large: Arc::clone(&self.large),
            scheduler,
        })
    }
}

/// One message's part of the budget. Dropping it gives that part back.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    pub holder: Holder,
    /// The reserved bytes, and whether they come from the pool for large messages.
    share: Option<(Share, bool)>,
}

impl Reservation {
    pub fn new(budget: &Arc<Budget>, holder: Holder) -> Self {
        Self {
            budget: Arc::clone(budget),
            holder,
            share: None,
        }
    }

    /// Returns the scheduler for work on this message.
    pub fn scheduler(&self) -> &Scheduler {
        &self.budget.scheduler
    }

    /// Changes the reservation to `bytes` in all, without waiting. It is for requests, which a
    /// client can send again.
    ///
    /// # Errors
    ///
    /// Fails if the caller's share of the budget has no room for `bytes`.
    pub fn resize(&mut self, bytes: usize) -> Result<(), Refusal> {
        if let Some(share) = self.share_for(bytes)
            && !share.resize(bytes)
        {
            return Err(OVER);
        }
        Ok(())
    }

    /// Changes the reservation to `bytes` in all, and waits for room. It is for replies, which
    /// cannot be sent again.
    ///
    /// Call it at most once for a small size and once for a large size, each time with the most
    /// that the reply can need. Then no reply waits while it holds a large share.
    ///
    /// # Errors
    ///
    /// Fails if there is no room within a minute.
    pub async fn wait_for(&mut self, bytes: usize) -> Result<(), Refusal> {
        let _earlier = self.share.take();
        let Some(share) = self.share_for(bytes) else {
            return Ok(());
        };
        tokio::time::timeout(LONGEST_WAIT, share.wait_for(bytes))
            .await
            .map_err(|_| OVER)
    }

    /// Changes the reservation to `bytes` even if that exceeds the budget. It is for bytes that
    /// replace a message which was already admitted.
    pub fn force(&mut self, bytes: usize) {
        if let Some(share) = self.share_for(bytes) {
            share.force(bytes);
        }
    }

    /// Moves the reservation into `bytes`, which keep it until their last clone is dropped.
    pub fn attach(&mut self, bytes: Vec<u8>) -> Bytes {
        if self.share.is_some() {
            self.force(bytes.len());
        }
        match self.share.take() {
            Some((share, _)) => Bytes::from_owner(ReservedBuffer {
                bytes,
                _share: share,
            }),
            None => bytes.into(),
        }
    }

    /// Returns a share of the pool that fits a message of `bytes`, or `None` if such a message is
    /// not counted. A share of the other pool is given back.
    fn share_for(&mut self, bytes: usize) -> Option<&mut Share> {
        let is_large = bytes > SMALL;
        if bytes <= UNCOUNTED {
            self.share = None;
            return None;
        }
        self.share.take_if(|(_, was_large)| *was_large != is_large);
        let pool = if is_large {
            &self.budget.large
        } else {
            &self.budget.small
        };
        let (share, _) = self
            .share
            .get_or_insert_with(|| (pool.share(self.holder), is_large));
        Some(share)
    }
}

struct ReservedBuffer {
    bytes: Vec<u8>,
    _share: Share,
}

impl AsRef<[u8]> for ReservedBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
