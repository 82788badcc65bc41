//! The ways in which other OAuth servers and proxies have let a client keep or gain a scope or a
//! group.

use super::*;

#[tokio::test]
async fn no_parameter_of_a_token_request_widens_a_grant() {
    let site = Site::start("", "", &(by_person("read") + &by_person("write"))).await;
    let both = [("scope", "read write")];
    let wide_code = &site.authorize(&both).await.parameters()["code"];
    let code = &site.authorize(&[("scope", "read")]).await.parameters()["code"];

    let reply = site.redeem(code, &both).await;
    assert_eq!(reply.text("scope"), "read");
    let [_, refresh] = reply.pair();
    assert_eq!(
        site.refresh(&refresh, &both).await.text("error"),
        "invalid_scope"
    );
    let reply = site.refresh(&refresh, &[("code", wide_code)]).await;
    assert_eq!(reply.text("scope"), "read");
    assert_eq!(site.gateway.ping(&reply.pair()[0]).await.verdict(), SERVED);
    assert_eq!(site.upstream.last().header("x-auth-scopes"), "read");
}

#[tokio::test]
async fn a_refresh_narrows_its_access_token_and_leaves_the_grant_whole() {
    let site = Site::start("", "", &(by_person("read") + &by_person("write"))).await;
    let [_, mut refresh] = site.sign_in(&[("scope", "read write")]).await;
    for (asked, stamped) in [("read", "read"), ("", "read,write")] {
        let [access, next] = site.refresh(&refresh, &[("scope", asked)]).await.pair();
        assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
        assert_eq!(site.upstream.last().header("x-auth-scopes"), stamped);
        refresh = next;
    }
}

#[tokio::test]
async fn a_new_login_and_a_refresh_both_replace_the_persons_groups() {
    let site = Site::start("", "", "").await;
    site.provider.state().claims = Some(json!({"groups": ["admins"]}));
    let [_, refresh] = site.sign_in(&[]).await;
    site.provider.state().claims = Some(json!({"groups": ["guests"]}));
    for [access, _] in [
        site.sign_in(&[]).await,
        site.refresh(&refresh, &[]).await.pair(),
    ] {
        assert_eq!(site.gateway.ping(&access).await.verdict(), SERVED);
        assert_eq!(site.upstream.last().header("x-auth-groups"), "guests");
    }
}
