//! The seat registry, its verifier and its leases.

use seatgate::seat::{History, Registry, SeatVerifier};
use seatgate::{GateBuilder, SingleSessionLayer, Source};

use super::redis::redis;
use crate::config::stores::Redis;
use crate::config::{Config, Context, HumanDuration};
use crate::error::UsageError;

const SOURCE: &str = "seats";

/// The registry that `[seats]` names, with its tokens folder.
pub fn registry(config: &Config, cx: &mut Context) -> Result<Registry, UsageError> {
    let Some(seats) = &config.seats else {
        return Err(cx.error(
            "",
            "there are no seats in this configuration: add a [seats] table",
        ));
    };
    let registry = if seats.in_redis() {
        let redis = redis(config, cx)?.ok_or_else(|| {
            cx.error(
                "seats.registry",
                r#"add a [redis] table with a url, such as "redis://127.0.0.1:6379""#,
            )
        })?;
        Registry::redis(&redis, &seats.plane)
    } else {
        Registry::file(cx.path(&seats.registry), &seats.plane)
    };
    let registry = match seats.stale_grace {
        Some(HumanDuration(grace)) => registry.and_then(|registry| registry.stale_grace(grace)),
        None => registry,
    };
    Ok(registry
        .map_err(|error| cx.locate_error("seats", error))?
        .tokens_dir(cx.path(&seats.tokens_dir)))
}

pub fn sources(config: &Config, cx: &mut Context) -> Result<Vec<Source>, UsageError> {
    // A mistake in [redis] is reported even if nothing uses it yet.
    redis(config, cx)?;
    let Some(seats) = &config.seats else {
        return Ok(Vec::new());
    };
    // Kept apart from the verifier, so that no change of settings lets an older registry in.
    let history = cx.reuse(&seats.plane, |_| Ok(History::default()))?;
    let verifier = cx.reuse((seats, config.redis.as_ref().map(Redis::key)), |cx| {
        SeatVerifier::with_history(&registry(config, cx)?, history)
            .map_err(|error| cx.locate_error("seats", error))
    })?;
    Ok(vec![
        Source::new(SOURCE, verifier).user_prefix(&seats.user_prefix),
    ])
}

/// Gives the gate of `config.route[index]` its leases, if seats have one session each.
pub fn extend(
    gate: GateBuilder,
    config: &Config,
    index: usize,
    cx: &mut Context,
) -> Result<GateBuilder, UsageError> {
    let Some(seats) = &config.seats else {
        return Ok(gate);
    };
    if !seats.single_session {
        return match seats.session_lease {
            Some(_) => Err(cx.error(
                "seats.session_lease",
                "this has no effect without single_session = true",
            )),
            None => Ok(gate),
        };
    }
    let route = config.route[index].path.trim_end_matches('/');
    let mut leases = cx.reuse(route, |_| Ok(SingleSessionLayer::new(route)))?;
    if let Some(redis) = redis(config, cx)? {
        if config.secret_file.is_none() && config.secret_env.is_none() {
            let message = "without secret_file, a restart ends every session while its lease still locks the seat";
            tracing::warn!("{}", cx.error("seats.single_session", message));
        }
        leases = leases.redis(&redis);
    }
    if let Some(HumanDuration(term)) = seats.session_lease {
        leases = leases
            .lease(term)
            .map_err(|error| cx.locate_error("seats", error))?;
    }
    Ok(gate.single_session(leases))
}
