//! The connection to the Redis that replicas share.

mod connection;
mod durability;
mod failover;
mod hash;
mod sentinel;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use redis::{
    Client, ConnectionAddr, FromRedisValue, IntoConnectionInfo, ScriptInvocation, TlsCertificates,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use secrecy::{ExposeSecret, SecretString};

use self::connection::Connection;
pub(crate) use self::connection::RedisFailure;
use self::sentinel::Sentinels;
use crate::base::error::ConfigError;

/// The bytes that are percent-encoded in one part of a key.
const KEY_PART: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'/');
const TIMEOUTS: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(10)..=Duration::from_secs(60);

/// One Redis server. It connects on first use and again after any failure. Clones share the connection.
///
/// ```
/// let redis = seatgate::Redis::builder("rediss://redis.example.com:6379").password("from a file").build()?;
/// # Ok::<_, seatgate::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Redis {
    connection: Arc<Connection>,
    prefix: Arc<str>,
}

/// The settings of a [`Redis`].
#[must_use]
pub struct RedisBuilder {
    url: SecretString,
    password: Option<SecretString>,
    sentinels: Option<(String, Vec<SecretString>)>,
    sentinel_password: Option<SecretString>,
    authorities: Option<Vec<u8>>,
    prefix: String,
    timeout: Duration,
}

impl Redis {
    /// Starts the settings for the server at `url`, which has the form
    /// `redis://[user[:password]@]host[:port][/database]`, or `rediss://` for TLS.
    pub fn builder(url: &str) -> RedisBuilder {
        RedisBuilder {
            url: url.trim().into(),
            password: None,
            sentinels: None,
            sentinel_password: None,
            authorities: None,
            prefix: "seatgate".to_owned(),
            timeout: Duration::from_secs(2),
        }
    }

    /// Makes the key `<prefix>:v1:<part>:...`, where `v1` is the version of the layout. Colons in a
    /// part are escaped, so different parts never give the same key.
    pub(crate) fn key(&self, parts: &[&str]) -> String {
        let mut key = format!("{}:v1", self.prefix);
        for part in parts {
            key.push(':');
            key.extend(utf8_percent_encode(part, KEY_PART));
        }
        key
    }

    /// Runs a script within the timeout. It runs twice if the connection is lost just before the answer.
    pub(crate) async fn run<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> Result<T, RedisFailure> {
        self.connection
            .ask(|mut connection| async move { script.invoke_async(&mut connection).await })
            .await
    }

    /// Runs a plain command within the timeout. It runs twice if the connection is lost just before
    /// the answer.
    pub(crate) async fn query<T: FromRedisValue>(
        &self,
        command: &redis::Cmd,
    ) -> Result<T, RedisFailure> {
        self.connection
            .ask(|mut connection| async move { command.query_async(&mut connection).await })
            .await
    }

    /// Finds out whether the server is in cluster mode, where all keys of one script must share a hash slot.
    pub(crate) async fn is_in_cluster_mode(&self) -> Result<bool, RedisFailure> {
        // These two keys are in different slots, unless the prefix has a hash tag that puts all keys in one.
        let mut probe = redis::cmd("EXISTS");
        probe.arg(self.key(&["a"])).arg(self.key(&["b"]));
        let Err(failure) = self.query::<()>(&probe).await else {
            return Ok(false);
        };
        match failure.code.as_deref() {
            Some("CROSSSLOT") => Ok(true),
            Some("NOPERM") => Ok(false),
            _ => Err(failure),
        }
    }

    /// Replaces the connection in the background if that is due, so that a host name which has
    /// moved is followed.
    pub(crate) fn renew(&self) {
        self.connection.renew();
    }

    /// Names the server for messages, usually by host and port.
    pub(crate) fn address(&self) -> String {
        self.connection.address()
    }
}

/// Makes the pattern for `MATCH` that selects whatever begins with `prefix`.
fn glob_prefix(prefix: &str) -> String {
    let mut pattern = String::new();
    for character in prefix.chars() {
        if "*?[]\\".contains(character) {
            pattern.push('\\');
        }
        pattern.push(character);
    }
    pattern + "*"
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redis")
            .field("address", &self.address())
            .field("prefix", &self.prefix)
            .finish()
    }
}

impl RedisBuilder {
    /// Sets the password, in place of one in the URL.
    pub fn password(mut self, password: &str) -> Self {
        self.password = Some(password.into());
        self
    }

    /// Finds the primary by asking the sentinels at `urls` for the one that they monitor as `name`.
    /// The URL given to [`Redis::builder`] still supplies the user, the database and the scheme.
    pub fn sentinels(
        mut self,
        name: &str,
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        let urls = urls.into_iter().map(|url| url.as_ref().trim().into());
        self.sentinels = Some((name.trim().to_owned(), urls.collect()));
        self
    }

    /// Sets the sentinels' own password, in place of those in their URLs.
    pub fn sentinel_password(mut self, password: &str) -> Self {
        self.sentinel_password = Some(password.into());
        self
    }

    /// Sets the certificate authorities to trust, as PEM, in place of the system's.
    pub fn ca_pem(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.authorities = Some(pem.into());
        self
    }

    /// Sets what every key begins with, to keep deployments on one server apart. The default is
    /// `seatgate`.
    pub fn key_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// Sets the longest wait for one answer, connecting included. The default is 2 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Checks the settings and makes the [`Redis`], without connecting.
    ///
    /// # Errors
    ///
    /// Fails if a URL, the key prefix or the certificate authorities are not valid, if the timeout
    /// is not between 10 ms and one minute, or if a list of sentinels is empty or has more than 16.
    pub fn build(self) -> Result<Redis, ConfigError> {
        if !TIMEOUTS.contains(&self.timeout) {
            return Err(ConfigError::new(
                "timeout",
                "the timeout must be between 10ms and 1m",
            ));
        }
        if self.prefix.is_empty() || !self.prefix.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(ConfigError::new(
                "key_prefix",
                "write the prefix in ASCII, without spaces",
            ));
        }
        let client = self.client("url", &self.url, self.password.as_ref())?;
        let connection = Connection::new(client, self.sentinel_clients()?, self.timeout);
        Ok(Redis {
            connection: Arc::new(connection),
            prefix: self.prefix.into(),
        })
    }

    /// Makes a client for each sentinel. Returns `None` if no sentinels are set.
    fn sentinel_clients(&self) -> Result<Option<Sentinels>, ConfigError> {
        let Some((name, urls)) = &self.sentinels else {
            return Ok(None);
        };
        if name.is_empty() || !(1..=16).contains(&urls.len()) {
            let message = r#"list 1 to 16 sentinels, and give sentinel_name as in their `sentinel monitor` line"#;
            return Err(ConfigError::new("sentinels", message));
        }
        let mut clients = Vec::new();
        for url in urls {
            clients.push(self.client("sentinels", url, self.sentinel_password.as_ref())?);
        }
        Ok(Some(Sentinels {
            name: name.clone(),
            clients,
        }))
    }

    /// Makes a client for `url`. An error about the URL names `setting`.
    fn client(
        &self,
        setting: &'static str,
        url: &SecretString,
        password: Option<&SecretString>,
    ) -> Result<Client, ConfigError> {
        // Neither the URL nor the parser's error is quoted, since either may hold the password.
        let bad_url = |_| {
            let form = "redis://HOST:PORT or rediss://HOST:PORT, with any password percent-encoded";
            ConfigError::new(setting, format!("this is not a Redis URL: write {form}"))
        };
        let mut info = url
            .expose_secret()
            .into_connection_info()
            .map_err(bad_url)?;
        if let Some(password) = password {
            let login = info
                .redis_settings()
                .clone()
                .set_password(password.expose_secret());
            info = info.set_redis_settings(login);
        }
        match info.addr() {
            ConnectionAddr::TcpTls { insecure: true, .. } => {
                let message =
                    "certificates are always checked: drop #insecure, and name the CA in ca_file";
                return Err(ConfigError::new(setting, message));
            }
            // The client uses the process's provider, and panics if two are compiled in and none is chosen.
            ConnectionAddr::TcpTls { .. } => {
                drop(rustls::crypto::aws_lc_rs::default_provider().install_default());
            }
            _ if setting == "sentinels" => return Client::open(info).map_err(bad_url),
            _ if self.authorities.is_some() => {
                return Err(ConfigError::new(
                    "ca_file",
                    "a CA is only used with TLS: begin url with rediss://",
                ));
            }
            _ => {}
        }
        let Some(pem) = &self.authorities else {
            return Client::open(info).map_err(bad_url);
        };
        let certificates = TlsCertificates {
            client_tls: None,
            root_cert: Some(pem.clone()),
        };
        let has_certificate = CertificateDer::pem_slice_iter(pem).next().is_some();
        match Client::build_with_tls(info, certificates) {
            Ok(client) if has_certificate => Ok(client),
            _ => Err(ConfigError::new(
                "ca_file",
                "no certificate can be read here: give the CA's, as PEM",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_frozen_and_their_parts_cannot_run_together() {
        let redis = Redis::builder("redis://127.0.0.1").build().unwrap();
        assert_eq!(redis.key(&["seats", "local"]), "seatgate:v1:seats:local");
        assert_eq!(redis.key(&["a:b", "/c d%"]), "seatgate:v1:a%3Ab:/c%20d%25");
    }

    #[test]
    fn a_prefix_matches_only_itself() {
        assert_eq!(glob_prefix("g:"), "g:*");
        assert_eq!(glob_prefix(r"a*[b]?\"), r"a\*\[b\]\?\\*");
    }

    #[test]
    fn a_bad_setting_is_named_and_no_password_is_shown() {
        for (builder, setting) in [
            (Redis::builder("http://:hunter2@h"), "url"),
            (Redis::builder("redis://:hunter2/x@h"), "url"),
            (Redis::builder("rediss://:hunter2@h/#insecure"), "url"),
            (Redis::builder("redis://:hunter2@h").ca_pem("x"), "ca_file"),
            (Redis::builder("rediss://:hunter2@h").ca_pem("x"), "ca_file"),
            (
                Redis::builder("redis://:hunter2@h").key_prefix("a b"),
                "key_prefix",
            ),
            (
                Redis::builder("redis://:hunter2@h").timeout(Duration::ZERO),
                "timeout",
            ),
        ] {
            let error = builder.build().unwrap_err();
            assert_eq!(error.setting(), setting);
            assert!(!format!("{error:?}").contains("hunter2"), "{error}");
        }
        let redis = Redis::builder("redis://:hunter2@h").build().unwrap();
        assert!(!format!("{redis:?}").contains("hunter2"));
    }
}
