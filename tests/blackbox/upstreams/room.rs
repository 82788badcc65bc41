//! Who gets a process when there is no room for all, by count and by memory.

use super::*;

/// Shell commands for a grandchild that holds `mebibytes` of memory, and then writes the file `USER.full`.
#[cfg(target_os = "linux")]
fn hold(mebibytes: usize) -> String {
    format!(
        "held=$(head -c {} /dev/zero | tr '\\0' x); : > \"$2/$SEATGATE_USER.full\"; sleep 600; :",
        mebibytes << 20
    )
}

#[tokio::test]
async fn a_session_goes_on_after_its_process_has_made_room() {
    let stage = Stage::start("max = 1").await;
    let (alice, mut first) = stage.open(&stage.alice).await;
    let (_, mut bobs) = stage.open(&stage.bob).await;
    first.ends().await;

    let mut pending = alice.begin(work());
    bobs.ends().await;
    let mut second = stage.spool.initialized().await;
    assert_eq!(second.variables["SEATGATE_USER"], "alice");
    second.answer("tools/call", json!({})).await;
    assert_eq!(pending.next().await["result"], json!({}));
}

#[tokio::test]
async fn callers_who_never_delete_their_sessions_do_not_cost_another_their_only_process() {
    for per in ["", "per = 'session'"] {
        let stage = Stage::start(&format!("max = 5\n{per}")).await;
        let (carol, mut carols) = stage.open(&stage.seat("carol").await).await;
        let mut others = Vec::new();
        for round in 0..4 {
            for client in [&stage.alice, &stage.bob] {
                let mut pending = client.begin(initialize());
                let opened = async {
                    pending.headers().await;
                };
                let started = async {
                    let mut process = stage.spool.next().await;
                    process.answer("initialize", initialized()).await;
                    others.push(process);
                    std::future::pending().await
                };
                tokio::select! { () = opened => {}, () = started => {} }
            }
            assert_eq!(
                others.len(),
                if per.is_empty() { 2 } else { 2 * (round + 1) }
            );
        }
        carols.serves(&carol).await;
    }
}

#[tokio::test]
async fn a_process_whose_client_has_dropped_is_not_idle_until_its_call_is_done() {
    let stage = Stage::start("max = 1\nidle = '1s'").await;
    let pending = stage.alice.begin(work());
    let mut process = stage.spool.initialized().await;
    let request = process.expect("tools/call").await;
    drop(pending);
    tokio::time::sleep(std::time::Duration::from_millis(1500)).await;
    assert!(stage.gateway.events("a server has ended").is_empty());
    assert_eq!(
        stage.bob.refusal(initialize()).await,
        (503, "overloaded".into())
    );

    process.say(result(&request, json!({}))).await;
    process.ends().await;
    stage.open(&stage.bob).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn at_the_memory_limit_an_idle_process_tree_of_any_route_makes_room_and_its_session_goes_on()
{
    let stage = Stage::start_with(|spool| {
        // The stand-in answers once its child has filled its memory.
        let fill = format!(
            "rm -f \"$2/$SEATGATE_USER.full\"; ({}) &\nuntil [ -e \"$2/$SEATGATE_USER.full\" ]; do sleep 0.05; done",
            hold(16)
        );
        let route = route_after(spool, &fill);
        format!("{ADMIN}{route}{}[limits]\nprocess_memory = '100MiB'", route.replace("'/mcp'", "'/other'"))
    })
    .await;
    let (alice, mut first) = stage.open(&stage.alice).await;
    eventually("its child is measured", async || {
        stage.metric(r#"process_memory_bytes{route="/mcp"}"#).await > 16 << 20
    })
    .await;
    assert_eq!(stage.metric("process_memory_limit_bytes").await, 100 << 20);

    let mut others = Vec::new();
    while stage.gateway.events("a server has ended").is_empty() {
        assert!(others.len() < 7, "the limit holds no more than six");
        let mut client = stage.seat(&format!("user{}", others.len())).await;
        client.url = format!("{}/other", stage.gateway.url);
        others.push(stage.open(&client).await);
    }
    assert_eq!(stage.ending("memory-limit").await["user"], "alice");
    first.ends().await;
    eventually("its memory is no longer counted", async || {
        stage.metric(r#"process_memory_bytes{route="/mcp"}"#).await == 0
    })
    .await;

    let mut pending = alice.begin(work());
    stage
        .spool
        .initialized()
        .await
        .answer("tools/call", json!({}))
        .await;
    assert_eq!(pending.next().await["result"], json!({}));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_process_that_outgrows_the_memory_limit_in_a_call_is_killed_and_other_calls_finish() {
    let stage = Stage::start_with(|spool| {
        let grow = format!(
            "(until [ -e \"$2/$SEATGATE_USER.grow\" ]; do sleep 0.05; done; {}) &",
            hold(48)
        );
        format!(
            "{}[limits]\nprocess_memory = '40MiB'",
            route_after(spool, &grow)
        )
    })
    .await;
    let (bob, mut bobs) = stage.open(&stage.bob).await;
    let mut bobs_call = bob.begin(work());
    let request = bobs.expect("tools/call").await;
    let (alice, mut alices) = stage.open(&stage.alice).await;
    let mut alices_call = alice.begin(work());
    alices.expect("tools/call").await;

    std::fs::write(format!("{}/alice.grow", stage.spool.command()[2]), "").unwrap();
    assert_eq!(
        alices_call.next().await["error"]["data"]["reason"],
        "upstream-unavailable"
    );
    let logged = stage.ending("out-of-memory").await;
    assert_eq!(
        [&logged["user"], &logged["fix"]],
        ["alice", "raise limits.process_memory"]
    );
    bobs.say(result(&request, json!({}))).await;
    assert_eq!(bobs_call.next().await["result"], json!({}));
}
