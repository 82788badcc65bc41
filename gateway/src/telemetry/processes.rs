//! The metrics of stdio servers' processes, by route.

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::metrics::Labels;

/// The series of all routes. They last through reloads, as processes do.
#[derive(Clone, Default)]
pub struct ProcessFamilies {
    running: Family<Labels, Gauge>,
    memory: Family<Labels, Gauge>,
    memory_limit: Gauge,
    starts: Family<Labels, Counter>,
    stops: Family<Labels, Counter>,
}

/// The series of one route's processes.
pub struct ProcessMetrics {
    route: String,
    running: Gauge,
    memory: Gauge,
    memory_limit: Gauge,
    starts: Counter,
    stops: Family<Labels, Counter>,
}

impl ProcessFamilies {
    /// Creates the series of `route`, with one for each of `causes` for which a process can stop.
    ///
    /// Each starts at 0, since a rate misses the first step of a series that did not.
    pub fn of_route(&self, route: &str, causes: &[&str]) -> Arc<ProcessMetrics> {
        let labels = vec![("route", route.to_owned())];
        let metrics = ProcessMetrics {
            route: route.to_owned(),
            running: self.running.get_or_create_owned(&labels),
            memory: self.memory.get_or_create_owned(&labels),
            memory_limit: self.memory_limit.clone(),
            starts: self.starts.get_or_create_owned(&labels),
            stops: self.stops.clone(),
        };
        for cause in causes {
            metrics.stops_for(cause);
        }
        Arc::new(metrics)
    }

    /// Adds the series to a scrape.
    pub(super) fn register(&self, registry: &mut Registry) {
        registry.register(
            "processes",
            "Running processes of stdio servers",
            self.running.clone(),
        );
        registry.register(
            "process_memory_bytes",
            "Memory of stdio servers and their children",
            self.memory.clone(),
        );
        registry.register(
            "process_memory_limit_bytes",
            "Memory that all stdio servers may take",
            self.memory_limit.clone(),
        );
        registry.register(
            "process_starts",
            "Attempts to start a stdio server",
            self.starts.clone(),
        );
        registry.register(
            "process_stops",
            "Stdio servers that have ended, by cause",
            self.stops.clone(),
        );
    }
}

impl ProcessMetrics {
    /// Counts a process that is being started.
    pub fn started(&self) {
        self.starts.inc();
        self.running.inc();
    }

    /// Counts a process that is gone.
    pub fn stopped(&self, cause: &str) {
        self.stops_for(cause).inc();
        self.running.dec();
    }

    /// Replaces one process's part of the route's memory.
    pub fn memory_changed(&self, before: usize, after: usize) {
        self.memory.inc_by(saturated(after) - saturated(before));
    }

    /// Sets the memory that the processes of all routes may take.
    pub fn set_memory_limit(&self, bytes: usize) {
        self.memory_limit.set(saturated(bytes));
    }

    fn stops_for(&self, cause: &str) -> Counter {
        self.stops.get_or_create_owned(&vec![
            ("route", self.route.clone()),
            ("cause", cause.to_owned()),
        ])
    }
}

fn saturated(bytes: usize) -> i64 {
    i64::try_from(bytes).unwrap_or(i64::MAX)
}
