//! Asking Sentinel where the primary is.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use redis::{Client, ConnectionAddr, ErrorKind, RedisError, RedisResult, cmd};

#[derive(Clone)]
pub(super) struct Sentinels {
    pub name: String,
    pub clients: Vec<Client>,
}

impl Sentinels {
    /// `like` at the primary's address. All are asked, and the latest election counts: one that was cut off during
    /// a failover still names the old primary.
    pub async fn primary(&self, like: &Client, patience: Duration) -> RedisResult<Client> {
        let asked = self.clients.iter().map(async |sentinel| {
            let late = |_| RedisError::from((ErrorKind::Io, "no sentinel answered in time"));
            tokio::time::timeout(patience, self.ask(sentinel))
                .await
                .map_err(late)?
        });
        let answers = join_all(asked).await.into_iter();
        // Failing that, a sentinel's own words say more than a dead one's silence.
        let latest = answers.max_by_key(|answer| match answer {
            Ok((epoch, ..)) => (Some(*epoch), true),
            Err(error) => (None, !error.is_io_error()),
        });
        let (_, host, port) =
            latest.ok_or((ErrorKind::InvalidClientConfig, "there is no sentinel"))??;
        let info = like.get_connection_info().clone();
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

    async fn ask(&self, sentinel: &Client) -> RedisResult<(u64, String, u16)> {
        let mut connection = sentinel.get_multiplexed_async_connection().await?;
        let facts: HashMap<String, String> = cmd("SENTINEL")
            .arg("MASTER")
            .arg(&self.name)
            .query_async(&mut connection)
            .await?;
        // Until a failover is over, its leader has the old address among the facts, beside the new epoch.
        let (host, port) = cmd("SENTINEL")
            .arg("GET-MASTER-ADDR-BY-NAME")
            .arg(&self.name)
            .query_async(&mut connection)
            .await?;
        let epoch = facts
            .get("config-epoch")
            .and_then(|epoch| epoch.parse().ok());
        Ok((
            epoch.ok_or((ErrorKind::Parse, "a sentinel named no primary"))?,
            host,
            port,
        ))
    }
}
