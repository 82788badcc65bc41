//! What judges a route's open responses, and what a reload has done to it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use crate::base::error::ConfigError;
use crate::identity::authenticator::Authenticator;
use crate::identity::presence::RoutePresence;
use crate::layers::stamp::TrustedProxies;
use crate::mcp::limits::Limits;
use crate::policy::policies::Policies;

const LONGEST_GRACE: Duration = Duration::from_secs(24 * 60 * 60);

/// The settings by which a route admits callers and judges their open responses, and whether a
/// reload has replaced them.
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
    /// Creates an open route with the default settings and no policy.
    pub fn new(authenticator: Authenticator) -> Self {
        Self {
            authenticator,
            grace: super::DEFAULT_GRACE,
            keep_alive: super::DEFAULT_KEEP_ALIVE,
            limits: Limits::default(),
            proxies: TrustedProxies::default(),
            policies: Policies::default(),
            presence: None,
            state: watch::Sender::new(RouteState::Open),
        }
    }

    /// Returns another open route with the same settings.
    pub fn copy(&self) -> Self {
        Self {
            authenticator: self.authenticator.clone(),
            grace: self.grace,
            keep_alive: self.keep_alive,
            limits: self.limits.clone(),
            proxies: self.proxies.clone(),
            policies: self.policies.clone(),
            presence: self.presence.clone(),
            state: watch::Sender::new(RouteState::Open),
        }
    }

    pub fn set_grace(&mut self, grace: Duration) -> Result<(), ConfigError> {
        if grace > LONGEST_GRACE {
            let message = "the grace can be at most 24h";
            return Err(ConfigError::new("expiry_grace", message));
        }
        self.grace = grace;
        Ok(())
    }

    /// Sets the state, unless the route has already been replaced or removed.
    pub fn set_state(&self, state: RouteState) {
        self.state.send_if_modified(|current| {
            let live = matches!(current, RouteState::Open | RouteState::Draining);
            if live {
                *current = state;
            }
            live
        });
    }

    /// Returns the settings that are in force for this route after all reloads, or `None` if it was
    /// removed.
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
