//! HTTP/1.1 by hand, for what no client library would send.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::PATIENCE;

pub struct Raw(pub TcpStream);

impl Raw {
    pub async fn send(url: &str, bytes: impl AsRef<[u8]>) -> Self {
        let mut stream = TcpStream::connect(url.trim_start_matches("http://"))
            .await
            .unwrap();
        stream.write_all(bytes.as_ref()).await.unwrap();
        Self(stream)
    }

    /// The head of a POST to `/mcp`, short of the blank line.
    pub fn head(token: &str) -> String {
        format!(
            "POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\nauthorization: Bearer {token}\r\n"
        )
    }

    /// Reads until `marker` has come, or the connection is closed.
    pub async fn until(&mut self, marker: &str) -> String {
        let mut text = String::new();
        let mut buffer = [0; 4096];
        while !text.contains(marker) {
            match tokio::time::timeout(PATIENCE, self.0.read(&mut buffer))
                .await
                .expect("the server should have answered or closed")
            {
                Ok(0) | Err(_) => break,
                Ok(count) => text.push_str(&String::from_utf8_lossy(&buffer[..count])),
            }
        }
        text
    }

    pub async fn until_closed(&mut self) -> String {
        self.until("\0").await
    }
}
