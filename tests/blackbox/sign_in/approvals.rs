//! Deciding about a call on the account page. tests/interop has the same in Chromium.

use super::*;

const WAITS: (u16, &str) = (200, "approval-required");

/// A gateway whose route takes only seats, and a seat of Alice's. Another route takes people.
async fn site(approvers: &str) -> (Site, String) {
    let routes = |upstream: &Upstream| {
        let people = upstream.route().replace("\"/mcp\"", "\"/people\"");
        let rules = format!(
            "rule = [{{ effect = 'allow' }}, {{ effect = 'approve', approvers = {approvers} }}]"
        );
        format!("{people}{}accept = ['seats']\n{rules}\n", upstream.route())
    };
    let site = Site::start_with(routes, "", "[seats]\nuser_prefix = 'seat:'\n", "").await;
    let mint = ["seat", "mint", "nightly", "--owner", "alice", "--print"];
    let output = site.gateway.folder.run(&mint).await;
    let seat = output.stdout.trim().to_owned();
    let is_known = async || site.gateway.ping(&seat).await.status == 200;
    eventually("the seat is known", is_known).await;
    (site, seat)
}

impl Site {
    /// Returns the browser of `user`, who has logged in and is in `group`.
    async fn browser_of(&self, user: &str, group: &str) -> Browser {
        {
            let mut provider = self.provider.state();
            provider.user = user.to_owned();
            provider.claims = Some(json!({"groups": [group]}));
            provider.access_claims = Some(json!({"groups": [group]}));
        }
        let mut browser = Browser::default();
        let to_provider = browser.send(http().get(self.url("/oauth/account"))).await;
        let callback = self.callback(&to_provider).await;
        browser.send(http().get(callback)).await;
        browser
    }

    /// Makes the seat's call, and returns the link in the answer if it has to wait.
    async fn delete(&self, seat: &str) -> Option<String> {
        let before = self.upstream.count();
        let arguments = json!({"path": "<b>a\u{202e}</b>", "n": 1});
        let reply = self
            .gateway
            .call(seat, tool_call("delete", arguments))
            .await;
        if reply.verdict() == SERVED {
            return None;
        }
        assert_eq!((reply.verdict(), self.upstream.count()), (WAITS, before));
        let result = &reply.json()["result"];
        let id = result["_meta"]["seatgate/approvalId"].as_str().unwrap();
        let link = format!("{PUBLIC}/oauth/account?approval={id}");
        assert!(reply.text.contains(&link), "{reply:?}");
        Some(self.url(&link))
    }

    /// Returns the form that allows the call at `link`, whether or not `page` offers it.
    fn allowing(&self, page: &Reply, owner: &str, link: &str) -> reqwest::RequestBuilder {
        http().post(self.url("/oauth/account")).form(&[
            ("key", page.field("key")),
            ("owner", owner),
            ("action", "approval"),
            ("approval", link.rsplit('=').next().unwrap()),
            ("decision", "allow"),
        ])
    }

    /// Opens `link` and allows its call. Returns the page that follows.
    async fn allow_call(&self, browser: &mut Browser, link: &str) -> Reply {
        let page = browser.send(http().get(link)).await;
        let form = self.allowing(&page, page.field("owner"), link);
        let answer = browser.send(form).await;
        let next = self.url(answer.header("location"));
        browser.send(http().get(next)).await
    }
}

#[tokio::test]
async fn only_a_named_approver_sees_a_call_and_decides_it_with_a_session() {
    let (site, seat) = site("{ groups = ['leads'] }").await;
    let link = site.delete(&seat).await.unwrap();
    let mut bob = site.browser_of("bob", "staff").await;
    let page = bob.send(http().get(&link)).await;
    assert!(page.text.contains("no longer waits") && !page.text.contains("nightly"));

    // Alice is a lead, but the seat is hers. A client's row gives her the value of `owner`.
    let mut alice = site.browser_of("alice", "leads").await;
    let people = format!("{PUBLIC}/people");
    site.connect(&mut alice, &[("resource", &people)]).await;
    let page = alice.send(http().get(&link)).await;
    assert!(page.text.contains("someone else has to decide"), "{page:?}");
    let answer = site.allow_call(&mut alice, &link).await;
    assert!(
        answer.text.contains("you are not an approver"),
        "{answer:?}"
    );

    let mut lea = site.browser_of("lea", "leads").await;
    let [token, _] = site.connect(&mut lea, &[("resource", &people)]).await;
    let page = lea.send(http().get(&link)).await;
    assert!(page.text.contains("seat:nightly (a seat of alice)"));
    assert!(page.text.contains(r"a\u202e") && !page.text.contains("<b>"));
    let form = || site.allowing(&page, page.field("owner"), &link);
    assert!(send(form().bearer_auth(&token)).await.is_error_page());
    let foreign = form().header("origin", "https://other.example.com");
    assert!(lea.send(foreign).await.is_error_page());
    assert_eq!(site.delete(&seat).await.as_ref(), Some(&link));

    let answer = site.allow_call(&mut lea, &link).await;
    assert!(answer.text.contains("Allowed. It runs once"), "{answer:?}");
    assert_eq!(site.delete(&seat).await, None);
    assert!(site.delete(&seat).await.is_some());
    let trail = || site.gateway.folder.read("audit.log");
    let is_audited = async || trail().contains(r#""approver":"lea""#);
    eventually("the decision is audited", is_audited).await;
}

#[tokio::test]
async fn an_approval_does_not_count_once_its_approver_is_blocked() {
    let (site, seat) = site("{ users = ['lea', 'max'] }").await;
    let link = site.delete(&seat).await.unwrap();
    let mut lea = site.browser_of("lea", "staff").await;
    let people = format!("{PUBLIC}/people");
    site.allow_call(&mut lea, &link).await;
    let output = site.gateway.folder.run(&["user", "block", "lea"]).await;
    assert_eq!(output.status, Some(0), "{output:?}");
    let token = site.provider.token("lea", &people);
    eventually("the block has arrived", async || {
        let ping = post(&site.url("/people"), rpc("ping", json!({})));
        send(ping.bearer_auth(&token)).await.verdict().1 == "user-blocked"
    })
    .await;
    assert_eq!(site.delete(&seat).await.as_ref(), Some(&link));

    let mut max = site.browser_of("max", "staff").await;
    site.allow_call(&mut max, &link).await;
    assert_eq!(site.delete(&seat).await, None);
}

#[tokio::test]
async fn an_approval_does_not_count_once_its_approver_is_in_deny_users() {
    let (site, seat) = site("{ users = ['lea'] }").await;
    let link = site.delete(&seat).await.unwrap();
    let mut lea = site.browser_of("lea", "staff").await;
    let answer = site.allow_call(&mut lea, &link).await;
    assert!(answer.text.contains("Allowed. It runs once"), "{answer:?}");
    let folder = &site.gateway.folder;
    let config = folder.read("seatgate.toml");
    folder.write("seatgate.toml", format!("deny_users = ['Lea']\n{config}"));
    site.gateway.event("reloaded the configuration").await;
    assert_eq!(site.delete(&seat).await.as_ref(), Some(&link));
}

#[tokio::test]
async fn self_is_the_owner_of_a_seat_and_nobody_else() {
    let (site, seat) = site("'self'").await;
    let link = site.delete(&seat).await.unwrap();
    let mut lea = site.browser_of("lea", "leads").await;
    let page = lea.send(http().get(&link)).await;
    assert!(!page.text.contains("nightly"), "{page:?}");

    let mut alice = site.browser_of("alice", "staff").await;
    site.allow_call(&mut alice, &link).await;
    assert_eq!(site.delete(&seat).await, None);
}
