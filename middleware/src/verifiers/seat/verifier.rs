//! Judging seat tokens.

use std::fmt;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::cache::RegistryCache;
use super::index::{Index, TokenState};
use super::token::{Claims, PREFIX};
use super::{History, Registry, SeatError};
use crate::base::error::ConfigError;
use crate::base::status::{Finding, Status};
use crate::identity::principal::Principal;
use crate::identity::token::{Shape, Token};
use crate::identity::verifier::{Verdict, Verifier};
use crate::mcp::refusal::Refusal;
use crate::store::follower::Follower;

/// Verifies seat tokens against a copy of the [`Registry`] that follows it within a second.
///
/// A valid token costs one look-up in memory. While the registry is missing, unreadable or older than one
/// that a verifier of this store has seen, every seat is answered 503. Clones share the copy.
#[derive(Clone)]
pub struct SeatVerifier {
    pub(super) follower: Arc<Follower<RegistryCache>>,
}

impl SeatVerifier {
    /// Starts following `registry`, in a task on the current Tokio runtime that ends with the last clone.
    ///
    /// # Errors
    ///
    /// Fails outside a Tokio runtime.
    pub fn new(registry: &Registry) -> Result<Self, ConfigError> {
        Self::with_history(registry, History::default())
    }

    /// Starts following `registry` as [`new`](Self::new) does, and also refuses a registry that is older than one in
    /// `history`.
    ///
    /// # Errors
    ///
    /// Fails outside a Tokio runtime.
    pub fn with_history(registry: &Registry, history: History) -> Result<Self, ConfigError> {
        if Handle::try_current().is_err() {
            let message = "a SeatVerifier must be made inside a tokio runtime";
            return Err(ConfigError::new("seats", message));
        }
        let follower = RegistryCache::follower(registry, history);
        follower.start();
        Ok(Self {
            follower: Arc::new(follower),
        })
    }

    fn registry(&self) -> &Registry {
        &self.follower.view().registry
    }

    /// Calls `read` on the index, if there is one that can be trusted now.
    fn with_index<T>(&self, read: impl FnOnce(&Index) -> Option<T>) -> Option<T> {
        if !self.follower.is_usable() {
            return None;
        }
        read(self.follower.view().snapshot.load().content.as_ref().ok()?)
    }

    /// Whether an early poll could change the verdict, so that a token works as soon as it is minted.
    fn may_be_behind(&self, token: &Token, claims: Option<&Claims<'_>>) -> bool {
        if self.follower.is_in_outage() {
            return false;
        }
        // A token without claims may be another source's, and must not be kept waiting.
        let is_unknown = |index: &Index| Some(claims.is_some() && index.state_of(token).is_none());
        self.with_index(is_unknown).unwrap_or(true)
    }

    /// Judges a token that the copy does not hold as valid.
    async fn examine(&self, token: &Token) -> Verdict {
        let plane = &self.registry().plane;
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
        if self.may_be_behind(token, claims.as_ref()) {
            self.follower.catch_up().await;
        }
        if !self.follower.is_usable() {
            return match self.follower.failure() {
                Some(error) => unavailable("none that can be used", error),
                None => unavailable(
                    "no answer from the store",
                    "check the registry's file system, or Redis",
                ),
            };
        }
        match &self.follower.view().snapshot.load().content {
            Ok(index) => judge(index, token, claims.as_ref(), self.follower.is_in_outage()),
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
        // Memory Core's tokens have 43 characters and no prefix. This quick test avoids decoding other sources' tokens.
        if !token.expose().starts_with(PREFIX) && token.expose().len() != 43 {
            return Verdict::NotMine;
        }
        match self.recall(token) {
            Some(seat) => Verdict::Valid(seat),
            None => self.examine(token).await,
        }
    }

    fn recall(&self, token: &Token) -> Option<Principal> {
        self.with_index(|index| match index.state_of(token)? {
            TokenState::Valid(seat) => Some(seat.clone()),
            _ => None,
        })
    }

    fn changed(&self) -> impl Future<Output = ()> + Send {
        self.follower.changed()
    }

    fn successor(&self, replaced: &Principal) -> Option<Principal> {
        self.with_index(|index| index.seat(replaced.subject()).cloned())
    }

    fn former_holder(&self, token: &Token) -> Option<Principal> {
        self.with_index(|index| match index.state_of(token)? {
            TokenState::Replaced(seat) | TokenState::Revoked(seat) => Some(seat.clone()),
            TokenState::Valid(seat) if seat.is_expired() => Some(seat.clone()),
            TokenState::Valid(_) | TokenState::Stale => None,
        })
    }

    fn status(&self) -> Status {
        let generation = self.with_index(|index| Some(index.generation));
        // A missing file is more likely a wrong path or a missing volume than a new registry.
        let awaits_first_token = self.registry().path.is_none()
            && self.follower.is_usable()
            && self.follower.view().snapshot.load().is_new_store();
        Status {
            ready: generation.is_some(),
            awaits_first_token,
            generation,
            ..Status::default()
        }
    }

    async fn diagnose(&self) -> Vec<Finding> {
        super::diagnose::diagnose(self.registry()).await
    }
}

impl fmt::Debug for SeatVerifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SeatVerifier")
            .field("registry", self.registry())
            .finish_non_exhaustive()
    }
}

/// Judges a token by the registry's index. `claims` are what the token says of itself, unless it is Memory Core's.
fn judge(index: &Index, token: &Token, claims: Option<&Claims<'_>>, outage: bool) -> Verdict {
    let expected = format!("a token of generation {}", index.generation);
    let reread = "read the seat's token file again";
    match (index.state_of(token), claims) {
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
