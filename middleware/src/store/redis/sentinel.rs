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
            tokio::time::timeout(patience, self.ask(sentinel)).await.map_err(late)?
        });
        let answers = join_all(asked).await.into_iter();
        let latest = answers.max_by_key(|answer| answer.as_ref().ok().map(|(epoch, ..)| *epoch));
        let (_, host, port) = latest.ok_or((ErrorKind::InvalidClientConfig, "there is no sentinel"))??;
        let info = like.get_connection_info().clone();
        let address = match info.addr().clone() {
            ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
                ConnectionAddr::TcpTls { host, port, insecure, tls_params }
            }
            _ => ConnectionAddr::Tcp(host, port),
        };
        Client::open(info.set_addr(address))
    }

    async fn ask(&self, sentinel: &Client) -> RedisResult<(u64, String, u16)> {
        let mut connection = sentinel.get_multiplexed_async_connection().await?;
        let mut facts: HashMap<String, String> =
            cmd("SENTINEL").arg("MASTER").arg(&self.name).query_async(&mut connection).await?;
        let mut read = || {
            Some((
                facts.get("config-epoch")?.parse().ok()?,
                facts.remove("ip")?,
                facts.get("port")?.parse().ok()?,
            ))
        };
        read().ok_or_else(|| (ErrorKind::Parse, "a sentinel named no primary").into())
    }
}
