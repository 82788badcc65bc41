//! The ways in which Alice is refused or shut out, and what each promises.

use super::axis;
use super::credential::{Claim, Credential};

axis! {
    /// A way of being refused. The first six refuse one call, and the others shut Alice out.
    Refusal {
        /// A deny rule names Alice and the tool.
        DeniedUser,
        /// A deny rule names a group that the provider puts Alice in.
        DeniedGroup,
        /// A deny rule names a scope that the provider gives Alice.
        DeniedScope,
        /// The tool needs a scope that the provider gives to nobody.
        MissingScope,
        /// An argument claims to be Bob.
        Guard,
        /// An approve rule names Alice and the tool, and nobody allows the call.
        Unapproved,
        Expiry,
        Revocation,
        Block,
        /// The routes act with each caller's own key for a third party, and Alice's is removed.
        Disconnection,
        /// A reload adds a rule that denies Alice every tool.
        ReloadDeniesTools,
        /// A reload puts Alice in `deny_users`.
        ReloadDeniesUser,
        /// A reload makes the routes require a scope that nobody has.
        ReloadRequiresScope,
        ReloadRemovesRoute,
    }
}

pub enum Promise {
    Holds(Expected),
    DoesNotApply(&'static str),
}

/// What happens to a running call or an open stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It goes on, and delivers what the upstream sends later.
    Continues,
    /// It ends, and nothing that the upstream sends later reaches the client.
    Ends,
}

#[derive(Clone, Copy)]
pub struct Expected {
    /// The reason with which Alice's new call is refused.
    pub reason: &'static str,
    /// The fate of Alice's running call and of her open stream.
    pub alice: Fate,
    /// Whether Bob may make the call that Alice is refused.
    pub bob_is_served: bool,
    pub bobs_call: Fate,
    pub bobs_stream: Fate,
}

impl Expected {
    /// Only the new call is refused.
    fn one_call(reason: &'static str) -> Self {
        Self {
            reason,
            alice: Fate::Continues,
            bob_is_served: true,
            bobs_call: Fate::Continues,
            bobs_stream: Fate::Continues,
        }
    }

    /// A deny rule names a value of `claim` that Alice has and Bob does not.
    fn denied_by(claim: Claim) -> Self {
        Self {
            bob_is_served: claim == Claim::Known,
            ..Self::one_call("denied-by-policy")
        }
    }

    /// Alice is out, and Bob notices nothing.
    fn alice_only(reason: &'static str) -> Self {
        Self {
            alice: Fate::Ends,
            ..Self::one_call(reason)
        }
    }

    fn everyone(reason: &'static str) -> Self {
        Self {
            reason,
            alice: Fate::Ends,
            bob_is_served: false,
            bobs_call: Fate::Ends,
            bobs_stream: Fate::Ends,
        }
    }
}

impl Refusal {
    /// Returns what this refusal promises for `credential`, or why it cannot happen to one.
    pub fn promise(self, credential: Credential) -> Promise {
        let traits = credential.traits();
        let expected = match self {
            Self::DeniedUser => traits.user.map(|()| Expected::one_call("denied-by-policy")),
            Self::DeniedGroup => traits.groups.map(Expected::denied_by),
            Self::DeniedScope => traits.scopes.map(Expected::denied_by),
            Self::MissingScope => traits.user.map(|()| match traits.step_up {
                Ok(()) => Expected::one_call("insufficient-scope"),
                Err(_) => Expected::one_call("denied-by-policy"),
            }),
            Self::Guard => Ok(Expected::one_call("identity-spoof")),
            Self::Unapproved => traits
                .user
                .map(|()| Expected::one_call("approval-required")),
            Self::Expiry => traits.expiry.map(Expected::alice_only),
            Self::Revocation => traits.revocation.map(Expected::alice_only),
            Self::Block => traits.user.map(|()| Expected::alice_only("user-blocked")),
            Self::Disconnection if credential == Credential::Seat => {
                Ok(Expected::alice_only("not-connected"))
            }
            Self::Disconnection => {
                Err("a connection belongs to an account, whichever credential proves it")
            }
            // New rules end everyone's GET stream, because its subscriptions cannot be judged again.
            Self::ReloadDeniesTools => traits.user.map(|()| Expected {
                bobs_stream: Fate::Ends,
                ..Expected::alice_only("denied-by-policy")
            }),
            Self::ReloadDeniesUser => traits.user.map(|()| Expected::alice_only("not-admitted")),
            Self::ReloadRequiresScope => traits
                .step_up
                .map(|()| Expected::everyone("insufficient-scope")),
            Self::ReloadRemovesRoute => Ok(Expected::everyone("not-found")),
        };
        match expected {
            Ok(expected) => Promise::Holds(expected),
            Err(why) => Promise::DoesNotApply(why),
        }
    }
}
