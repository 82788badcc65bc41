//! Keeps one connection alive, and bounds every wait on it.
//!
//! The `redis` crate's own connection manager is not used, because it keeps a connection that has gone silent or whose
//! server has become a replica. After a failover, both have to be replaced.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, RedisError, RedisResult};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::failover::UntrustedServer;
use super::sentinel::Sentinels;

/// After a failed attempt to connect, callers get that attempt's error for this long.
const BACK_OFF: Duration = Duration::from_millis(100);
/// How often the connection is replaced, so that the host name is resolved again. A former primary
/// can look healthy, so no error would prompt that.
const RENEWAL: Duration = Duration::from_secs(10);
/// How often the sentinels are asked for the primary.
const SENTINEL_POLL: Duration = Duration::from_millis(500);
/// How long a sentinel has to answer, so that one which hangs does not hold up the others.
const SENTINEL_PATIENCE: Duration = Duration::from_millis(500);

/// Why a call to Redis failed. It holds no password, and so does not keep the client's error as its
/// source.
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

/// A connection that is opened on first use, and again after a failure.
pub(super) struct Connection {
    client: Client,
    sentinels: Option<Sentinels>,
    /// The address of the primary that the sentinels named last.
    primary: ArcSwapOption<String>,
    timeout: Duration,
    open: ArcSwapOption<MultiplexedConnection>,
    /// The time and cause of the last failure to connect. It is locked while a caller connects.
    dialling: Mutex<Option<(Instant, RedisFailure)>>,
    /// When the latest renewal began. It is locked until that renewal ends.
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

    /// Makes a second connection to the same server, whose timeout is `longer` more than this
    /// one's.
    pub fn separate(&self, longer: Duration) -> Self {
        Self::new(
            self.client.clone(),
            self.sentinels.clone(),
            self.timeout + longer,
        )
    }

    /// Replaces the connection in the background, if that is due. The old connection serves until
    /// the new one is open, and finishes what was sent on it.
    pub fn renew(self: &Arc<Self>) {
        let Ok(mut renewed) = Arc::clone(&self.renewed).try_lock_owned() else {
            return;
        };
        let interval = if self.sentinels.is_some() {
            SENTINEL_POLL
        } else {
            RENEWAL
        };
        if renewed.elapsed() < interval {
            return;
        }
        let connection = Arc::clone(self);
        tokio::spawn(async move {
            *renewed = Instant::now();
            // If this fails, the old connection stays in use.
            let _ = timeout(connection.timeout, connection.dial()).await;
        });
    }

    /// Names the server for messages, usually by host and port.
    pub fn address(&self) -> String {
        match (self.primary.load().as_deref(), &self.sentinels) {
            (Some(primary), _) => primary.clone(),
            (None, Some(sentinels)) => format!("the sentinels' {:?}", sentinels.name),
            (None, None) => self.client.get_connection_info().addr().to_string(),
        }
    }

    /// Calls `send` with the open connection, and waits for its answer until the timeout. If the
    /// connection turns out to be closed, `send` is called once more with a new one.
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
                if needs_new_connection(&error) {
                    self.forget(connection);
                }
                // A connection that was closed while idle only shows it when it is used.
                if !error.is_connection_dropped() || !may_retry {
                    return Err(self.failure(&error));
                }
                may_retry = false;
            }
        };
        if let Ok(answer) = timeout(self.timeout, exchange).await {
            return answer;
        }
        if let Some(silent) = used {
            self.forget(silent);
        }
        let text = format!(
            "Redis at {} gave no answer within {:?}",
            self.address(),
            self.timeout
        );
        Err(RedisFailure { text, code: None })
    }

    /// Returns the open connection, or opens one. Callers that arrive together share one attempt.
    async fn connection(&self) -> Result<Arc<MultiplexedConnection>, RedisFailure> {
        if let Some(connection) = self.open.load_full() {
            return Ok(connection);
        }
        let mut last_failure = self.dialling.lock().await;
        if let Some(connection) = self.open.load_full() {
            return Ok(connection);
        }
        if let Some((time, failure)) = &*last_failure
            && time.elapsed() < BACK_OFF
        {
            return Err(failure.clone());
        }
        match self.dial().await {
            Ok(connection) => Ok(connection),
            Err(error) => {
                let failure = self.failure(&error);
                *last_failure = Some((Instant::now(), failure.clone()));
                Err(failure)
            }
        }
    }

    /// Resolves the server's name anew, and connects. With sentinels, it keeps the open connection if they still name
    /// the same primary.
    async fn dial(&self) -> RedisResult<Arc<MultiplexedConnection>> {
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        let mut client = self.client.clone();
        if let Some(sentinels) = &self.sentinels {
            let patience = SENTINEL_PATIENCE.min(self.timeout / 2);
            client = Box::pin(sentinels.primary(&client, patience)).await?;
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

    /// Stops using `connection`. A newer one that another caller has opened meanwhile stays in use.
    fn forget(&self, connection: Arc<MultiplexedConnection>) {
        self.open.compare_and_swap(&Some(connection), None);
    }

    /// Describes `error` with every password removed. A server that does not know `AUTH` quotes its
    /// arguments back.
    fn failure(&self, error: &RedisError) -> RedisFailure {
        let code = error.code().map(str::to_owned);
        if let Some(untrusted) = error.code().and_then(UntrustedServer::from_code) {
            return RedisFailure {
                text: format!("Redis at {} {}", self.address(), untrusted.cause()),
                code,
            };
        }
        let mut cause = error.to_string();
        let sentinels = self.sentinels.iter().flat_map(|all| &all.clients);
        for client in sentinels.chain([&self.client]) {
            if let Some(password) = client.get_connection_info().redis_settings().password()
                && !password.is_empty()
            {
                cause = cause.replace(password, "[password]");
            }
        }
        RedisFailure {
            text: format!("Redis at {} failed: {cause}", self.address()),
            code,
        }
    }
}

/// Whether `error` means that its connection is broken, has lost its login, or leads to the wrong server.
fn needs_new_connection(error: &RedisError) -> bool {
    match error.code() {
        Some(code) => code == "NOAUTH" || UntrustedServer::from_code(code).is_some(),
        None => true,
    }
}
