//! Routes that send a forge's own token upstream, where a refresh or an eleventh login ends a
//! token.

use std::sync::{Arc, Mutex};

use axum::Json;
use axum::response::{IntoResponse, Redirect, Response};
use http::StatusCode;

use super::*;

/// Alice's tokens, oldest first. The access token and refresh token of each have the same number.
#[derive(Default)]
struct Tokens {
    live: Vec<String>,
    issued: usize,
}

impl Tokens {
    fn answer(&mut self, seen: &Seen) -> Response {
        let path = seen.uri.path();
        if path.ends_with("/authorize") {
            let asked = form(seen.uri.query().unwrap());
            let back = format!("{}?code=c&state={}", asked["redirect_uri"], asked["state"]);
            return Redirect::to(&back).into_response();
        }
        if path.ends_with("token") {
            let sent = form(str::from_utf8(&seen.body).unwrap());
            if let Some(spent) = sent.get("refresh_token") {
                let Some(index) = self.live.iter().position(|token| token == spent) else {
                    return Json(json!({"error": "invalid_grant"})).into_response();
                };
                self.live.remove(index);
            }
            self.issued += 1;
            let token = format!("token-{}", self.issued);
            self.live.push(token.clone());
            self.live.drain(..self.live.len().saturating_sub(10));
            let reply = json!({"access_token": token, "refresh_token": token, "expires_in": 7200});
            return Json(reply).into_response();
        }
        if !self.accepts(seen) {
            return (StatusCode::UNAUTHORIZED, Json(json!({"message": "no"}))).into_response();
        }
        Json(json!({"id": 7, "login": "alice", "username": "alice", "state": "active"}))
            .into_response()
    }

    fn accepts(&self, seen: &Seen) -> bool {
        let token = seen.header("authorization").replace("Bearer ", "");
        self.live.contains(&token)
    }
}

#[tokio::test]
async fn another_windows_refresh_and_ten_more_logins_fail_no_call() {
    for name in ["github", "gitlab"] {
        let tokens = Arc::<Mutex<Tokens>>::default();
        let forge = Upstream::start().await;
        let shared = Arc::clone(&tokens);
        forge.script(move |seen| Some(shared.lock().unwrap().answer(seen)));
        let route = format!("accept = ['{name}']\n[route.upstream_token]\nkind = 'provider'\n");
        let source = format!("user_prefix = 'o-'\n[{name}]\nurl = '{}'\n", forge.url());
        let site = Site::start(&route, &source, &format!("source = '{name}'")).await;
        let shared = Arc::clone(&tokens);
        site.upstream.script(move |seen| {
            let is_dead = !shared.lock().unwrap().accepts(seen);
            is_dead.then(|| StatusCode::UNAUTHORIZED.into_response())
        });

        let [window, refresh] = site.sign_in(&[]).await;
        assert_eq!(site.gateway.ping(&window).await.verdict(), SERVED);
        let [other, refresh] = site.refresh(&refresh, &[]).await.pair();
        for token in [&other, &window] {
            assert_eq!(site.gateway.ping(token).await.verdict(), SERVED, "{name}");
        }
        for _ in 0..10 {
            site.sign_in(&[]).await;
        }
        assert_eq!(site.gateway.ping(&window).await.verdict(), SERVED, "{name}");
        let [_, refresh] = site.refresh(&refresh, &[]).await.pair();

        tokens.lock().unwrap().live.clear();
        assert_eq!(
            site.refresh(&refresh, &[]).await.text("error"),
            "invalid_grant"
        );
        assert_eq!(site.refusal(&window).await, "revoked-token");
    }
}
