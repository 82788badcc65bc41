//! The kinds of credential, and what can happen to each.

use super::axis;

axis! {
    /// A kind of credential.
    Credential {
        Seat,
        Jwt,
        Introspected,
        GitLab,
        GitHub,
        LocalBearer,
        /// A local bearer token without a `user`.
        AnonymousBearer,
        OidcSignIn,
        GitLabSignIn,
        GitHubSignIn,
        /// A sub-agent's token, two deep below a seat.
        Delegated,
        /// A token that a person has made on the account page.
        AgentToken,
        /// From client credentials, of a client with keys whose seat has groups and an expiry.
        ClientKey,
        /// From a provider's identity assertion.
        IdentityAssertion,
    }
}

/// What a credential has. Each `Err` says why the cells that need it do not apply.
pub struct Traits {
    /// The `Verifier` that accepts it.
    pub verifier: &'static str,
    /// Whether it names a user.
    pub user: Result<(), &'static str>,
    /// Whether a second caller can have one at the same gateway.
    pub bystander: Result<(), &'static str>,
    pub groups: Result<Claim, &'static str>,
    /// The scopes that the provider gives its holder.
    pub scopes: Result<Claim, &'static str>,
    /// Whether routes ask it for scopes, which its holder could get with another token.
    pub step_up: Result<(), &'static str>,
    /// The reason with which it is refused once it has expired.
    pub expiry: Result<&'static str, &'static str>,
    /// The reason with which it is refused once it has been revoked.
    pub revocation: Result<&'static str, &'static str>,
}

/// Whether the provider tells the gateway all values of a claim.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    Known,
    /// A deny rule about the claim applies to everyone, because anyone could have the denied value.
    Unknown,
}

const IS_STATIC: &str = "a token that was made once and handed over is asked for no scope";

impl Credential {
    pub fn traits(self) -> Traits {
        let oauth = Traits {
            verifier: "OidcVerifier",
            user: Ok(()),
            bystander: Ok(()),
            groups: Ok(Claim::Known),
            scopes: Ok(Claim::Known),
            step_up: Ok(()),
            expiry: Ok("expired-token"),
            revocation: Ok("invalid-token"),
        };
        let personal_token = Traits {
            step_up: Err(IS_STATIC),
            expiry: Err("the forge reports an expired token as it does a revoked one"),
            ..oauth
        };
        let local = Traits {
            verifier: "LocalBearerVerifier",
            user: Ok(()),
            bystander: Err("a gateway has one local bearer token"),
            groups: Err("a local bearer token has no groups"),
            scopes: Err("a local bearer token has no scopes"),
            step_up: Err(IS_STATIC),
            expiry: Err("a local bearer token lasts until its file changes"),
            revocation: Ok("invalid-token"),
        };
        let sign_in = Traits {
            verifier: "SignIn",
            revocation: Ok("revoked-token"),
            ..oauth
        };
        match self {
            Self::Seat => Traits {
                verifier: "SeatVerifier",
                user: Ok(()),
                bystander: Ok(()),
                groups: Err("this seat has no groups, and `ClientKey` stands for one that has"),
                scopes: Err("a seat has no scopes"),
                step_up: Err(IS_STATIC),
                expiry: Err("this seat has no ttl, and `ClientKey` stands for one that has"),
                revocation: Ok("revoked-token"),
            },
            Self::Jwt => Traits {
                revocation: Err(
                    "a provider cannot take back one JWT; the operator blocks its holder",
                ),
                ..oauth
            },
            Self::Introspected => oauth,
            Self::GitLab => Traits {
                verifier: "GitLabVerifier",
                scopes: Ok(Claim::Unknown),
                ..personal_token
            },
            Self::GitHub => Traits {
                verifier: "GitHubVerifier",
                ..personal_token
            },
            Self::LocalBearer => local,
            Self::AnonymousBearer => Traits {
                user: Err(
                    "it names no user, so a route that accepts it can have no rules, and nobody can be blocked",
                ),
                ..local
            },
            Self::OidcSignIn => sign_in,
            Self::Delegated => Traits {
                groups: Err("its groups are its seat's"),
                expiry: Ok("expired-token"),
                ..Self::Seat.traits()
            },
            Self::AgentToken => Traits {
                step_up: Err("an agent cannot log in for another scope"),
                ..sign_in
            },
            Self::ClientKey => Traits {
                groups: Ok(Claim::Known),
                expiry: Ok("expired-token"),
                ..Self::Seat.traits()
            },
            Self::IdentityAssertion => Self::Jwt.traits(),
            Self::GitLabSignIn => Traits {
                scopes: Ok(Claim::Unknown),
                ..sign_in
            },
            // GitHub shows an application only the organizations that have let it in.
            Self::GitHubSignIn => Traits {
                groups: Ok(Claim::Unknown),
                ..sign_in
            },
        }
    }
}
