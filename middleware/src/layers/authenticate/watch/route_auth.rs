//! What judges a route's open responses, and what a reload has done to it.

use crate::identity::presence::RoutePresence;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::identity::authenticator::Authenticator;
use crate::layers::stamp::TrustedProxies;
use crate::mcp::limits::Limits;
use crate::policy::policies::Policies;

/// A route's authenticator and policies, and what has become of it since its streams were opened.
#[derive(Debug)]
pub(crate) struct RouteAuth {
    pub authenticator: Authenticator,
    pub grace: Duration,
    pub keep_alive: Duration,
    pub limits: Limits,
    pub proxies: TrustedProxies,
    pub policies: Policies,
    pub presence: Option<RoutePresence>,
    pub(super) state: watch::Sender<RouteState>,
}

#[derive(Clone, Debug)]
pub(crate) enum RouteState {
    Open,
    Draining,
    Replaced(Arc<RouteAuth>),
    Removed,
}

impl RouteAuth {
    pub fn new(authenticator: Authenticator, grace: Duration, policies: Policies) -> Self {
        let state = watch::Sender::new(RouteState::Open);
        Self {
            authenticator,
            grace,
            keep_alive: super::DEFAULT_KEEP_ALIVE,
            limits: Limits::default(),
            proxies: TrustedProxies::default(),
            policies,
            presence: None,
            state,
        }
    }

    /// Sets the state. One that is replaced or removed stays so.
    pub fn set_state(&self, state: RouteState) {
        self.state.send_if_modified(|current| {
            let live = matches!(current, RouteState::Open | RouteState::Draining);
            if live {
                *current = state;
            }
            live
        });
    }

    /// Returns the settings that are in force for this route after all reloads, or `None` if it was removed.
    pub fn current(self: &Arc<Self>) -> Option<Arc<Self>> {
        let mut current = Arc::clone(self);
        loop {
            let state = current.state.borrow().clone();
            match state {
                RouteState::Open | RouteState::Draining => return Some(current),
                RouteState::Replaced(successor) => current = successor,
                RouteState::Removed => return None,
            }
        }
    }

    pub fn is_retired(&self) -> bool {
        matches!(
            *self.state.borrow(),
            RouteState::Replaced(_) | RouteState::Removed
        )
    }
}
