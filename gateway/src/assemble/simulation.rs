//! Builds gates for made-up callers, so that a command can ask a gate without anyone's token. The
//! server never uses these.

use std::sync::Arc;

use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{Request, request};
use parking_lot::Mutex;
use seatgate::{Gate, Principal, Source, Tenants, Token, Verdict, Verifier};

use super::assertion;
use crate::config::{Config, Context, Route};
use crate::error::UsageError;

/// The token of a simulated request. The verifiers here ignore its value.
pub const TOKEN: &str = "simulated";
const DOCTOR: &str = "seatgate-doctor";

/// The made-up caller, and the name of their source. Clones share both.
#[derive(Clone, Default)]
pub struct Simulation(Arc<Mutex<Option<(String, Principal)>>>);

/// A verifier that stands in for one source, and returns the simulation's caller if they are from
/// that source.
struct Simulated {
    source: String,
    kind: &'static str,
    simulation: Simulation,
}

impl Simulation {
    /// Begins a simulation. It takes out of `config` whatever would act for a caller or use up
    /// their limits.
    pub fn new(config: &mut Config) -> Self {
        config.opaque_tokens = None;
        for route in &mut config.route {
            route.upstream_token = None;
            route.limit.clear();
        }
        Self::default()
    }

    /// Makes `principal` the caller, with what any token of `source` must have to enter `route`: its audience, and the
    /// claims of `require_claims`.
    pub fn set(&self, config: &Config, route: &Route, source: &Source, mut principal: Principal) {
        match config.oidc.iter().find(|table| table.name == source.name()) {
            Some(table) => {
                principal = principal.with_audiences(config.audiences(route));
                for (claim, value) in table.require_claims.iter().flatten() {
                    let value = value
                        .as_array()
                        .and_then(|values| values.first())
                        .unwrap_or(value);
                    let text = value
                        .as_str()
                        .map_or_else(|| value.to_string(), str::to_owned);
                    principal = principal.with_claim(claim, vec![text]);
                }
            }
            None if matches!(source.name(), "gitlab" | "github") => {
                principal = principal.into_static().ignoring_case()
            }
            None => principal = principal.into_static(),
        }
        *self.0.lock() = Some((source.name().to_owned(), principal));
    }

    /// Returns `real` with a verifier that answers with the simulation's caller.
    pub(super) fn source(&self, real: Source) -> Source {
        let verifier = Simulated {
            source: real.name().to_owned(),
            kind: real.kind(),
            simulation: self.clone(),
        };
        real.with_verifier(verifier)
    }
}

impl Verifier for Simulated {
    fn kind(&self) -> &'static str {
        self.kind
    }

    async fn verify(&self, _: &Token) -> Verdict {
        match &*self.simulation.0.lock() {
            Some((source, principal)) if *source == self.source => {
                Verdict::Valid(principal.clone())
            }
            _ => Verdict::NotMine,
        }
    }
}

/// Builds a gate without rules for the caller `seatgate-doctor`. It stamps and signs requests as
/// the gate of `config.route[index]` does.
///
/// # Errors
///
/// Fails on a mistake in the route or in `[assertion]`.
pub fn doctors_gate(config: &Config, index: usize, cx: &mut Context) -> Result<Gate, UsageError> {
    let route = &config.route[index];
    let caller = Principal::new("urn:seatgate:doctor", DOCTOR, DOCTOR).into_static();
    let simulation = Simulation(Arc::new(Some((DOCTOR.to_owned(), caller)).into()));
    let source = Source::new(
        DOCTOR,
        Simulated {
            source: DOCTOR.to_owned(),
            kind: DOCTOR,
            simulation,
        },
    );
    let mut gate = Gate::builder(&config.resource_url(route), source).path(&route.path);
    if let Some(profile) = route.profile() {
        gate = gate.profile(profile).tenants(Tenants::Shared);
    }
    if let Some(assertion) = assertion::layer(config, index, cx)? {
        gate = gate.assertion(assertion);
    }
    gate.build()
        .map_err(|error| cx.locate_error(&format!("route.{index}"), error))
}

/// Begins a POST with the headers that an MCP client sends.
pub fn request(path: &str, token: &str) -> request::Builder {
    Request::post(path)
        .header(HOST, "localhost")
        .header(AUTHORIZATION, format!("Bearer {token}"))
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json, text/event-stream")
}
