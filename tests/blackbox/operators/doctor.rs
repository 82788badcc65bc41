//! `doctor` is not content while calls fail.

use super::*;

impl Team {
    /// The details of the checks that fail with this configuration file.
    async fn faults(&self, file: &str) -> String {
        let report = self.json(&format!("doctor -c {file}")).await;
        let failed = report["checks"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|check| check["status"] == "failed");
        failed
            .map(|check| format!("{}\n", check["detail"].as_str().unwrap()))
            .collect()
    }
}

#[tokio::test]
async fn rules_and_the_guard_are_compared_with_the_upstreams_tools() {
    let team = Team::start(RULES).await;
    assert_eq!(team.faults("seatgate.toml").await, "");
    assert_eq!(team.upstream.last().method, "DELETE");
    let guard = "[route.guard]\nkeys = ['name']\n";
    team.folder.write(
        "new.toml",
        team.config(
            "",
            &format!("{guard}{}", RULES.replace("\"deploy\"", "\"deploy_*\"")),
        ),
    );
    let faults = team.faults("new.toml").await;
    assert!(
        faults.contains(r#"rule deployers names "deploy_*""#)
            && faults.contains(r#""profile" has the parameter ["name"]"#),
        "{faults}"
    );
    team.folder.write(
        "new.toml",
        team.config(
            "",
            &format!("{guard}allow.profile = ['name']\n[[route.rule]]\neffect = 'deny'"),
        ),
    );
    assert_eq!(
        team.faults("new.toml").await,
        "its rules only deny, so every call is refused and every list is empty\n"
    );
}

#[tokio::test]
async fn an_upstream_that_refuses_the_gateways_key_is_reported_by_doctor_and_explain() {
    let team = Team::start("[[route.upstream_header]]\nname = 'X-Api-Key'\nvalue = 'old'").await;
    team.upstream
        .script(|_| Some(http::StatusCode::UNAUTHORIZED.into_response()));
    assert_eq!(
        team.faults("seatgate.toml").await,
        "a call with an identity fails with upstream-refused\n"
    );
    assert_eq!(team.gateway.ping(&team.ci).await.status, 502);
    let explained = output(&mut team.folder.command(&["explain"]), &team.ci)
        .await
        .stdout;
    assert!(
        explained.contains("1 call(s) on /mcp failed with upstream-refused"),
        "{explained}"
    );
    team.upstream.script(tools);
    assert!(
        team.faults("seatgate.toml")
            .await
            .contains("failed with upstream-refused")
    );
    team.gateway.ping(&team.ci).await;
    assert_eq!(team.faults("seatgate.toml").await, "");
}

#[tokio::test]
async fn an_older_registry_is_reported_by_the_running_gateway_and_after_a_restart_by_the_trail() {
    let mut team = Team::start("").await;
    let older = team.folder.read("registry.json");
    team.run("seat revoke ci").await;
    team.refuses(&team.ci, "revoked-token").await;
    team.folder.write("registry.json", older);
    team.refuses(&team.ci, "store-unavailable").await;
    assert!(
        team.faults("seatgate.toml")
            .await
            .contains("its source seats can check no token")
    );
    team.restart().await;
    team.refuses(&team.ci, "store-unavailable").await;

    // Without the mark, as beside a read-only registry, only the trail knows.
    team.gateway.child.kill().await.unwrap();
    std::fs::remove_file(team.folder.path("registry.json.lost")).unwrap();
    team.gateway = team.folder.serve().await;
    let explained = output(&mut team.folder.command(&["explain"]), &team.ci)
        .await
        .stdout;
    for said in [
        team.faults("seatgate.toml").await,
        team.run("check").await,
        explained,
    ] {
        assert!(said.contains("revision 1 after 2"), "{said}");
    }
}
