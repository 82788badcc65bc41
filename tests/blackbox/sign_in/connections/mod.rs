//! Each caller's own account at a third party.

mod keys;
mod known_faults;
mod oauth;
mod refreshes;
mod reported;
mod seats;
mod third_party;

use serde_json::json;

use self::third_party::ThirdParty;
use super::{Browser, PUBLIC, REDIRECT, Site};
use crate::support::*;

const NOT_CONNECTED: (u16, &str) = (200, "not-connected");
const PAGE: &str = "/oauth/connect/mcp";

/// Someone who has signed in with a client, and whose browser has a session.
struct Person {
    browser: Browser,
    token: String,
}

/// Runs `seatgate connection set` with `key` on stdin.
pub async fn set_key(folder: &Folder, route: &str, user: &str, key: &str) {
    let args = ["connection", "set", "--route", route, "--user", user];
    let output = output(&mut folder.command(&args), key).await;
    assert_eq!(output.status, Some(0), "{output:?}");
}

/// Starts a gateway whose route leads to a remote server with OAuth of its own. `keys` are added to
/// its `upstream_token`.
async fn oauth_site(keys: &str) -> (Site, ThirdParty) {
    let third_party = ThirdParty::start().await;
    let route = format!(
        "[[route]]\npath = '/mcp'\ntitle = 'Tracker'\nupstream = '{}/mcp'\n[route.upstream_token]\nkind = 'oauth'\n{keys}\n",
        third_party.url
    );
    // Without any root, no https client could be set up.
    let roots = Certificate::new().pem();
    (
        Site::start_with(|_| route, "", "", &roots).await,
        third_party,
    )
}

impl Site {
    /// Signs `user` in until the page that asks for their account.
    async fn until_asked(&self, user: &str) -> (Browser, Reply) {
        self.provider.state().user = user.to_owned();
        let mut browser = Browser::default();
        let callback = self.allow(&mut browser, &[]).await;
        let reply = self.arrive(&mut browser, &callback).await;
        let page = self.follow(&mut browser, &reply).await;
        assert!(page.text.contains("Connect your account at"), "{page:?}");
        (browser, page)
    }

    /// Signs `user` in, who answers "Not now".
    async fn unconnected(&self, user: &str) -> Person {
        let (mut browser, page) = self.until_asked(user).await;
        let reply = self
            .submit(&mut browser, &page, &[("decision", "deny")])
            .await;
        self.person(browser, &reply).await
    }

    /// Signs `user` in, who authorizes the gateway at the third party on the way.
    async fn authorized(&self, user: &str, third_party: &ThirdParty) -> Person {
        third_party.state().user = user.to_owned();
        let (mut browser, page) = self.until_asked(user).await;
        let callback = self.authorize_there(&mut browser, &page).await;
        let reply = browser.send(http().get(callback)).await;
        self.person(browser, &reply).await
    }

    /// Presses "Connect" on `page`, and returns the address to which the third party sends back.
    async fn authorize_there(&self, browser: &mut Browser, page: &Reply) -> String {
        let reply = self.submit(browser, page, &[("decision", "allow")]).await;
        assert_eq!(reply.status, 303, "{reply:?}");
        self.callback(&reply).await
    }

    async fn person(&self, browser: Browser, reply: &Reply) -> Person {
        assert!(reply.header("location").starts_with(REDIRECT), "{reply:?}");
        let [token, _] = self.redeem(&reply.parameters()["code"], &[]).await.pair();
        Person { browser, token }
    }

    async fn follow(&self, browser: &mut Browser, reply: &Reply) -> Reply {
        assert_eq!(reply.status, 303, "{reply:?}");
        browser
            .send(http().get(self.url(reply.header("location"))))
            .await
    }

    async fn account_of(&self, person: &mut Person) -> Reply {
        person
            .browser
            .send(http().get(self.url("/oauth/account")))
            .await
    }

    /// Sends the connection's form of `page`, with `fields` added.
    async fn submit(&self, browser: &mut Browser, page: &Reply, fields: &[(&str, &str)]) -> Reply {
        let mut form = vec![("key", page.field("key")), ("owner", page.field("owner"))];
        if page.text.contains("name=\"next\"") {
            form.push(("next", page.field("next")));
        }
        form.extend_from_slice(fields);
        browser.send(http().post(self.url(PAGE)).form(&form)).await
    }

    /// Calls until the verdict is `verdict`.
    async fn work_until(&self, person: &Person, verdict: (u16, &str)) {
        eventually(&format!("a call gets {verdict:?}"), async || {
            self.work(person).await.verdict() == verdict
        })
        .await;
    }

    async fn work(&self, person: &Person) -> Reply {
        self.gateway
            .call(&person.token, tool_call("work", json!({})))
            .await
    }
}
