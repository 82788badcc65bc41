//! Defines [`Verifier`], the trait that every kind of credential implements.

use futures_util::future::BoxFuture;

use super::owner::SeatOwner;
use super::principal::Principal;
use super::token::Token;
use crate::base::status::{Finding, Status};
use crate::mcp::refusal::Refusal;

/// Decides whose token this is.
///
/// ```
/// use seatgate::{Principal, Refusal, Token, Verdict, Verifier};
///
/// struct ApiKeys(std::collections::HashMap<[u8; 32], String>);
///
/// impl Verifier for ApiKeys {
///     fn kind(&self) -> &'static str {
///         "api-key"
///     }
///
///     async fn verify(&self, token: &Token) -> Verdict {
///         if !token.expose().starts_with("key_") {
///             return Verdict::NotMine;
///         }
///         match self.0.get(token.digest()) {
///             Some(user) => Verdict::Valid(Principal::new("urn:example:keys", user, user).into_static()),
///             None => Verdict::Invalid(Refusal::InvalidToken("no such key".into())),
///         }
///     }
/// }
/// ```
pub trait Verifier: Send + Sync + 'static {
    /// Returns the kind of credential, as the header `X-Auth-Source` names it.
    fn kind(&self) -> &'static str;

    /// Verifies `token`, if it can tell without the network that the token is of its kind.
    /// Otherwise it returns [`Verdict::NotMine`]. This runs on every request, so it should cache
    /// what is costly.
    fn verify(&self, token: &Token) -> impl Future<Output = Verdict> + Send;

    /// Returns the cached result of [`verify`](Self::verify), if there is one. Every source of a
    /// route is asked this before any of them parses the token.
    fn recall(&self, _token: &Token) -> Option<Principal> {
        None
    }

    /// Returns whether the verifier implements [`verify_opaque`](Self::verify_opaque).
    fn takes_opaque_tokens(&self) -> bool {
        false
    }

    /// Verifies an opaque token, for which every source has returned [`Verdict::NotMine`]. At most
    /// one verifier of a route is asked.
    fn verify_opaque(&self, _token: &Token) -> impl Future<Output = Verdict> + Send {
        async { Verdict::NotMine }
    }

    /// Returns whether anyone in the world can get a valid token. The source then needs an
    /// [`Admission`](crate::Admission).
    fn is_public(&self) -> bool {
        false
    }

    /// Returns whether the verifier has learned since it was built, such as from a discovery
    /// document, that anyone can get a valid token. Its source then admits nobody, unless its
    /// [`Admission`](crate::Admission) says who may enter. This runs on every request.
    fn has_proved_public(&self) -> bool {
        false
    }

    /// Returns the OAuth issuer from which clients can get a token, for the resource's metadata.
    fn authorization_server(&self) -> Option<String> {
        None
    }

    /// Returns whether a person can sign in at the
    /// [`authorization_server`](Self::authorization_server). Clients try the first issuer in the
    /// metadata, so such issuers are listed first.
    fn signs_people_in(&self) -> bool {
        true
    }

    /// Resolves when earlier verdicts may no longer hold, so that open streams are judged again at once.
    /// Without it they are judged when their [`Principal`] stops being fresh.
    fn changed(&self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// Returns the new principal of a holder whose token now gets [`Refusal::StaleGeneration`], if
    /// they have been given another token. Their running calls then get the same grace as after an
    /// expiry.
    fn successor(&self, _replaced: &Principal) -> Option<Principal> {
        None
    }

    /// Returns false if this verifier would take no token of `issuer`. That ends the tokens which
    /// the gateway issued on that issuer's word while the source had another verifier.
    fn may_trust(&self, _issuer: &str) -> bool {
        true
    }

    /// Returns whom a token was provably issued to, after it was refused as expired, replaced or
    /// revoked. This names them in the audit trail, and admits nobody.
    fn former_holder(&self, _token: &Token) -> Option<Principal> {
        None
    }

    /// Refuses a seat if this verifier's provider no longer vouches for the seat's `owner`. `login` is
    /// the owner's name without the source's prefix, if it has that prefix. This runs on every
    /// request of a seat that has an owner, so it should cache what is costly.
    fn check_owner(
        &self,
        _owner: &SeatOwner,
        _login: Option<&str>,
    ) -> impl Future<Output = Result<(), Refusal>> + Send {
        async { Ok(()) }
    }

    /// Returns the verifier's readiness and counters, without doing I/O.
    fn status(&self) -> Status {
        Status::default()
    }

    /// Tries the services that the verifier depends on, and returns what to fix.
    fn diagnose(&self) -> impl Future<Output = Vec<Finding>> + Send {
        async { Vec::new() }
    }
}

/// A verifier's answer. Every answer but `NotMine` is final, so a token that fails at one provider
/// is never sent to another.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Verdict {
    /// The token is not of this verifier's kind.
    NotMine,
    /// The token proves this principal.
    Valid(Principal),
    /// The token is bad.
    Invalid(Refusal),
    /// The token cannot be checked now. The refusal should be a 503, because a 401 makes clients
    /// start a login.
    Unavailable(Refusal),
}

/// [`Verifier`] as a trait object.
pub(super) trait DynVerifier: Send + Sync {
    fn kind(&self) -> &'static str;
    fn verify<'a>(&'a self, token: &'a Token) -> BoxFuture<'a, Verdict>;
    fn recall(&self, token: &Token) -> Option<Principal>;
    fn takes_opaque_tokens(&self) -> bool;
    fn verify_opaque<'a>(&'a self, token: &'a Token) -> BoxFuture<'a, Verdict>;
    fn is_public(&self) -> bool;
    fn has_proved_public(&self) -> bool;
    fn authorization_server(&self) -> Option<String>;
    fn signs_people_in(&self) -> bool;
    fn changed(&self) -> BoxFuture<'_, ()>;
    fn successor(&self, replaced: &Principal) -> Option<Principal>;
    #[cfg(feature = "sign-in")]
    fn may_trust(&self, issuer: &str) -> bool;
    fn former_holder(&self, token: &Token) -> Option<Principal>;
    fn check_owner<'a>(
        &'a self,
        owner: &'a SeatOwner,
        login: Option<&'a str>,
    ) -> BoxFuture<'a, Result<(), Refusal>>;
    fn status(&self) -> Status;
    fn diagnose(&self) -> BoxFuture<'_, Vec<Finding>>;
}

impl<V: Verifier> DynVerifier for V {
    fn kind(&self) -> &'static str {
        Verifier::kind(self)
    }

    fn verify<'a>(&'a self, token: &'a Token) -> BoxFuture<'a, Verdict> {
        Box::pin(Verifier::verify(self, token))
    }

    fn recall(&self, token: &Token) -> Option<Principal> {
        Verifier::recall(self, token)
    }

    fn takes_opaque_tokens(&self) -> bool {
        Verifier::takes_opaque_tokens(self)
    }

    fn verify_opaque<'a>(&'a self, token: &'a Token) -> BoxFuture<'a, Verdict> {
        Box::pin(Verifier::verify_opaque(self, token))
    }

    fn is_public(&self) -> bool {
        Verifier::is_public(self)
    }

    fn has_proved_public(&self) -> bool {
        Verifier::has_proved_public(self)
    }

    fn authorization_server(&self) -> Option<String> {
        Verifier::authorization_server(self)
    }

    fn signs_people_in(&self) -> bool {
        Verifier::signs_people_in(self)
    }

    fn changed(&self) -> BoxFuture<'_, ()> {
        Box::pin(Verifier::changed(self))
    }

    fn successor(&self, replaced: &Principal) -> Option<Principal> {
        Verifier::successor(self, replaced)
    }

    #[cfg(feature = "sign-in")]
    fn may_trust(&self, issuer: &str) -> bool {
        Verifier::may_trust(self, issuer)
    }

    fn former_holder(&self, token: &Token) -> Option<Principal> {
        Verifier::former_holder(self, token)
    }

    fn check_owner<'a>(
        &'a self,
        owner: &'a SeatOwner,
        login: Option<&'a str>,
    ) -> BoxFuture<'a, Result<(), Refusal>> {
        Box::pin(Verifier::check_owner(self, owner, login))
    }

    fn status(&self) -> Status {
        Verifier::status(self)
    }

    fn diagnose(&self) -> BoxFuture<'_, Vec<Finding>> {
        Box::pin(Verifier::diagnose(self))
    }
}
