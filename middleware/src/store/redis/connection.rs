//! Keeps one connection alive, and bounds every wait on it.
//!
//! The crate's own manager keeps a connection that has gone silent, or whose server has become a
//! read-only replica. After a failover, both have to be replaced.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, RedisError, RedisResult};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::failover::UntrustedServer;
use super::sentinel::Sentinels;

/// After a failed attempt to connect, callers get its error for this long and do not dial.
const BACK_OFF: Duration = Duration::from_millis(100);
/// A former primary that looks healthy gives no other reason to resolve the name again.
const RENEWAL: Duration = Duration::from_secs(10);
const SENTINEL_POLL: Duration = Duration::from_millis(500);
/// One that hangs must not hold up the others' answer.
const SENTINEL_PATIENCE: Duration = Duration::from_millis(500);

/// Why Redis gave no answer. It holds no password.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub(crate) struct RedisFailure {
    text: String,
    /// The first word of the server's error, such as `NOPERM`. It is `None` if the server did not answer.
    pub(super) code: Option<String>,
}

impl RedisFailure {
    /// Returns why the server cannot be taken for the current primary, if that is the cause of this failure.
    pub(super) fn untrusted(&self) -> Option<UntrustedServer> {
        UntrustedServer::from_code(self.code.as_deref()?)
    }
}

pub(super) struct Connection {
    client: Client,
    sentinels: Option<Sentinels>,
    /// The primary that they named last.
    primary: ArcSwapOption<String>,
    timeout: Duration,
    open: ArcSwapOption<MultiplexedConnection>,
    /// Held while dialling. Holds the last failure to connect.
    dialling: Mutex<Option<(Instant, RedisFailure)>>,
    /// When the latest renewal began. Held until it ends.
    renewed: Arc<Mutex<Instant>>,
}

impl Connection {
    pub fn new(client: Client, sentinels: Option<Sentinels>, timeout: Duration) -> Self {
        let renewed = Arc::new(Mutex::new(Instant::now()));
        Self {
            client,
            sentinels,
            primary: ArcSwapOption::empty(),
            timeout,
            open: ArcSwapOption::empty(),
            dialling: Mutex::new(None),
            renewed,
        }
    }

    /// A second connection to the same server, for an answer that takes `longer`.
    pub fn separate(&self, longer: Duration) -> Self {
        Self::new(
            self.client.clone(),
            self.sentinels.clone(),
            self.timeout + longer,
        )
    }

    /// The old connection serves until the new one is open, and finishes what was sent on it.
    pub fn renew(self: &Arc<Self>) {
        let Ok(mut renewed) = Arc::clone(&self.renewed).try_lock_owned() else {
            return;
        };
        if renewed.elapsed()
            < if self.sentinels.is_some() {
                SENTINEL_POLL
            } else {
                RENEWAL
            }
        {
            return;
        }
        let connection = Arc::clone(self);
        tokio::spawn(async move {
            *renewed = Instant::now();
            drop(timeout(connection.timeout, connection.dial()).await);
        });
    }

    pub fn address(&self) -> String {
        match (self.primary.load().as_deref(), &self.sentinels) {
            (Some(primary), _) => primary.clone(),
            (None, Some(sentinels)) => format!("the sentinels' {:?}", sentinels.name),
            (None, None) => self.client.get_connection_info().addr().to_string(),
        }
    }

    pub async fn ask<T, F>(
        &self,
        send: impl Fn(MultiplexedConnection) -> F,
    ) -> Result<T, RedisFailure>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let mut used = None;
        let exchange = async {
            let mut may_retry = true;
            loop {
                let connection = self.connection().await?;
                used = Some(Arc::clone(&connection));
                let error = match send(MultiplexedConnection::clone(&connection)).await {
                    Ok(answer) => return Ok(answer),
                    Err(error) => error,
                };
                if error.code().is_none_or(|code| {
                    code == "NOAUTH" || UntrustedServer::from_code(code).is_some()
                }) {
                    self.forget(connection);
                }
                // A connection that was closed while idle only shows it when it is used.
                if !(error.is_connection_dropped() && std::mem::take(&mut may_retry)) {
                    return Err(self.failure(&error));
                }
            }
        };
        let answer = timeout(self.timeout, exchange).await;
        answer.unwrap_or_else(|_| {
            used.into_iter()
                .for_each(|connection| self.forget(connection));
            let text = format!(
                "Redis at {} gave no answer within {:?}",
                self.address(),
                self.timeout
            );
            Err(RedisFailure { text, code: None })
        })
    }

    async fn connection(&self) -> Result<Arc<MultiplexedConnection>, RedisFailure> {
        if let Some(connection) = self.open.load_full() {
            return Ok(connection);
        }
        let mut last = self.dialling.lock().await;
        if let Some(connection) = self.open.load_full() {
            return Ok(connection);
        }
        if let Some((_, failure)) = last.as_ref().filter(|(time, _)| time.elapsed() < BACK_OFF) {
            return Err(failure.clone());
        }
        self.dial().await.map_err(|error| {
            last.insert((Instant::now(), self.failure(&error)))
                .1
                .clone()
        })
    }

    /// Resolves the server's name anew.
    async fn dial(&self) -> RedisResult<Arc<MultiplexedConnection>> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let mut client = self.client.clone();
        if let Some(sentinels) = &self.sentinels {
            client = Box::pin(sentinels.primary(&client, SENTINEL_PATIENCE.min(self.timeout / 2)))
                .await?;
            let address = Some(Arc::new(client.get_connection_info().addr().to_string()));
            if self.primary.swap(address.clone()) != address {
                self.open.store(None);
            } else if let Some(connection) = self.open.load_full() {
                return Ok(connection);
            }
        }
        let connection =
            Arc::new(Box::pin(client.get_multiplexed_async_connection_with_config(&config)).await?);
        self.open.store(Some(Arc::clone(&connection)));
        Ok(connection)
    }

    /// Leaves alone a newer connection that another caller has opened meanwhile.
    fn forget(&self, connection: Arc<MultiplexedConnection>) {
        self.open.compare_and_swap(&Some(connection), None);
    }

    /// A server that does not know `AUTH` quotes its arguments back.
    fn failure(&self, error: &RedisError) -> RedisFailure {
        let code = error.code().map(str::to_owned);
        if let Some(untrusted) = error.code().and_then(UntrustedServer::from_code) {
            return RedisFailure {
                text: format!("Redis at {} {}", self.address(), untrusted.cause()),
                code,
            };
        }
        let mut cause = error.to_string();
        let clients = self
            .sentinels
            .iter()
            .flat_map(|sentinels| &sentinels.clients)
            .chain([&self.client]);
        let passwords =
            clients.filter_map(|client| client.get_connection_info().redis_settings().password());
        for password in passwords.filter(|password| !password.is_empty()) {
            cause = cause.replace(password, "[password]");
        }
        RedisFailure {
            text: format!("Redis at {} failed: {cause}", self.address()),
            code,
        }
    }
}
