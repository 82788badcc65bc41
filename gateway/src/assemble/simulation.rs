//! Gates for made-up callers, so that a command can ask them without anyone's token. No server is built from these.

use std::sync::Arc;

use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{Request, request};
use parking_lot::Mutex;
use seatgate::{Gate, GateBuilder, Principal, Source, Tenants, Token, Verdict, Verifier};

use super::assertion;
use crate::config::{Config, Context, Route};
use crate::error::UsageError;

/// Any will do, since the verifiers here look at none.
pub const TOKEN: &str = "simulated";
const DOCTOR: &str = "seatgate-doctor";

/// Who is calling, and through which source. Clones share that.
#[derive(Clone, Default)]
pub struct Simulation(Arc<Mutex<Option<(String, Principal)>>>);

struct Simulated {
    source: String,
    kind: &'static str,
    simulation: Simulation,
}

impl Simulation {
    /// Takes out of `config` all that would act on a caller's behalf.
    pub fn new(config: &mut Config) -> Self {
        config.opaque_tokens = None;
        config
            .route
            .iter_mut()
            .for_each(|route| (route.upstream_token, route.limit) = (None, Vec::new()));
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
        let caller = self
            .simulation
            .0
            .lock()
            .clone()
            .filter(|(source, _)| *source == self.source);
        caller.map_or(Verdict::NotMine, |(_, principal)| Verdict::Valid(principal))
    }
}

/// A gate without rules, which stamps and signs as that of `config.route[index]` does, for the caller `seatgate-doctor`.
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
    let gate = Gate::builder(&config.resource_url(route), source).path(&route.path);
    let gate = route.profile().into_iter().fold(gate, |gate, profile| {
        gate.profile(profile).tenants(Tenants::Shared)
    });
    let gate = assertion::layer(config, index, cx)?
        .into_iter()
        .fold(gate, GateBuilder::assertion);
    gate.build()
        .map_err(|error| cx.locate_error(&format!("route.{index}"), error))
}

/// A POST as an MCP client sends it.
pub fn request(path: &str, token: &str) -> request::Builder {
    Request::post(path)
        .header(HOST, "localhost")
        .header(AUTHORIZATION, format!("Bearer {token}"))
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json, text/event-stream")
}
