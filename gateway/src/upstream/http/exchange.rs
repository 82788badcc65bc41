//! One request and its reply on one connection.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use anyhow::anyhow;
use bytes::Bytes;
use http::{Response, StatusCode};
use http_body::{Frame, SizeHint};
use seatgate::Body;
use tokio::time::{Instant, timeout};

use super::connection::Connection;
use super::framing::Framing;
use super::head::Head;
use super::pool::{IDLE, Pool};
use super::request::Outgoing;

/// With any interim replies before it.
const LARGEST_HEAD: usize = 64 << 10;

pub(super) enum Failure {
    /// The reply did not begin by the deadline.
    Late,
    /// None of the request was written.
    Unsent(Outgoing, std::io::Error),
    Broken(anyhow::Error),
}

/// Holds its connection for as long as the reply may still be coming.
struct ReplyBody {
    /// What came with the head.
    first: Bytes,
    framing: Framing,
    connection: Option<Box<Connection>>,
    /// `None` if the connection cannot be used again.
    pool: Option<Arc<Pool>>,
}

/// A reply that has come whole is bytes of a known length, however it was framed, and needs no more watching.
pub(super) async fn exchange(
    mut connection: Box<Connection>,
    request: Outgoing,
    deadline: Instant,
    pool: &Arc<Pool>,
) -> Result<Response<Body>, Failure> {
    connection.begin(request);
    connection.deadline.as_mut().reset(deadline);
    let mut input = Bytes::new();
    let mut received = 0;
    let head = loop {
        let next = poll_fn(|cx| match connection.poll_receive(cx) {
            Poll::Pending => connection.deadline.as_mut().poll(cx).map(|()| None),
            ready => ready.map(Some),
        });
        let next =
            next.await
                .ok_or(Failure::Late)?
                .map_err(|error| match connection.take_unsent() {
                    Some(request) => Failure::Unsent(request, error),
                    None => Failure::Broken(error.into()),
                })?;
        if next.is_empty() {
            return Err(Failure::Broken(anyhow!(
                "it closed the connection without an answer"
            )));
        }
        received += next.len();
        input = if input.is_empty() {
            next
        } else {
            [input, next].concat().into()
        };
        match final_head(&mut input).map_err(Failure::Broken)? {
            Some(head) => break head,
            None if received > LARGEST_HEAD => {
                return Err(Failure::Broken(anyhow!("its reply's head is over 64 KiB")));
            }
            None => {}
        }
    };
    head.idle_timeout
        .into_iter()
        .for_each(|timeout| pool.heed(timeout));
    let pool = head.is_reusable.then(|| Arc::clone(pool));
    let mut body = ReplyBody {
        first: Bytes::new(),
        framing: head.framing,
        connection: Some(connection),
        pool,
    };
    let first = body
        .take_in(input)
        .map_err(|error| Failure::Broken(error.into()))?;
    let mut response = Response::new(if body.framing.is_over() {
        first.into()
    } else {
        Body::new(ReplyBody { first, ..body })
    });
    (*response.status_mut(), *response.headers_mut()) = (head.status, head.headers);
    Ok(response)
}

fn final_head(input: &mut Bytes) -> anyhow::Result<Option<Head>> {
    loop {
        match Head::parse(input)? {
            Some(head)
                if head.status.is_informational()
                    && head.status != StatusCode::SWITCHING_PROTOCOLS => {}
            head => return Ok(head),
        }
    }
}

impl ReplyBody {
    /// Empty at the end.
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<std::io::Result<Bytes>> {
        let mut data = std::mem::take(&mut self.first);
        while let Some(connection) = self.connection.as_mut().filter(|_| data.is_empty()) {
            let input = match self.framing {
                Framing::Broken => return Poll::Ready(self.framing.decode(&mut data)),
                _ => match ready!(connection.poll_receive(cx)) {
                    // Many servers close TLS without saying so. The framing tells whether something is missing.
                    Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => Bytes::new(),
                    input => input?,
                },
            };
            if input.is_empty() {
                self.pool = None;
                self.framing.close()?;
            }
            data = self.take_in(input)?;
        }
        Poll::Ready(Ok(data))
    }

    /// The body's part of `input`. At the body's end the connection is freed.
    fn take_in(&mut self, mut input: Bytes) -> std::io::Result<Bytes> {
        let data = self.framing.decode(&mut input)?;
        if let Some(mut connection) = self.connection.take_if(|_| self.framing.is_over()) {
            if connection.is_sending() {
                // An upstream may answer first and read the rest of the request later, or never.
                tokio::spawn(timeout(IDLE, poll_fn(move |cx| connection.poll_send(cx))));
            } else if let Some(pool) = self.pool.take().filter(|_| input.is_empty()) {
                pool.keep(connection);
            }
        }
        Ok(data)
    }
}

impl http_body::Body for ReplyBody {
    type Data = Bytes;
    type Error = std::io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<std::io::Result<Frame<Bytes>>>> {
        let data = ready!(self.poll_data(cx))?;
        Poll::Ready((!data.is_empty()).then(|| Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.first.is_empty() && self.framing.is_over()
    }

    fn size_hint(&self) -> SizeHint {
        let Framing::Length(left) = self.framing else {
            return SizeHint::default();
        };
        SizeHint::with_exact(left.saturating_add(self.first.len() as u64))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use http::Method;
    use http_body_util::BodyExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
    use tokio::time::sleep;

    use super::super::request::Envelope;
    use super::*;

    /// Sends `body` to an upstream that has `reply` to say, and returns the upstream's end too.
    async fn answered(
        pool: &Arc<Pool>,
        body: &Bytes,
        reply: &str,
    ) -> (Result<Response<Body>, Failure>, DuplexStream) {
        let (ours, mut upstream) = tokio::io::duplex(1024);
        upstream
            .write_all(reply.replace('|', "\r\n").as_bytes())
            .await
            .unwrap();
        let request = Envelope::new("a", Default::default()).around(
            &Method::POST,
            "/",
            &Default::default(),
            "",
            body,
        );
        (
            exchange(Connection::new(ours), request, Instant::now() + IDLE, pool).await,
            upstream,
        )
    }

    fn is_closed(upstream: &mut DuplexStream) -> bool {
        tokio::task::unconstrained(upstream.read_to_end(&mut Vec::new()))
            .now_or_never()
            .is_some()
    }

    #[tokio::test(start_paused = true)]
    async fn a_connection_is_free_only_once_its_reply_has_ended_and_is_closed_if_that_is_abandoned()
    {
        for (start, end) in [
            ("content-length: 2||a", "b"),
            ("transfer-encoding: chunked||1|a|", "1\r\nb\r\n0\r\n\r\n"),
        ] {
            let pool = Arc::<Pool>::default();
            let reply = format!("HTTP/1.1 100 Continue||HTTP/1.1 200 OK|{start}");
            let (response, mut upstream) = answered(&pool, &Bytes::new(), &reply).await;
            drop(response);
            assert!(pool.take().is_none() && is_closed(&mut upstream));

            let (response, mut upstream) = answered(&pool, &Bytes::new(), &reply).await;
            let body = tokio::spawn(response.ok().unwrap().into_body().collect());
            sleep(IDLE * 2).await;
            assert!(pool.take().is_none());
            upstream.write_all(end.as_bytes()).await.unwrap();
            assert_eq!(body.await.unwrap().unwrap().to_bytes(), "ab");
            assert!(pool.take().is_some());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn what_follows_a_reply_is_never_taken_for_the_next_callers() {
        let pool = Arc::<Pool>::default();
        let reply = "HTTP/1.1 200 OK|content-length: 1||a";
        let (response, _upstream) = answered(&pool, &Bytes::new(), &reply.repeat(2)).await;
        assert!(response.ok().unwrap().body().whole().unwrap() == "a" && pool.take().is_none());
        let (_, mut upstream) = answered(&pool, &Bytes::new(), reply).await;
        upstream.write_all(b"HTTP/1.1 200 OK").await.unwrap();
        assert!(pool.take().is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn a_reply_that_breaks_off_is_an_error_unless_closing_is_its_end() {
        for (rest, is_whole) in [
            ("content-length: 2||a", false),
            ("transfer-encoding: chunked||1|a|", false),
            ("|a", true),
        ] {
            let pool = Arc::<Pool>::default();
            let response = answered(&pool, &Bytes::new(), &format!("HTTP/1.1 200 OK|{rest}"))
                .await
                .0;
            assert_eq!(
                response.ok().unwrap().into_body().collect().await.is_ok(),
                is_whole
            );
            assert!(pool.take().is_none());
        }
        assert!(matches!(
            answered(&Arc::default(), &Bytes::new(), "HTTP/1.1 200")
                .await
                .0,
            Err(Failure::Late)
        ));
    }

    #[tokio::test(start_paused = true)]
    async fn an_upstream_that_answers_and_never_reads_the_request_loses_the_connection_and_the_body()
     {
        for head in [
            "content-length: 0",
            "content-length: 0|connection: close",
            "content-length: 9",
        ] {
            let pool = Arc::<Pool>::default();
            let body = Bytes::from(vec![b' '; 1 << 16]);
            let (response, mut upstream) =
                answered(&pool, &body, &format!("HTTP/1.1 200 OK|{head}||")).await;
            drop(response.ok().unwrap());
            sleep(IDLE * 2).await;
            assert!(
                body.is_unique() && pool.take().is_none() && is_closed(&mut upstream),
                "{head}"
            );
        }
    }
}
