//! Asking Sentinel where the primary is.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use redis::{Client, ConnectionAddr, ErrorKind, RedisError, RedisResult, cmd};
use tokio::time::timeout;

/// The sentinels that watch one primary.
#[derive(Clone)]
pub(super) struct Sentinels {
    /// The primary's name in the sentinels' `sentinel monitor` line.
    pub name: String,
    pub clients: Vec<Client>,
}

/// One sentinel's answer.
struct Primary {
    /// The number of the election that chose this primary.
    epoch: u64,
    host: String,
    port: u16,
}

impl Sentinels {
    /// Returns a client for the current primary, with the login and TLS settings of `template`.
    ///
    /// All sentinels are asked, and the answer with the latest election wins, because a sentinel that was cut off
    /// during a failover still names the old primary. Each has `patience` to answer.
    pub async fn primary(&self, template: &Client, patience: Duration) -> RedisResult<Client> {
        let questions = self.clients.iter().map(async |sentinel| {
            match timeout(patience, self.ask(sentinel)).await {
                Ok(answer) => answer,
                Err(_) => Err(RedisError::from((
                    ErrorKind::Io,
                    "no sentinel answered in time",
                ))),
            }
        });
        let answers = join_all(questions).await;
        // If all fail, an error that a sentinel sent is more useful than a failure to connect.
        let best = answers.into_iter().max_by_key(|answer| match answer {
            Ok(primary) => (Some(primary.epoch), true),
            Err(error) => (None, !error.is_io_error()),
        });
        let Some(best) = best else {
            return Err((ErrorKind::InvalidClientConfig, "there is no sentinel").into());
        };
        let Primary { host, port, .. } = best?;

        let info = template.get_connection_info().clone();
        let address = match info.addr().clone() {
            ConnectionAddr::TcpTls {
                insecure,
                tls_params,
                ..
            } => ConnectionAddr::TcpTls {
                host,
                port,
                insecure,
                tls_params,
            },
            _ => ConnectionAddr::Tcp(host, port),
        };
        Client::open(info.set_addr(address))
    }

    /// Asks one sentinel for the primary.
    async fn ask(&self, sentinel: &Client) -> RedisResult<Primary> {
        let mut connection = sentinel.get_multiplexed_async_connection().await?;
        let details: HashMap<String, String> = cmd("SENTINEL")
            .arg("MASTER")
            .arg(&self.name)
            .query_async(&mut connection)
            .await?;
        // Until a failover is over, the sentinel that leads it reports the new epoch with the old address above. This
        // command gives the new address.
        let (host, port) = cmd("SENTINEL")
            .arg("GET-MASTER-ADDR-BY-NAME")
            .arg(&self.name)
            .query_async(&mut connection)
            .await?;
        let Some(Ok(epoch)) = details.get("config-epoch").map(|epoch| epoch.parse()) else {
            return Err((ErrorKind::Parse, "a sentinel named no primary").into());
        };
        Ok(Primary { epoch, host, port })
    }
}
