//! The table of promises: every credential, on every upstream, against every way to be refused.
//!
//! Each axis is an enum in a file of its own. A cell is one value of each, and `cell.rs` makes the same
//! assertions in all of them. A new value does not compile until it has its row, and `coverage.rs` fails
//! while the product has a kind of credential or upstream that no value stands for.

mod backend;
mod cell;
mod coverage;
mod credential;
mod extensions;
mod refusal;
mod sign_in;
mod stage;
mod upstream;

use futures_util::future::join_all;

use self::credential::Credential;
use self::refusal::{Promise, Refusal};

/// Declares an enum with a constant `ALL` that lists its values, so that none can be left out.
macro_rules! axis {
    ($(#[$doc:meta])* $name:ident { $($(#[$value_doc:meta])* $value:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$value_doc])* $value,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$value,)*];
        }
    };
}
use axis;

/// Declares one test for each credential. The `match` stops compiling when one has no test.
macro_rules! a_test_for_each_credential {
    ($($test:ident: $value:ident,)*) => {
        const _: fn(Credential) = |credential| match credential { $(Credential::$value => (),)* };

        $(#[tokio::test]
        async fn $test() {
            check(Credential::$value).await;
        })*
    };
}

a_test_for_each_credential! {
    are_kept_for_a_seat: Seat,
    are_kept_for_a_jwt: Jwt,
    are_kept_for_an_introspected_token: Introspected,
    are_kept_for_a_gitlab_token: GitLab,
    are_kept_for_a_github_token: GitHub,
    are_kept_for_a_local_bearer_token: LocalBearer,
    are_kept_for_a_local_bearer_token_without_a_user: AnonymousBearer,
    are_kept_for_a_sign_in_at_an_oidc_provider: OidcSignIn,
    are_kept_for_a_sign_in_at_gitlab: GitLabSignIn,
    are_kept_for_a_sign_in_at_github: GitHubSignIn,
    are_kept_for_a_delegated_token: Delegated,
    are_kept_for_an_agents_token: AgentToken,
    are_kept_for_a_client_with_keys: ClientKey,
    are_kept_for_an_identity_assertion: IdentityAssertion,
}

/// How many gateways one test runs at a time.
const GATEWAYS_AT_ONCE: usize = 4;

/// Runs all of one credential's cells, and reports every one that fails.
async fn check(credential: Credential) {
    let mut rows = Vec::new();
    for &refusal in Refusal::ALL {
        match refusal.promise(credential) {
            Promise::Holds(expected) => rows.push((refusal, expected)),
            Promise::DoesNotApply(why) => println!("{credential:?}, {refusal:?}: {why}"),
        }
    }
    let mut failures = Vec::new();
    for batch in rows.chunks(GATEWAYS_AT_ONCE) {
        let runs = batch
            .iter()
            .map(|(refusal, expected)| cell::check_every_upstream(credential, *refusal, *expected));
        failures.extend(join_all(runs).await.concat());
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}
