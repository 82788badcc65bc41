//! Replies as they come off the wire, and what becomes of their connections.

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Uri};
use http_body_util::{BodyExt, Full};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::time::sleep;

use super::super::connector::Via;
use super::*;

const OWNER: Owner = Owner::Anonymous;

/// A client whose only connection is an idle one in memory, and the upstream's end of that.
async fn connected() -> (Client, DuplexStream) {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let tls = rustls::ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(rustls::RootCertStore::empty())
        .with_no_client_auth();
    let nowhere = Via::Socket(std::path::PathBuf::new());
    let uri = Uri::from_static("http://a/");
    let client = Client::new(Connector::new(&uri, nowhere, tls, LATE_READING));
    let (ours, upstream) = tokio::io::duplex(1024);
    let connection = Connection::new(Box::new(ours)).await.unwrap();
    client.pool.keep(OWNER, connection);
    (client, upstream)
}

/// Sends `body`, and has the upstream answer with `reply` after the first byte. A `|` stands for
/// CRLF.
async fn exchange(
    client: &Client,
    upstream: &mut DuplexStream,
    body: &Bytes,
    reply: &str,
) -> Result<Response<Body>, SendError> {
    let request = Request::post("/").body(Full::new(body.clone())).unwrap();
    let reuse = Reuse {
        owner: OWNER,
        after_any_success: false,
    };
    let deadline = Instant::now() + Duration::from_secs(60);
    let answer = async {
        upstream.read_u8().await.unwrap();
        let reply = reply.replace('|', "\r\n");
        upstream.write_all(reply.as_bytes()).await.unwrap();
    };
    tokio::join!(client.send(request, Some(reuse), deadline), answer).0
}

async fn answered(reply: &str) -> (Client, DuplexStream, Result<Response<Body>, SendError>) {
    let (client, mut upstream) = connected().await;
    let response = exchange(&client, &mut upstream, &Bytes::from("{}"), reply).await;
    (client, upstream, response)
}

fn is_closed(upstream: &mut DuplexStream) -> bool {
    tokio::task::unconstrained(upstream.read_to_end(&mut Vec::new()))
        .now_or_never()
        .is_some()
}

#[tokio::test(start_paused = true)]
async fn a_connection_is_free_only_once_its_reply_has_ended_and_is_closed_if_that_is_abandoned() {
    for (start, end) in [
        ("content-length: 2||a", "b"),
        ("transfer-encoding: chunked||1|a|", "1\r\nb\r\n0\r\n\r\n"),
    ] {
        let reply = format!("HTTP/1.1 100 Continue||HTTP/1.1 200 OK|{start}");
        let (client, mut upstream, response) = answered(&reply).await;
        drop(response);
        assert!(client.pool.take(&OWNER).is_none() && is_closed(&mut upstream));

        let (client, mut upstream, response) = answered(&reply).await;
        let body = tokio::spawn(response.unwrap().into_body().collect());
        sleep(LATE_READING * 2).await;
        assert!(client.pool.take(&OWNER).is_none());
        upstream.write_all(end.as_bytes()).await.unwrap();
        assert_eq!(body.await.unwrap().unwrap().to_bytes(), "ab");
        assert!(client.pool.take(&OWNER).is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_came_with_its_head_is_plain_bytes_and_only_a_200_keeps_the_connection() {
    for (reply, is_kept) in [
        ("1.1 200 OK|content-length: 2||ab", true),
        (
            "1.1 200 OK|transfer-encoding: chunked||1|a|1;x|b|0|t: 1||",
            true,
        ),
        (
            "1.0 200 OK|content-length: 2|connection: Keep-Alive||ab",
            true,
        ),
        ("1.0 200 OK|content-length: 2||ab", false),
        ("1.1 200 OK|content-length: 2|connection: close||ab", false),
        ("1.1 202 Accepted|content-length: 2||ab", false),
        ("1.1 403 Forbidden|content-length: 2||ab", false),
    ] {
        let (client, _upstream, response) = answered(&format!("HTTP/{reply}")).await;
        assert_eq!(response.unwrap().body().whole().unwrap(), "ab", "{reply}");
        assert_eq!(client.pool.take(&OWNER).is_some(), is_kept, "{reply}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_follows_a_reply_is_never_taken_for_the_next_one() {
    let reply = "HTTP/1.1 200 OK|content-length: 1||a";
    let (client, _upstream, response) = answered(&reply.repeat(2)).await;
    assert_eq!(response.unwrap().body().whole().unwrap(), "a");
    assert!(client.pool.take(&OWNER).is_none());

    let (client, mut upstream, _) = answered(reply).await;
    upstream.write_all(b"HTTP/1.1 200 OK").await.unwrap();
    assert!(client.pool.take(&OWNER).is_none());
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_breaks_off_is_an_error_unless_closing_is_its_end() {
    for (rest, is_whole) in [
        ("content-length: 2||a", false),
        ("transfer-encoding: chunked||1|a|", false),
        ("|a", true),
    ] {
        let (client, upstream, response) = answered(&format!("HTTP/1.1 200 OK|{rest}")).await;
        drop(upstream);
        let body = response.unwrap().into_body().collect().await;
        assert_eq!(body.is_ok(), is_whole);
        assert!(client.pool.take(&OWNER).is_none());
    }
    let (_, _, response) = answered("HTTP/1.1 200").await;
    assert!(matches!(response, Err(SendError::ResponseTimeout)));
}

#[tokio::test(start_paused = true)]
async fn a_head_that_could_be_framed_in_two_ways_is_refused() {
    for head in [
        "1.1 200 OK|content-length: 1|content-length: 2",
        "1.1 200 OK|content-length: 1, 2",
        "1.1 200 OK|content-length: +1",
        "1.1 200 OK|content-length: 99999999999999999999",
        "1.1 200 OK|content-length : 1",
        "1.1 200 OK|transfer-encoding: gzip, chunked",
        "1.1 200 OK|a: b| folded",
        "1.0 200 OK|transfer-encoding: chunked",
    ] {
        let (_, _, response) = answered(&format!("HTTP/{head}||")).await;
        assert!(response.is_err(), "{head}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_upstream_that_answers_and_never_reads_the_request_loses_the_connection_and_the_body() {
    for head in [
        "200 OK|content-length: 0",
        "200 OK|content-length: 0|connection: close",
        "200 OK|content-length: 9",
        "413 No|content-length: 9",
    ] {
        let (client, mut upstream) = connected().await;
        let body = Bytes::from(vec![b' '; 1 << 16]);
        let reply = format!("HTTP/1.1 {head}||");
        let response = exchange(&client, &mut upstream, &body, &reply).await;
        assert!(body.is_unique(), "{head}");
        drop(response.unwrap());
        assert!(client.pool.take(&OWNER).is_none(), "{head}");
        assert!(is_closed(&mut upstream), "{head}");
    }
}
