//! Decides which scopes a token from signing in holds.
//!
//! A scope comes from the provider, unless the operator has declared that a person may grant it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;

use crate::base::error::ConfigError;
use crate::base::scopes::{self, RouteScopes};
use crate::identity::audience::Audiences;
use crate::identity::principal::stored::ProviderScopes;

/// A scope that clients may ask for when a person signs in.
///
/// ```
/// use seatgate::sign_in::{GrantedBy, Scope};
///
/// let scope = Scope::new("notes:write")
///     .description("Change and delete your notes")
///     .granted_by(GrantedBy::Person);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Scope {
    name: String,
    description: Option<String>,
    granted_by: GrantedBy,
}

/// Says who decides whether a client gets a [`Scope`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GrantedBy {
    /// The provider must give the scope to the person, who must also consent to it.
    #[default]
    Provider,
    /// Anyone who is admitted may consent to the scope. The provider is not asked.
    Person,
}

impl Scope {
    /// Declares the scope `name`, which the provider grants.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            description: None,
            granted_by: GrantedBy::Provider,
        }
    }

    /// Sets the text that explains the scope on the consent page.
    pub fn description(mut self, text: impl Into<String>) -> Self {
        self.description = Some(text.into());
        self
    }

    /// Sets who decides whether a client gets the scope.
    pub fn granted_by(mut self, granted_by: GrantedBy) -> Self {
        self.granted_by = granted_by;
        self
    }
}

/// The declared scopes, and the settings by which each route reads a provider's token.
pub(super) struct ScopeRules {
    declared: Vec<Scope>,
    /// By the route's URL. Routes are added later, since their gates are built from the `SignIn`.
    routes: RwLock<BTreeMap<String, RouteTerms>>,
    fingerprint: AtomicU64,
}

/// The settings of a route that decide what a provider's token means there.
#[derive(Debug)]
pub(super) struct RouteTerms {
    pub audiences: Audiences,
    pub implied: Option<Arc<RouteScopes>>,
    /// The required scopes, and those that a client may ask for.
    pub offered: Vec<String>,
}

impl ScopeRules {
    pub fn new(declared: Vec<Scope>) -> Result<Self, ConfigError> {
        for (index, scope) in declared.iter().enumerate() {
            scopes::check("scope", std::slice::from_ref(&scope.name))?;
            if declared[..index]
                .iter()
                .any(|other| other.name == scope.name)
            {
                let message = format!("the scope {:?} is declared twice: keep one", scope.name);
                return Err(ConfigError::new("scope", message));
            }
        }
        Ok(Self {
            declared,
            routes: RwLock::default(),
            fingerprint: AtomicU64::new(0),
        })
    }

    pub fn add_route(&self, resource: &str, terms: RouteTerms) {
        let mut routes = self.routes.write();
        routes.insert(resource.to_owned(), terms);
        let mut hasher = DefaultHasher::new();
        format!("{:?}", (&self.declared, &*routes)).hash(&mut hasher);
        self.fingerprint.store(hasher.finish(), Ordering::Relaxed);
    }

    /// Returns a number that changes with the settings, so that a reload reuses no cached token
    /// whose scopes were worked out under other ones.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint.load(Ordering::Relaxed)
    }

    pub fn audiences(&self, resource: &str) -> Option<Audiences> {
        Some(self.routes.read().get(resource)?.audiences.clone())
    }

    /// Returns the audiences of each route.
    pub fn all_audiences(&self) -> Vec<Audiences> {
        let routes = self.routes.read();
        routes.values().map(|it| it.audiences.clone()).collect()
    }

    /// Returns the scopes that some route offers. A scope may be listed more than once.
    pub fn all_offered(&self) -> Vec<String> {
        let routes = self.routes.read();
        routes.values().flat_map(|it| it.offered.clone()).collect()
    }

    /// Returns the names of all declared scopes.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.declared.iter().map(|scope| &scope.name)
    }

    pub fn description(&self, name: &str) -> Option<&str> {
        self.declared
            .iter()
            .find(|scope| scope.name == name)?
            .description
            .as_deref()
    }

    pub fn is_granted_by_person(&self, name: &str) -> bool {
        self.declared
            .iter()
            .any(|scope| scope.name == name && scope.granted_by == GrantedBy::Person)
    }

    /// Returns those of the `consented` scopes that a token for `resource` may hold: the ones that
    /// a person may grant, and the ones that the provider's scopes include or imply.
    pub fn permitted(
        &self,
        resource: &str,
        consented: &[String],
        provider: &ProviderScopes,
    ) -> Vec<String> {
        let routes = self.routes.read();
        let implied = routes.get(resource).and_then(|it| it.implied.as_deref());
        let mut permitted = Vec::new();
        for scope in consented {
            let gives = |given: &String| {
                given == scope || implied.is_some_and(|table| table.implies(given, scope))
            };
            if self.is_granted_by_person(scope) || provider.grantable.iter().any(gives) {
                permitted.push(scope.clone());
            }
        }
        permitted
    }
}
