//! Calls by rule and by tool. A tool has a label only once the upstream has listed it, so no caller can add one.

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
/// After a list that held nothing new.
const BETWEEN_LOOKS: Duration = Duration::from_secs(60);
const NO_RULE: &str = "(none)";
const UNLISTED: &str = "(unlisted)";

#[derive(Clone, Default)]
pub(super) struct Families {
    pub decisions: Family<Labels, Counter>,
    pub tool_calls: Family<Labels, Counter>,
    /// By route, so that they outlast a reload.
    tools: Arc<Mutex<HashMap<String, Arc<Tools>>>>,
}

/// One route's.
pub struct CallMetrics {
    route: String,
    families: Families,
    /// Of the allow rules, by name.
    allowed: HashMap<String, Counter>,
    tools: Arc<Tools>,
}

#[derive(Default)]
struct Tools {
    /// Denied, and forwarded.
    counters: RwLock<HashMap<String, [Counter; 2]>>,
    next_look: Mutex<Option<Instant>>,
}

impl CallMetrics {
    /// `rules` holds each rule's name, and whether it allows.
    pub(super) fn new(families: &Families, route: &str, rules: &[(String, bool)]) -> Self {
        let tools = Arc::clone(families.tools.lock().entry(route.to_owned()).or_default());
        let mut metrics = Self {
            route: route.to_owned(),
            families: families.clone(),
            allowed: HashMap::new(),
            tools,
        };
        let denying = rules
            .iter()
            .filter(|(_, allows)| !allows)
            .map(|(name, _)| name.as_str());
        for name in denying.chain((!rules.is_empty()).then_some(NO_RULE)) {
            drop(["deny", "report"].map(|verdict| metrics.rule_counter(name, verdict)));
        }
        let allowing = rules.iter().filter(|(_, allows)| *allows);
        metrics.allowed = allowing
            .map(|(name, _)| (name.clone(), metrics.rule_counter(name, "allow")))
            .collect();
        metrics.add_tools([UNLISTED]);
        metrics
    }

    pub fn count(
        &self,
        message: Option<&Message>,
        decision: Option<&Decision>,
        is_forwarded: bool,
    ) {
        if let Some(tool) = message.and_then(Message::tool) {
            let counters = self.tools.counters.read();
            counters
                .get(tool)
                .or(counters.get(UNLISTED))
                .inspect(|pair| _ = pair[usize::from(is_forwarded)].inc());
        }
        let Some(decision) = decision else { return };
        let rule = decision.rule().unwrap_or(NO_RULE);
        if decision.is_only_reported() {
            self.rule_counter(rule, "report").inc();
        } else if !decision.is_allowed() {
            self.rule_counter(rule, "deny").inc();
        } else if let Some(counter) = self.allowed.get(rule) {
            counter.inc();
        }
    }

    /// Whether the next list of tools is worth reading. If so, none after it is for a while.
    pub fn wants_a_list(&self) -> bool {
        let mut next_look = self.tools.next_look.lock();
        let now = Instant::now();
        let is_due = next_look.is_none_or(|time| time <= now);
        if is_due {
            *next_look = Some(now + BETWEEN_LOOKS);
        }
        is_due
    }

    /// A list with news may have another page.
    pub fn add_tools<'a>(&self, names: impl IntoIterator<Item = &'a str>) {
        let mut counters = self.tools.counters.write();
        for name in names
            .into_iter()
            .filter(|name| name.len() <= LONGEST_NAME && is_plain(name))
        {
            if counters.len() <= MOST_TOOLS && !counters.contains_key(name) {
                let counter =
                    |verdict| self.counter(&self.families.tool_calls, ("tool", name), verdict);
                counters.insert(name.to_owned(), ["deny", "allow"].map(counter));
                *self.tools.next_look.lock() = None;
            }
        }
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

/// Whether it can stand in a label's quotes as it is.
fn is_plain(text: &str) -> bool {
    !text.contains(|char: char| char.is_control() || matches!(char, '"' | '\\'))
}
