use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tokio::time::advance;

use super::*;
use crate::identity::principal::Principal;
use crate::identity::token::Token;
use crate::outbound::ProviderSettings;

const SECOND: Duration = Duration::from_secs(1);

struct Bench {
    lookup: Arc<CachedLookup<Principal>>,
    calls: Arc<AtomicUsize>,
}

impl Bench {
    fn new(stale_grace: Duration) -> Self {
        let settings = ProviderSettings {
            stale_grace,
            ..ProviderSettings::default()
        };
        let lookup = CachedLookup::new(
            Arc::new(Client::new("provider", settings).unwrap()),
            30 * SECOND,
        );
        Self {
            lookup,
            calls: Arc::default(),
        }
    }

    /// The reason for refusing `token` if the provider would give `answer`, and the calls so far.
    async fn ask(&self, token: &str, answer: Result<Principal, Failure>) -> (&'static str, usize) {
        self.ask_from(Holder::default(), token, answer).await
    }

    async fn ask_from(
        &self,
        address: Holder,
        token: &str,
        answer: Result<Principal, Failure>,
    ) -> (&'static str, usize) {
        let calls = Arc::clone(&self.calls);
        let ask = || async move {
            calls.fetch_add(1, SeqCst);
            tokio::time::sleep(Duration::from_millis(1)).await;
            answer
        };
        let outcome = self
            .lookup
            .get_or_fetch(Token::new(token).digest(), || address, ask)
            .await;
        let reason = outcome.map_or_else(|refusal| refusal.reason(), |_| "valid");
        (reason, self.calls.load(SeqCst))
    }
}

fn alice() -> Principal {
    Principal::new("issuer", "1", "alice")
}

fn no() -> Result<Principal, Failure> {
    Err(Refusal::InvalidToken("no".into()).into())
}

fn out(retry_after: Option<Duration>) -> Result<Principal, Failure> {
    Err(Outage::new("down", "wait").asking_for(retry_after).into())
}

#[tokio::test(start_paused = true)]
async fn a_yes_holds_for_the_ttl_and_a_no_for_ten_seconds() {
    let bench = Bench::new(Duration::ZERO);
    assert_eq!(bench.ask("t", Ok(alice())).await, ("valid", 1));
    advance(29 * SECOND).await;
    assert_eq!(bench.ask("t", no()).await, ("valid", 1));
    advance(SECOND).await;
    assert_eq!(bench.ask("t", no()).await, ("invalid-token", 2));
    advance(9 * SECOND).await;
    assert_eq!(bench.ask("t", Ok(alice())).await, ("invalid-token", 2));
    advance(SECOND).await;
    assert_eq!(bench.ask("t", Ok(alice())).await, ("valid", 3));
}

#[tokio::test(start_paused = true)]
async fn serving_a_stale_verdict_does_not_prolong_its_grace() {
    let bench = Bench::new(60 * SECOND);
    bench.ask("t", Ok(alice())).await;
    advance(89 * SECOND).await;
    assert_eq!(bench.ask("t", out(None)).await, ("valid", 2));
    advance(SECOND).await;
    assert_eq!(bench.ask("t", out(None)).await, ("provider-unavailable", 3));
}

#[tokio::test(start_paused = true)]
async fn neither_ttl_nor_grace_outlasts_the_token() {
    let bench = Bench::new(3600 * SECOND);
    bench
        .ask("t", Ok(alice().with_expiry(clock::now() + 10 * SECOND)))
        .await;
    advance(20 * SECOND).await;
    assert_eq!(bench.ask("t", out(None)).await, ("provider-unavailable", 2));
}

#[tokio::test(start_paused = true)]
async fn the_provider_is_left_alone_for_as_long_as_it_asks() {
    let bench = Bench::new(Duration::ZERO);
    bench.ask("one", out(Some(60 * SECOND))).await;
    advance(59 * SECOND).await;
    assert_eq!(
        bench.ask("other", Ok(alice())).await,
        ("provider-unavailable", 1)
    );
    advance(SECOND).await;
    assert_eq!(bench.ask("one", Ok(alice())).await, ("valid", 2));
}

#[tokio::test(start_paused = true)]
async fn valid_tokens_do_not_spend_the_allowance() {
    let bench = Bench::new(Duration::ZERO);
    for index in 1..=500 {
        assert_eq!(
            bench.ask(&index.to_string(), Ok(alice())).await,
            ("valid", index)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_hangs_up_does_not_waste_the_call() {
    let bench = Bench::new(Duration::ZERO);
    assert!(bench.ask("t", Ok(alice())).now_or_never().is_none());
    assert_eq!(bench.ask("t", no()).await, ("valid", 1));
    assert!(bench.lookup.in_flight.lock().is_empty());
}

#[tokio::test(start_paused = true)]
async fn revoked_tokens_that_are_retried_every_second_keep_no_newcomer_out() {
    let bench = Bench::new(Duration::ZERO);
    for second in 0..100 {
        for agent in 0..120 {
            assert_eq!(
                bench.ask(&format!("revoked {agent}"), no()).await.0,
                "invalid-token"
            );
        }
        assert_eq!(
            bench.ask(&format!("new {second}"), Ok(alice())).await.0,
            "valid"
        );
        advance(SECOND).await;
    }
    assert!(bench.calls.load(SeqCst) <= 100 + 3 * 120);
}

#[tokio::test(start_paused = true)]
async fn endless_junk_from_one_address_keeps_out_no_newcomer_from_another() {
    let bench = Bench::new(Duration::ZERO);
    let slots = [0; 256];
    let is_apart =
        |other: &Holder| !std::ptr::eq(other.slot(&slots), Holder::default().slot(&slots));
    let elsewhere = (0..).map(Holder::of).find(is_apart).unwrap();
    for second in 0..120 {
        for junk in 0..50 {
            bench.ask(&format!("junk {second} {junk}"), no()).await;
        }
        assert_eq!(
            bench
                .ask_from(elsewhere, &format!("new {second}"), Ok(alice()))
                .await
                .0,
            "valid"
        );
        advance(SECOND).await;
    }
    assert!(bench.calls.load(SeqCst) <= 120 + 150 + 5 * 125);
}
