//! Tests of the format of delegated tokens.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::envelope::{EnvelopeKeys, PREFIX, Root};

const SECRET: [u8; 32] = [7; 32];
const FIXTURE: &str = include_str!("fixtures/token-1.txt");

fn keys() -> EnvelopeKeys {
    EnvelopeKeys::new(&SECRET).unwrap()
}

#[test]
fn a_token_of_the_first_format_is_read() {
    let envelope = keys().open(FIXTURE.lines().next().unwrap()).unwrap();
    assert!(matches!(&envelope.root, Root::Token(text) if text == "the-parent"));
    assert_eq!(envelope.resource, "https://mcp.example.com/mcp");
    assert_eq!((envelope.began_at, envelope.expires_at), (100, 200));
    let [first, second] = &envelope.links[..] else {
        panic!("the chain has two links");
    };
    assert_eq!(first.name.as_deref(), Some("ci"));
    assert_eq!(first.tools, Some(vec!["get_*".to_owned()]));
    assert_eq!(second.scopes, Some(vec!["read".to_owned()]));
}

#[test]
fn a_token_with_a_limit_that_this_release_does_not_know_is_refused() {
    assert!(keys().open(FIXTURE.lines().nth(1).unwrap()).is_none());
}

#[test]
fn only_the_current_and_the_previous_secret_open_a_token() {
    let token = FIXTURE.lines().next().unwrap();
    let next = EnvelopeKeys::new(&[8; 32]).unwrap();
    assert!(next.open(token).is_none());
    assert!(next.with_previous(&SECRET).unwrap().open(token).is_some());
    assert!(EnvelopeKeys::new(&[7; 31]).is_err());
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_altered_or_cut_token_opens(at in 0..1000_usize, other in "[ -~]", junk in ".{0,80}") {
        let token = FIXTURE.lines().next().unwrap();
        let at = at % token.len();
        let altered = [&token[..at], &other, &token[at + 1..]].concat();
        prop_assert_eq!(keys().open(&altered).is_some(), altered == token);
        prop_assert!(keys().open(&token[..at]).is_none());
        prop_assert!(keys().open(&[PREFIX, &junk].concat()).is_none());
    }
}
