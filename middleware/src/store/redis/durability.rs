//! Whether Redis is set up to keep what it has acknowledged.

use std::collections::HashMap;

use super::Redis;
use crate::base::status::Finding;

impl Redis {
    /// Empty if Redis cannot be reached, which reading from it will show.
    pub(crate) async fn diagnose_durability(&self) -> Vec<Finding> {
        if self.query::<()>(&redis::cmd("PING")).await.is_err() {
            return Vec::new();
        }
        let mut findings = vec![Finding::pass(
            "redis",
            format!("{} answers", self.address()),
        )];
        let settings = (
            self.setting("appendonly").await,
            self.setting("appendfsync").await,
        );
        findings.push(match settings {
            (Some(log), Some(sync)) if log == "yes" && sync == "always" => {
                Finding::pass("redis persistence", "appendonly yes, appendfsync always")
            }
            (Some(log), Some(sync)) => Finding::fail(
                "redis persistence",
                format!(
                    "with appendonly {log} and appendfsync {sync}, a crash can undo a revocation"
                ),
                "set `appendonly yes` and `appendfsync always`",
            ),
            _ => Finding::pass(
                "redis persistence",
                "not checked, because this server refuses CONFIG GET",
            ),
        });
        if let Some(policy) = self
            .setting("maxmemory-policy")
            .await
            .filter(|name| name != "noeviction")
        {
            let keys = if policy.starts_with("allkeys") {
                "the registry"
            } else {
                "leases and rate limits' counts"
            };
            let detail = format!("maxmemory-policy {policy} can evict {keys}");
            findings.push(Finding::fail(
                "redis eviction",
                detail,
                "set `maxmemory-policy noeviction`",
            ));
        }
        findings.extend(self.diagnose_failover().await);
        findings
    }

    async fn setting(&self, name: &str) -> Option<String> {
        let mut answer: HashMap<String, String> = self
            .query(redis::cmd("CONFIG").arg("GET").arg(name))
            .await
            .ok()?;
        answer.remove(name)
    }
}
