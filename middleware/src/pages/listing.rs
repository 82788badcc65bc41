//! Defines [`Listing`]: how a route is shown to people.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;

use http::{Request, Response};
use tower::Service;

use super::tools::RouteService;
use crate::base::body::Body;

/// How a route is shown on the consent page, the account page and its own page.
///
/// The [module's documentation](super) has an example.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Listing {
    pub(crate) title: Option<String>,
    pub(crate) description: Option<String>,
    pub(crate) entries: Vec<ClientEntry>,
    /// For each scope, the globs of the tools that it adds.
    pub(crate) scope_tools: BTreeMap<String, BTreeSet<String>>,
    pub(crate) service: Option<RouteService>,
}

/// The text with which one MCP client reaches a route, ready to paste into the client's file.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientEntry {
    pub(crate) client: String,
    pub(crate) file: String,
    pub(crate) text: String,
    pub(crate) command: Option<String>,
}

impl Listing {
    /// Sets the route's name. The default is its path.
    pub fn title(mut self, title: impl Into<String>) -> Self {
        self.title = Some(title.into());
        self
    }

    /// Sets the text that says what the route is for. Only people who may use the route see it.
    pub fn description(mut self, description: impl Into<String>) -> Self {
        self.description = Some(description.into());
        self
    }

    /// Adds the entry for one client. Anyone who knows the route's URL can read it.
    pub fn entry(mut self, entry: ClientEntry) -> Self {
        self.entries.push(entry);
        self
    }

    /// Sets the route's whole service, with its gate. A person who makes a token for an agent then
    /// ticks tools from the list that it gives them. Without it, they type the names.
    pub fn tools_from<S>(mut self, service: S) -> Self
    where
        S: Service<Request<Body>, Response = Response<Body>, Error = Infallible>,
        S: Clone + Send + Sync + 'static,
        S::Future: Send,
    {
        self.service = Some(RouteService::new(service));
        self
    }

    /// Names tools that `scope` adds, for the consent page. In a name, `*` stands for any text.
    /// This only informs people: the route's policy decides.
    pub fn scope_adds(
        mut self,
        scope: impl Into<String>,
        tools: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let known = self.scope_tools.entry(scope.into()).or_default();
        known.extend(tools.into_iter().map(Into::into));
        self
    }
}

impl ClientEntry {
    /// Creates the entry for the client named `client`, which reads `text` from `file`.
    pub fn new(
        client: impl Into<String>,
        file: impl Into<String>,
        text: impl Into<String>,
    ) -> Self {
        Self {
            client: client.into(),
            file: file.into(),
            text: text.into(),
            command: None,
        }
    }

    /// Sets a command that the person has to run once before the entry works.
    pub fn after_running(mut self, command: impl Into<String>) -> Self {
        self.command = Some(command.into());
        self
    }
}
