//! Seats on a file registry. Those on Redis are under tests/interop.

mod commands;
mod crashes;
mod following;
mod sessions;
mod terms;

use serde_json::Value;

use crate::support::*;

/// A folder whose gateway takes seats, with `keys` in its `[seats]`.
async fn site(keys: &str) -> (Folder, Upstream) {
    let upstream = Upstream::start().await;
    (
        Folder::with_config(&format!("{}[seats]\n{keys}\n", upstream.route())),
        upstream,
    )
}

/// Runs `seatgate seat ...`, which must succeed.
async fn seat(folder: &Folder, args: &[&str]) -> String {
    let output = folder.run(&[&["seat"], args].concat()).await;
    assert_eq!(output.status, Some(0), "{output:?}");
    output.stdout
}

async fn roster(folder: &Folder) -> Value {
    serde_json::from_str(&seat(folder, &["list", "--json"]).await).unwrap()
}

fn token(folder: &Folder, name: &str) -> String {
    folder
        .read(&format!("tokens/{name}.token"))
        .trim()
        .to_owned()
}

async fn comes_to(gateway: &Gateway, token: &str, verdict: (u16, &str)) {
    eventually(&format!("a token gets {verdict:?}"), async || {
        gateway.ping(token).await.verdict() == verdict
    })
    .await;
}

/// Waits for a refusal, and shows that the upstream does not see such a request.
async fn comes_to_be_refused(
    gateway: &Gateway,
    upstream: &Upstream,
    token: &str,
    verdict: (u16, &str),
) {
    comes_to(gateway, token, verdict).await;
    let seen = upstream.count();
    assert_eq!(gateway.ping(token).await.verdict(), verdict);
    assert_eq!(upstream.count(), seen);
}
