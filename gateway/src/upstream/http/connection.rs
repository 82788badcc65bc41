//! One HTTP/1.1 connection to an upstream, which does not outlive its owner.

use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::rt::{Read, Write};
use seatgate::Body;
use tokio::task::AbortHandle;

pub(super) struct Connection {
    pub sender: SendRequest<Body>,
    driver: AbortHandle,
}

impl Connection {
    pub async fn over(socket: impl Read + Write + Send + Unpin + 'static) -> hyper::Result<Self> {
        let (sender, driver) = handshake(socket).await?;
        // Its errors reach whoever waits for the reply, or reads it.
        let mut connection = Self { sender, driver: tokio::spawn(driver).abort_handle() };
        // A request that overtook the driver's start could leave a busy connection looking free.
        connection.sender.ready().await?;
        Ok(connection)
    }
}

/// hyper closes a free connection in good order. On a busy one it would first finish writing, and so keep
/// the socket and the request's body for as long as the upstream does not read.
impl Drop for Connection {
    fn drop(&mut self) {
        if !self.sender.is_ready() {
            self.driver.abort();
        }
    }
}
