//! The bytes of requests and replies that are in memory.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::refusal::Refusal;
use crate::base::scheduler::Scheduler;
use crate::base::share::{Holder, Pool, Share};

/// Less than a connection's own buffers, and so bounded with the open requests.
const UNCOUNTED: usize = 2 << 10;
/// Up to this size, messages have a quarter of the budget to themselves.
pub(crate) const SMALL: usize = 256 << 10;
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const OVER: Refusal = Refusal::OverShare("memory for large messages");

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

/// One message's part of the budget, given back on drop.
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    pub holder: Holder,
    /// With whether it is of the pool for large messages.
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

    /// Makes it `bytes` in all, or refuses. A request can be sent again.
    pub fn resize(&mut self, bytes: usize) -> Result<(), Refusal> {
        if self
            .share_for(bytes)
            .is_none_or(|share| share.resize(bytes))
        {
            Ok(())
        } else {
            Err(OVER)
        }
    }

    /// The same within a minute, for a reply. Ask once for a small and once for a large size, each the most that
    /// it can come to, so that nobody who holds a large share waits.
    pub async fn wait_for(&mut self, bytes: usize) -> Result<(), Refusal> {
        let _earlier = self.share.take();
        let Some(share) = self.share_for(bytes) else {
            return Ok(());
        };
        tokio::time::timeout(LONGEST_WAIT, share.wait_for(bytes))
            .await
            .map_err(|_| OVER)
    }

    /// Counts `bytes` that replace a message which was admitted, and so are never refused.
    pub fn force(&mut self, bytes: usize) {
        self.share_for(bytes)
            .into_iter()
            .for_each(|share| share.force(bytes));
    }

    /// `bytes`, which keep the share until their last copy is dropped. The reservation is then empty.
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

    fn share_for(&mut self, bytes: usize) -> Option<&mut Share> {
        let is_large = bytes > SMALL;
        self.share
            .take_if(|(_, was_large)| bytes <= UNCOUNTED || *was_large != is_large);
        let pool = if is_large {
            &self.budget.large
        } else {
            &self.budget.small
        };
        (bytes > UNCOUNTED).then(|| {
            &mut self
                .share
                .get_or_insert_with(|| (pool.share(self.holder), is_large))
                .0
        })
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
