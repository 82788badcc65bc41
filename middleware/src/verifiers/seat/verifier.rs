//! Judging seat tokens.

use std::fmt;
use std::sync::Arc;

use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::cache::{Poller, RegistryCache, Snapshot};
use super::digest::Digest;
use super::index::{Index, TokenState};
use super::token::{Claims, PREFIX};
use super::{History, Registry, SeatError};
use crate::base::error::ConfigError;
use crate::base::status::{Finding, Status};
use crate::identity::principal::Principal;
use crate::identity::token::{Shape, Token};
use crate::identity::verifier::{Verdict, Verifier};
use crate::mcp::refusal::Refusal;

/// Verifies seat tokens against a copy of the [`Registry`] that follows it within a second.
///
/// A valid token costs one look-up in memory. While the registry is missing, unreadable or older than one
/// that was seen before, every seat is answered 503. Clones share the copy.
#[derive(Clone)]
pub struct SeatVerifier {
    pub(super) cache: Arc<RegistryCache>,
    _poller: Arc<AbortOnDropHandle<()>>,
}

impl SeatVerifier {
    /// Starts following `registry`, in a task on the current tokio runtime that ends with the last clone.
    pub fn new(registry: &Registry) -> Result<Self, ConfigError> {
        Self::with_history(registry, History::default())
    }

    /// The same, and also refuses a registry that is older than one in `history`.
    pub fn with_history(registry: &Registry, history: History) -> Result<Self, ConfigError> {
        let runtime = Handle::try_current().map_err(|_| {
            ConfigError::new(
                "seats",
                "a SeatVerifier must be made inside a tokio runtime",
            )
        })?;
        let cache = Arc::new(RegistryCache::new(registry.clone()));
        let task = runtime.spawn(Poller::new(Arc::clone(&cache), history).run());
        Ok(Self {
            cache,
            _poller: Arc::new(AbortOnDropHandle::new(task)),
        })
    }

    /// Everything but a valid token.
    async fn examine(&self, token: &Token) -> Verdict {
        let plane = &self.cache.registry.plane;
        let claims = match token.shape() {
            Shape::Bare => None,
            Shape::Seat => match Claims::parse(token.expose()) {
                Some(claims) if claims.plane_label == plane.label => Some(claims),
                Some(claims) => {
                    let received = claims.plane_label.chars().take(64).collect::<String>();
                    let fix = "use a token that was minted for this plane, or correct `plane`";
                    return refuse(Refusal::WrongPlane, &plane.label, received, fix);
                }
                None => {
                    let expected = "a token with its checksum";
                    let fix = "copy the whole line of the token file";
                    return refuse(
                        Refusal::MalformedToken,
                        expected,
                        "a cut or altered token",
                        fix,
                    );
                }
            },
            _ => return Verdict::NotMine,
        };
        if may_be_behind(&self.cache.snapshot.load(), token, claims.as_ref()) {
            self.cache.catch_up().await;
        }
        let snapshot = self.cache.snapshot.load();
        match &snapshot.content {
            Ok(index) if snapshot.is_current() => {
                judge(index, token, claims.as_ref(), snapshot.outage)
            }
            Ok(_) => unavailable(
                "no answer from the store",
                "check the registry's file system, or Redis",
            ),
            Err(SeatError::WrongPlane(theirs, ours)) => {
                let received = format!("a registry of the plane {theirs}");
                refuse(
                    Refusal::WrongPlane,
                    ours,
                    received,
                    "correct `plane` or `registry`",
                )
            }
            Err(error) => unavailable("none that can be used", error),
        }
    }
}

impl Verifier for SeatVerifier {
    fn kind(&self) -> &'static str {
        "seat-token"
    }

    async fn verify(&self, token: &Token) -> Verdict {
        // Spares other sources' tokens the decoding that finding their shape would take.
        if !token.expose().starts_with(PREFIX) && token.expose().len() != 43 {
            return Verdict::NotMine;
        }
        match self.recall(token) {
            Some(seat) => Verdict::Valid(seat),
            None => self.examine(token).await,
        }
    }

    fn recall(&self, token: &Token) -> Option<Principal> {
        let snapshot = self.cache.snapshot.load();
        match snapshot
            .content
            .as_ref()
            .ok()?
            .tokens
            .get(&Digest(*token.digest()))?
        {
            TokenState::Valid(seat) if snapshot.is_current() => Some(seat.clone()),
            _ => None,
        }
    }

    fn changed(&self) -> impl Future<Output = ()> + Send {
        let mut changes = self.cache.changes.subscribe();
        async move { drop(changes.changed().await) }
    }

    fn successor(&self, replaced: &Principal) -> Option<Principal> {
        self.cache
            .snapshot
            .load()
            .content
            .as_ref()
            .ok()?
            .seat(replaced.subject())
            .cloned()
    }

    fn former_holder(&self, token: &Token) -> Option<Principal> {
        match self
            .cache
            .snapshot
            .load()
            .content
            .as_ref()
            .ok()?
            .tokens
            .get(&Digest(*token.digest()))?
        {
            TokenState::Replaced(seat) | TokenState::Revoked(seat) => Some(seat.clone()),
            TokenState::Valid(_) | TokenState::Stale => None,
        }
    }

    fn status(&self) -> Status {
        let snapshot = self.cache.snapshot.load();
        let generation = snapshot.content.as_ref().ok().map(|index| index.generation);
        Status {
            ready: generation.is_some() && snapshot.is_current(),
            generation,
            ..Status::default()
        }
    }

    async fn diagnose(&self) -> Vec<Finding> {
        super::diagnose::diagnose(&self.cache.registry).await
    }
}

impl fmt::Debug for SeatVerifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SeatVerifier")
            .field("registry", &self.cache.registry)
            .finish_non_exhaustive()
    }
}

/// Whether another look at the store could change the verdict, so that a token works as soon as it is minted.
fn may_be_behind(snapshot: &Snapshot, token: &Token, claims: Option<&Claims<'_>>) -> bool {
    let is_news = match &snapshot.content {
        _ if !snapshot.is_current() => true,
        // A token without claims may be another source's, and must not be kept waiting.
        Ok(index) => claims.is_some() && !index.tokens.contains_key(&Digest(*token.digest())),
        Err(_) => true,
    };
    is_news && !snapshot.outage
}

fn judge(index: &Index, token: &Token, claims: Option<&Claims<'_>>, outage: bool) -> Verdict {
    let expected = format!("a token of generation {}", index.generation);
    let reread = "read the seat's token file again";
    match (index.tokens.get(&Digest(*token.digest())), claims) {
        (Some(TokenState::Valid(seat)), _) => Verdict::Valid(seat.clone()),
        (Some(TokenState::Replaced(seat)), _) if !seat.is_expired() => Verdict::Valid(seat.clone()),
        (Some(TokenState::Replaced(_)), _) => refuse(
            Refusal::StaleGeneration,
            "the seat's latest token",
            "one that was replaced",
            reread,
        ),
        (Some(TokenState::Revoked(_)), _) => {
            let fix = "mint a seat under another name, or run `seat rotate NAME --reinstate`";
            refuse(
                Refusal::RevokedToken,
                "a seat that is not revoked",
                "a revoked seat's token",
                fix,
            )
        }
        (_, Some(Claims { generation, .. })) if *generation < index.generation => refuse(
            Refusal::StaleGeneration,
            expected,
            format!("a token of generation {generation}"),
            reread,
        ),
        (Some(TokenState::Stale), _) => {
            refuse(Refusal::StaleGeneration, expected, "an earlier one", reread)
        }
        // It may have been minted since the store last answered.
        (None, Some(_)) if outage => unavailable("no answer from the store", "check Redis"),
        (None, Some(Claims { generation, .. })) => {
            let received =
                format!("a token of generation {generation} that the registry does not hold");
            refuse(
                Refusal::UnknownToken,
                expected,
                received,
                "mint the seat in the registry that this gateway reads",
            )
        }
        (None, None) => Verdict::NotMine,
    }
}

fn refuse(
    refusal: Refusal,
    expected: impl fmt::Display,
    received: impl fmt::Display,
    fix: &str,
) -> Verdict {
    tracing::debug!(%expected, %received, fix, "a seat token is refused");
    Verdict::Invalid(refusal)
}

fn unavailable(received: &str, fix: impl fmt::Display) -> Verdict {
    tracing::debug!(expected = "a seat registry", received, %fix, "a seat token cannot be checked");
    Verdict::Unavailable(Refusal::StoreUnavailable)
}
