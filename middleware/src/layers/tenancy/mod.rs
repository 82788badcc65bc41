//! The layer that keeps callers out of each other's data, for a backend that does not do so itself.

mod arguments;
mod knowledge_base;
mod memory_core;
mod stages;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use tower::Layer;

use self::stages::{Confine, Resolve, Tools};
use super::authorize::PolicyLayer;
use crate::base::error::ConfigError;
use crate::identity::names::Profile;
use crate::mcp::limits::Limits;
use crate::policy::policies::Policies;
use crate::stage::order::{LayerKind, LayerSet};
use crate::stage::{AnyStage, Guarded};

/// Whether the callers of a backend are kept apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tenants {
    /// No caller reads or changes another's data.
    #[default]
    Private,
    /// The callers are one team that shares on purpose. Every tool passes as it was called.
    Shared,
}

/// Refuses and unlists the tools of a [`Profile`]'s backend that cross tenants or that it does not
/// know, and confines the others to the caller by their arguments. A [`Gate`](crate::Gate) with a
/// profile has it.
///
/// It needs a credential layer with the same profile outside it. Mount the guard, sessions,
/// policies and rate limits inside it. There, [`Message::tool`](crate::Message::tool) is the tool
/// that the backend will run.
///
/// ```
/// use seatgate::{Profile, TenancyLayer};
///
/// let layer = TenancyLayer::new(Profile::MemoryCore).trust_tools(["who_is_online"])?;
/// # Ok::<(), seatgate::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct TenancyLayer {
    profile: Profile,
    tenants: Tenants,
    trusted: BTreeSet<String>,
    limits: Limits,
}

impl TenancyLayer {
    /// Creates a layer that keeps apart the tenants of `profile`'s backend.
    pub fn new(profile: Profile) -> Self {
        Self {
            profile,
            tenants: Tenants::Private,
            trusted: BTreeSet::new(),
            limits: Limits::default(),
        }
    }

    /// Sets whether callers are kept apart.
    pub fn tenants(mut self, tenants: Tenants) -> Self {
        self.tenants = tenants;
        self
    }

    /// Lets calls of `tools` through unchanged, even if the profile does not know them or they
    /// cross tenants.
    ///
    /// # Errors
    ///
    /// Fails if an entry is not one tool's exact name, or is a name under which the backend runs
    /// another tool.
    pub fn trust_tools(
        mut self,
        tools: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        for tool in tools {
            let tool = tool.as_ref().trim();
            let run = memory_core::tool_run_for(tool);
            if run.is_empty() || tool.contains(['*', '?', ',', ' ']) {
                let message =
                    format!("{tool:?} is not a tool's name: name each tool exactly, by itself");
                return Err(ConfigError::new("trust_tools", message));
            }
            if run != tool {
                let message = format!("the server runs {tool:?} as {run:?}: write that name");
                return Err(ConfigError::new("trust_tools", message));
            }
            self.trusted.insert(tool.to_owned());
        }
        Ok(self)
    }

    /// Sets the memory budget for the messages that the layer rewrites, the scheduler for long
    /// messages, and the limits for reading the body if no layer further out has read it.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Returns the stage that works out which tool the backend will run.
    pub(crate) fn resolver(&self) -> AnyStage {
        Arc::new(Resolve(self.limits.clone()))
    }

    /// Returns the stage that checks and completes arguments, or `None` if tenants are shared.
    pub(crate) fn confiner(&self) -> Option<AnyStage> {
        let confine = Confine {
            tools: self.tools()?,
            limits: self.limits.clone(),
        };
        Some(Arc::new(confine))
    }

    /// Returns the policy that refuses and unlists whole tools. It is empty if tenants are shared.
    pub(crate) fn policies(&self) -> Policies {
        self.tools().map(Policies::of).unwrap_or_default()
    }

    fn tools(&self) -> Option<Tools> {
        (self.tenants == Tenants::Private).then(|| Tools {
            profile: self.profile,
            trusted: self.trusted.clone(),
        })
    }
}

impl<S> Layer<S> for TenancyLayer {
    type Service = Guarded<S>;

    fn layer(&self, inner: S) -> Guarded<S> {
        let mut stages = vec![self.resolver()];
        stages.extend(self.confiner());
        if let Some(tools) = self.tools() {
            let policy = PolicyLayer::new(tools).limits(self.limits.clone());
            stages.push(Arc::new(policy));
        }
        Guarded::new(stages, LayerSet::from_iter([LayerKind::Tenancy]), inner)
    }
}
