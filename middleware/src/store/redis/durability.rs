//! Checking that Redis is set up to keep what it has acknowledged.

use std::collections::HashMap;

use redis::cmd;

use super::Redis;
use crate::base::status::Finding;

impl Redis {
    /// Checks persistence, eviction and failover. Returns nothing if Redis cannot be reached, which a read will report.
    pub(super) async fn diagnose_durability(&self) -> Vec<Finding> {
        if self.query::<()>(&cmd("PING")).await.is_err() {
            return Vec::new();
        }
        let reachable = Finding::pass("redis", format!("{} answers", self.address()));
        let mut findings = vec![reachable, self.diagnose_persistence().await];
        findings.extend(self.diagnose_eviction().await);
        findings.extend(self.diagnose_failover().await);
        findings
    }

    async fn diagnose_persistence(&self) -> Finding {
        let check = "redis persistence";
        let fix = "set `appendonly yes` and `appendfsync always`";
        if let Some(log) = self.setting("appendonly").await
            && let Some(sync) = self.setting("appendfsync").await
        {
            if log == "yes" && sync == "always" {
                return Finding::pass(check, "appendonly yes, appendfsync always");
            }
            let detail = format!(
                "with appendonly {log} and appendfsync {sync}, a crash can undo a revocation"
            );
            return Finding::fail(check, detail, fix);
        }
        match self.info("persistence", "aof_enabled").await.as_deref() {
            Some("1") => Finding::pass(
                check,
                "appendonly yes; appendfsync is not checked, because this server refuses CONFIG GET",
            ),
            Some(_) => Finding::fail(
                check,
                "with appendonly no, a crash can undo a revocation",
                fix,
            ),
            None => Finding::pass(
                check,
                "not checked, because this server refuses CONFIG GET and INFO",
            ),
        }
    }

    /// Returns a failure if Redis may evict keys when its memory is full.
    async fn diagnose_eviction(&self) -> Option<Finding> {
        let policy = match self.setting("maxmemory-policy").await {
            Some(policy) => policy,
            None => self.info("memory", "maxmemory_policy").await?,
        };
        if policy == "noeviction" {
            return None;
        }
        let keys = if policy.starts_with("allkeys") {
            "the registry, blocks, pins and grants"
        } else {
            "leases and rate limits' counts"
        };
        Some(Finding::fail(
            "redis eviction",
            format!("maxmemory-policy {policy} can evict {keys}"),
            "set `maxmemory-policy noeviction`",
        ))
    }

    /// Reads a setting with `CONFIG GET`, which managed services usually refuse.
    async fn setting(&self, name: &str) -> Option<String> {
        let mut answer: HashMap<String, String> =
            self.query(cmd("CONFIG").arg("GET").arg(name)).await.ok()?;
        answer.remove(name)
    }

    /// Reads one field of a section of `INFO`.
    async fn info(&self, section: &str, field: &str) -> Option<String> {
        let info: String = self.query(cmd("INFO").arg(section)).await.ok()?;
        let value = info
            .lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
        Some(value.to_owned())
    }
}
