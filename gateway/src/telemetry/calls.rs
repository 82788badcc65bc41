//! Counts calls by rule and by tool. A tool gets a label only after the upstream has listed it, so
//! a caller cannot add labels.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use seatgate::{Decision, Message};

use super::metrics::Labels;

const MOST_TOOLS: usize = 512;
const LONGEST_NAME: usize = 128;
/// How long tool lists are not read after one that had no new tool.
const BETWEEN_LOOKS: Duration = Duration::from_secs(60);
const NO_RULE: &str = "(none)";
const UNLISTED: &str = "(unlisted)";

/// The counters of all routes.
#[derive(Clone, Default)]
pub(super) struct Families {
    pub decisions: Family<Labels, Counter>,
    pub tool_calls: Family<Labels, Counter>,
    /// The known tools of each route. They are kept here so that they survive a reload.
    tools: Arc<Mutex<HashMap<String, Arc<Tools>>>>,
}

/// One route's counters of calls.
pub struct CallMetrics {
    route: String,
    families: Families,
    /// The counter of each allow rule, by the rule's name.
    allowed: HashMap<String, Counter>,
    tools: Arc<Tools>,
}

#[derive(Default)]
struct Tools {
    /// For each tool, the counters of its denied and its forwarded calls.
    counters: RwLock<HashMap<String, [Counter; 2]>>,
    /// When a tool list is next read. `None` means at once.
    next_look: Mutex<Option<Instant>>,
}

impl CallMetrics {
    /// Creates the route's counters at zero. `rules` holds each rule's name, and whether it can
    /// let a call pass.
    pub(super) fn new(families: &Families, route: &str, rules: &[(String, bool)]) -> Self {
        let tools = Arc::clone(families.tools.lock().entry(route.to_owned()).or_default());
        let mut metrics = Self {
            route: route.to_owned(),
            families: families.clone(),
            allowed: HashMap::new(),
            tools,
        };
        for (name, allows) in rules {
            if *allows {
                let counter = metrics.rule_counter(name, "allow");
                metrics.allowed.insert(name.clone(), counter);
            } else {
                metrics.create_denial_counters(name);
            }
        }
        if !rules.is_empty() {
            metrics.create_denial_counters(NO_RULE);
        }
        metrics.add_tools([UNLISTED]);
        metrics
    }

    /// Counts one call under its tool, and under the rule that decided it.
    pub fn count(
        &self,
        message: Option<&Message>,
        decision: Option<&Decision>,
        is_forwarded: bool,
    ) {
        if let Some(tool) = message.and_then(Message::tool) {
            let counters = self.tools.counters.read();
            if let Some([denied, forwarded]) = counters.get(tool).or(counters.get(UNLISTED)) {
                let counter = if is_forwarded { forwarded } else { denied };
                counter.inc();
            }
        }
        let Some(decision) = decision else { return };
        let rule = decision.rule().unwrap_or(NO_RULE);
        if decision.is_only_reported() {
            self.rule_counter(rule, "report").inc();
        } else if !decision.approvers().is_empty() {
            self.rule_counter(rule, "approval").inc();
        } else if !decision.is_allowed() {
            self.rule_counter(rule, "deny").inc();
        } else if let Some(counter) = self.allowed.get(rule) {
            counter.inc();
        }
    }

    /// Returns whether the next tool list should be read for new names. After true it returns false
    /// for a minute, unless that list has a new name.
    pub fn wants_a_list(&self) -> bool {
        let mut next_look = self.tools.next_look.lock();
        let now = Instant::now();
        let is_due = next_look.is_none_or(|time| time <= now);
        if is_due {
            *next_look = Some(now + BETWEEN_LOOKS);
        }
        is_due
    }

    /// Creates counters for the tools `names`. If any is new, the next list is read too, since it
    /// may be a further page.
    pub fn add_tools<'a>(&self, names: impl IntoIterator<Item = &'a str>) {
        let mut counters = self.tools.counters.write();
        for name in names {
            let is_usable = name.len() <= LONGEST_NAME && is_plain(name);
            if !is_usable || counters.len() > MOST_TOOLS || counters.contains_key(name) {
                continue;
            }
            let counter =
                |verdict| self.counter(&self.families.tool_calls, ("tool", name), verdict);
            counters.insert(name.to_owned(), [counter("deny"), counter("allow")]);
            *self.tools.next_look.lock() = None;
        }
    }

    fn create_denial_counters(&self, rule: &str) {
        self.rule_counter(rule, "deny");
        self.rule_counter(rule, "report");
    }

    fn rule_counter(&self, rule: &str, verdict: &str) -> Counter {
        let rule = rule.replace(|char: char| !is_plain(char.encode_utf8(&mut [0; 4])), "_");
        self.counter(&self.families.decisions, ("rule", &rule), verdict)
    }

    fn counter(
        &self,
        family: &Family<Labels, Counter>,
        label: (&'static str, &str),
        verdict: &str,
    ) -> Counter {
        let labels = [("route", self.route.as_str()), label, ("verdict", verdict)];
        family.get_or_create_owned(&labels.map(|(key, value)| (key, value.to_owned())).into())
    }
}

/// Returns whether `text` can be a label's value without escaping.
fn is_plain(text: &str) -> bool {
    !text.contains(|char: char| char.is_control() || matches!(char, '"' | '\\'))
}
