//! The layer that limits how often each caller may call, in all or for each tool.

mod memory;
#[cfg(feature = "redis")]
mod shared;
#[cfg(test)]
mod tests;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use wildmatch::WildMatch;

use self::memory::Buckets;
use crate::base::digest::sha256_half;
use crate::base::error::ConfigError;
use crate::base::share::Holder;
use crate::identity::Identity;
use crate::mcp::json::Key;
use crate::mcp::limits::Limits;
use crate::mcp::message::Message;
use crate::mcp::method::{LONGEST_NAME, is_free};
use crate::mcp::refusal::Refusal;
use crate::policy::Decision;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

const LONGEST_PERIOD: Duration = Duration::from_secs(366 * 24 * 60 * 60);
/// Redis tells the time in microseconds.
const SHORTEST_INTERVAL: Duration = Duration::from_micros(1);

/// How many requests each caller may make. An allowance can be spent at once, and comes back
/// evenly.
///
/// Clones share their counts, until one of them is changed.
#[derive(Clone, Debug)]
#[must_use]
pub struct RateLimit {
    requests: NonZeroU32,
    per: Duration,
    tools: Vec<WildMatch>,
    per_tool: bool,
    buckets: Arc<Buckets>,
}

impl RateLimit {
    /// Creates a limit of `requests` in each period `per`. The handshake, pings, list calls and
    /// notifications are not counted.
    ///
    /// # Errors
    ///
    /// Fails if `requests` is zero, if `per` is longer than a year, or if the rate is above one
    /// request in a microsecond.
    pub fn new(requests: u32, per: Duration) -> Result<Self, ConfigError> {
        let requests = NonZeroU32::new(requests).ok_or_else(|| {
            ConfigError::new(
                "requests",
                "a limit allows at least 1 request: to allow none, write a deny rule",
            )
        })?;
        if per > LONGEST_PERIOD || per / requests.get() < SHORTEST_INTERVAL {
            let message =
                "the period must be at most a year, and leave each request at least a microsecond";
            return Err(ConfigError::new("per", message));
        }
        let buckets = Arc::new(Buckets::new(requests, per));
        Ok(Self {
            requests,
            per,
            tools: Vec::new(),
            per_tool: false,
            buckets,
        })
    }

    /// Counts only the calls of these tools. In a glob, `*` stands for any text and `?` for one
    /// character.
    ///
    /// # Errors
    ///
    /// Fails if the list is empty or has an empty entry.
    pub fn tools(
        self,
        globs: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, ConfigError> {
        let glob = |text: &str| WildMatch::new(&Key::fold(text.trim()));
        let tools: Vec<WildMatch> = globs.into_iter().map(|text| glob(text.as_ref())).collect();
        if tools.is_empty() || tools.iter().any(|glob| glob.pattern_chars().is_empty()) {
            return Err(ConfigError::new(
                "tools",
                "`tools` is empty or has an empty entry: fill it in, or leave it out",
            ));
        }
        Ok(Self {
            tools,
            ..self.anew()
        })
    }

    /// Gives each tool an allowance of its own, in place of one for all of them together.
    pub fn per_tool(self, per_tool: bool) -> Self {
        Self {
            per_tool,
            ..self.anew()
        }
    }

    /// Returns the same limit with fresh counts, which no clone shares.
    fn anew(self) -> Self {
        Self {
            buckets: Arc::new(Buckets::new(self.requests, self.per)),
            ..self
        }
    }

    /// Returns the limit's id in Redis. It depends only on the route and on how the limit counts,
    /// so replicas agree on it whatever the order of their limits.
    fn id(&self, route: &str) -> Digest {
        let mut globs: Vec<String> = self.tools.iter().map(WildMatch::pattern).collect();
        globs.sort();
        let terms = format!(
            "{} {} {}",
            self.requests,
            self.per.as_micros(),
            self.per_tool
        );
        hash(
            [route, &terms]
                .into_iter()
                .chain(globs.iter().map(String::as_str)),
        )
    }
}

/// Refuses a caller who is over any of its [`RateLimit`]s, with 429 and `Retry-After`. A refused
/// call uses up nothing. It needs a credential layer outside it.
///
/// ```
/// use std::time::Duration;
/// use seatgate::{RateLimit, RateLimitLayer};
///
/// let searches = RateLimit::new(100, Duration::from_secs(60))?.tools(["query_*"])?;
/// let layer = RateLimitLayer::new("/mcp", [searches]);
/// # Ok::<(), seatgate::ConfigError>(())
/// ```
#[derive(Clone, Debug)]
pub struct RateLimitLayer {
    limits: Arc<[RouteLimit]>,
    #[cfg(feature = "redis")]
    shared: Option<Arc<shared::RedisCounts>>,
    body_limits: Limits,
}

/// A limit on a route.
#[derive(Debug)]
struct RouteLimit {
    id: Digest,
    name: Arc<str>,
    limit: RateLimit,
}

/// The bucket of one limit that a request counts against.
struct Charge<'a> {
    to: &'a RouteLimit,
    caller: Holder,
    bucket: Digest,
}

type Digest = u128;

impl RateLimitLayer {
    /// Creates a layer that enforces `limits`. `route` names the endpoint, so that its counts stay
    /// apart from those of other endpoints in the same Redis.
    pub fn new(route: &str, limits: impl IntoIterator<Item = RateLimit>) -> Self {
        let mut placed: Vec<RouteLimit> = Vec::new();
        for (limit, place) in limits.into_iter().zip(1..) {
            let id = limit.id(route);
            // A limit that is given twice would be charged twice.
            if placed.iter().all(|other| other.id != id) {
                placed.push(RouteLimit {
                    id,
                    name: format!("limit #{place}").into(),
                    limit,
                });
            }
        }
        Self {
            limits: placed.into(),
            #[cfg(feature = "redis")]
            shared: None,
            body_limits: Limits::default(),
        }
    }

    /// Shares the counts with every replica on `redis`. While Redis is down, each replica counts by
    /// itself.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn shared(self, redis: crate::store::redis::Redis) -> Self {
        Self {
            shared: Some(Arc::new(shared::RedisCounts::new(redis))),
            ..self
        }
    }

    /// Sets the limits for reading the body, if no layer further out has read it.
    #[must_use]
    pub fn limits(mut self, limits: Limits) -> Self {
        self.body_limits = limits;
        self
    }

    /// Returns the buckets that `message` counts against, one for each limit that covers it.
    fn charges(&self, caller: &Identity, message: &Message) -> Vec<Charge<'_>> {
        if message.method().is_none_or(is_free) {
            return Vec::new();
        }
        // The name is folded, so that another spelling, which a lenient backend would accept, has
        // no bucket of its own.
        let tool = message
            .tool()
            .map(|name| Key::fold(name[..name.floor_char_boundary(LONGEST_NAME)].trim()));
        let counts = |limit: &RateLimit| {
            limit.tools.is_empty()
                || tool
                    .as_ref()
                    .is_some_and(|tool| limit.tools.iter().any(|glob| glob.matches(tool)))
        };
        let mut charges = Vec::new();
        for to in self.limits.iter() {
            if !counts(&to.limit) {
                continue;
            }
            let bucket_tool = match &tool {
                Some(tool) if to.limit.per_tool => tool.as_str(),
                _ => "",
            };
            charges.push(Charge {
                to,
                caller: caller.holder(),
                bucket: hash([caller.issuer(), caller.subject(), bucket_tool]),
            });
        }
        charges
    }

    /// Counts the request against all of `charges`, or against none if a bucket is empty. The error
    /// holds the limit with the longest wait, and that wait.
    async fn take<'a>(&self, charges: &[Charge<'a>]) -> Result<(), (&'a RouteLimit, Duration)> {
        let longest_wait = |ask: fn(&Buckets, Holder, Digest) -> Result<(), Duration>| {
            let mut longest: Option<(&RouteLimit, Duration)> = None;
            for charge in charges {
                if let Err(wait) = ask(&charge.to.limit.buckets, charge.caller, charge.bucket)
                    && longest.is_none_or(|(_, other)| wait >= other)
                {
                    longest = Some((charge.to, wait));
                }
            }
            match longest {
                Some(longest) => Err(longest),
                None => Ok(()),
            }
        };
        #[cfg(feature = "redis")]
        if let Some(shared) = &self.shared {
            // The request is also counted in memory. That keeps a flood away from Redis, and an
            // outage does not give anyone a fresh allowance.
            longest_wait(Buckets::peek)?;
            if let Some(verdict) = shared.take(charges).await {
                verdict?;
                // Redis has allowed the request, so the verdict of the count in memory is ignored.
                let _ = longest_wait(Buckets::take);
                return Ok(());
            }
        }
        if charges.len() > 1 {
            longest_wait(Buckets::peek)?;
        }
        longest_wait(Buckets::take)
    }
}

stage_layer!(RateLimitLayer, RateLimit);

impl Stage for RateLimitLayer {
    const NAME: &'static str = "rate-limit";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        call.ensure_inspected(&self.body_limits).await?;
        let caller = call.identity()?;
        let charges = call
            .message
            .as_ref()
            .map(|message| self.charges(caller, message))
            .unwrap_or_default();
        if !charges.is_empty()
            && let Err((placed, wait)) = self.take(&charges).await
        {
            call.decision = Some(Decision::deny().by(Arc::clone(&placed.name)));
            return Err(Refusal::RateLimited(wait));
        }
        next.run(call).await
    }
}

/// Returns the digest of `fields`. Keys in Redis are made of such digests, so the format must not
/// change.
fn hash<'a>(fields: impl IntoIterator<Item = &'a str>) -> Digest {
    let mut input = Vec::with_capacity(128);
    for field in fields {
        input.extend((field.len() as u32).to_be_bytes());
        input.extend(field.as_bytes());
    }
    sha256_half(input)
}
