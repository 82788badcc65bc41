//! Prometheus metrics. Every label's values come from the configuration or a fixed list, never from
//! a caller.

use std::sync::Arc;
use std::time::Duration;

use http::Response;
use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use seatgate::sign_in::{Event, Grants};
use seatgate::{Refusal, Source, Status};

use super::calls::{CallMetrics, Families};
use super::processes::ProcessFamilies;

const SECONDS: [f64; 13] = [
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0,
];
const CLASSES: [&str; 4] = ["2xx", "3xx", "4xx", "5xx"];

/// The refusals that are a verdict on a call. Any other is about the request, or comes after the
/// call was counted as forwarded.
const DENIALS: [&str; 6] = [
    "denied-by-policy",
    "insufficient-scope",
    "identity-spoof",
    "crosses-tenants",
    "rate-limited",
    "tool-changed",
];

pub(super) type Labels = Vec<(&'static str, String)>;

/// The metrics of one gateway, which survive reloads. Clones share their counters.
#[derive(Clone)]
pub struct Metrics {
    calls: Families,
    requests: Family<Labels, Counter>,
    refusals: Family<Labels, Counter>,
    latency: Family<Labels, Histogram>,
    streams: Family<Labels, Gauge>,
    pub connections: Gauge,
    pub processes: ProcessFamilies,
    reloads: Family<Labels, Counter>,
    config_current: Gauge,
    tool_changes: Family<Labels, Gauge>,
}

/// One route's series. They are looked up once, so that a request does not have to.
pub struct RouteMetrics {
    route: String,
    requests: [Counter; 4],
    refusals: Family<Labels, Counter>,
    latency: Histogram,
    pub streams: Gauge,
    pub calls: Arc<CallMetrics>,
}

impl Metrics {
    /// Creates the metrics of a gateway that has served nothing.
    pub fn new() -> Self {
        let metrics = Self {
            calls: Families::default(),
            requests: Family::default(),
            refusals: Family::default(),
            latency: Family::new_with_constructor(|| Histogram::new(SECONDS)),
            streams: Family::default(),
            connections: Gauge::default(),
            processes: ProcessFamilies::default(),
            reloads: Family::default(),
            config_current: Gauge::default(),
            tool_changes: Family::default(),
        };
        metrics.config_current.set(1);
        for succeeded in [true, false] {
            metrics.reload_counter(succeeded);
        }
        metrics
    }

    /// Returns the series of `route`. `rules` holds each rule's name, and whether it is an allow
    /// rule.
    ///
    /// Every series is created at zero, because Prometheus's `rate` misses a series' first sample.
    pub fn of_route(&self, route: &str, rules: &[(String, bool)]) -> Arc<RouteMetrics> {
        for reason in Refusal::REASONS {
            self.refusals.get_or_create_owned(&vec![
                ("route", route.to_owned()),
                ("reason", (*reason).to_owned()),
            ]);
        }
        let labels = vec![("route", route.to_owned())];
        let requests = |class: &str| {
            self.requests
                .get_or_create_owned(&vec![labels[0].clone(), ("status", class.to_owned())])
        };
        Arc::new(RouteMetrics {
            route: route.to_owned(),
            requests: CLASSES.map(requests),
            calls: Arc::new(CallMetrics::new(&self.calls, route, rules)),
            refusals: self.refusals.clone(),
            latency: self.latency.get_or_create_owned(&labels),
            streams: self.streams.get_or_create_owned(&labels),
        })
    }

    /// Counts an attempt to reload the configuration.
    pub fn reloaded(&self, succeeded: bool) {
        self.reload_counter(succeeded).inc();
        self.config_current.set(succeeded.into());
    }

    /// Sets, for each route, how many differences from its tool lock were seen lately.
    pub fn set_tool_changes<'a>(&self, routes: impl Iterator<Item = (&'a str, usize)>) {
        self.tool_changes.clear();
        for (route, count) in routes {
            let labels = vec![("route", route.to_owned())];
            self.tool_changes.get_or_create(&labels).set(count as i64);
        }
    }

    /// Returns the text for a scrape. Sources, grants and the audit log keep their own counts,
    /// which are read now.
    pub fn render(&self, sources: &[Source], grants: Option<&Grants>, audit_lost: u64) -> String {
        let statuses: Vec<(Labels, Status)> = sources
            .iter()
            .map(|source| (vec![("source", source.name().to_owned())], source.status()))
            .collect();
        let counter = |count: fn(&Status) -> u64| {
            let family = Family::<Labels, Counter>::default();
            for (labels, status) in &statuses {
                family.get_or_create(labels).inc_by(count(status));
            }
            family
        };
        let gauge = |level: fn(&Status) -> Option<i64>| {
            let family = Family::<Labels, Gauge>::default();
            for (labels, status) in &statuses {
                if let Some(level) = level(status) {
                    family.get_or_create(labels).set(level);
                }
            }
            family
        };
        let lost = Counter::<u64>::default();
        lost.inc_by(audit_lost);

        let mut all = Registry::with_prefix("seatgate");
        all.register(
            "requests",
            "Requests answered, by class of status",
            self.requests.clone(),
        );
        all.register(
            "refusals",
            "Requests refused, by reason",
            self.refusals.clone(),
        );
        all.register(
            "rule_decisions",
            "Calls that a rule decided",
            self.calls.decisions.clone(),
        );
        all.register(
            "tool_calls",
            "Calls of each tool that the upstream lists",
            self.calls.tool_calls.clone(),
        );
        all.register(
            "request_duration_seconds",
            "Time until the response began",
            self.latency.clone(),
        );
        all.register(
            "open_streams",
            "Responses of unknown length that are still open",
            self.streams.clone(),
        );
        all.register(
            "open_connections",
            "Connections from clients",
            self.connections.clone(),
        );
        all.register(
            "source_ready",
            "Whether a source can give verdicts",
            gauge(|status| Some(status.ready.into())),
        );
        all.register(
            "cache_hits",
            "Tokens answered from a cache",
            counter(|status| status.cache_hits),
        );
        all.register(
            "cache_misses",
            "Tokens that had to be verified",
            counter(|status| status.cache_misses),
        );
        all.register(
            "provider_calls",
            "Requests sent to a provider",
            counter(|status| status.provider_calls),
        );
        all.register(
            "provider_failures",
            "Provider calls without a usable answer",
            counter(|status| status.provider_failures),
        );
        all.register(
            "seat_generation",
            "The seat registry's generation",
            gauge(|status| status.generation?.try_into().ok()),
        );
        all.register(
            "config_reloads",
            "Attempts to reload, by result",
            self.reloads.clone(),
        );
        all.register(
            "config_last_reload_successful",
            "Whether the files on disk are in force",
            self.config_current.clone(),
        );
        all.register(
            "audit_lines_lost",
            "Audit lines that could not be written",
            lost,
        );
        all.register(
            "tool_changes",
            "Differences from the tool lock that were seen in the last 15 minutes",
            self.tool_changes.clone(),
        );
        self.processes.register(&mut all);
        if let Some(grants) = grants {
            let events = Family::<Labels, Counter>::default();
            for event in Event::ALL {
                for (succeeded, result) in [(true, "success"), (false, "failure")] {
                    let labels = vec![
                        ("event", event.name().to_owned()),
                        ("result", result.to_owned()),
                    ];
                    events
                        .get_or_create(&labels)
                        .inc_by(grants.count(event, succeeded));
                }
            }
            all.register(
                "grant_events",
                "Sign-ins, refreshes and revocations",
                events,
            );
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_text::encode(&mut text, &all);
        text
    }

    fn reload_counter(&self, succeeded: bool) -> Counter {
        let result = if succeeded { "success" } else { "failure" };
        self.reloads
            .get_or_create_owned(&vec![("result", result.to_owned())])
    }
}

impl RouteMetrics {
    /// Counts a response, which began `after` its request.
    pub fn answered<B>(&self, response: &Response<B>, after: Duration) {
        // The counters are those of `CLASSES`, which begin with 2xx.
        let class = usize::from(response.status().as_u16() / 100).clamp(2, 5);
        self.requests[class - 2].inc();
        self.latency.observe(after.as_secs_f64());
        if let Some(refusal) = response.extensions().get::<Refusal>() {
            if DENIALS.contains(&refusal.reason()) {
                let message = response.extensions().get();
                let decision = response.extensions().get();
                self.calls.count(message, decision, false);
            }
            self.refusals
                .get_or_create(&vec![
                    ("route", self.route.clone()),
                    ("reason", refusal.reason().to_owned()),
                ])
                .inc();
        }
    }
}
