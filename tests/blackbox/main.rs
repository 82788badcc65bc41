//! Tests that see the gateway as its users do: as a program, over HTTP.
#![allow(clippy::unwrap_used, reason = "a failed unwrap is a failed test")]

mod agents;
mod authorize;
mod bad_days;
mod behaviour;
mod floors;
mod gateway;
mod graph;
mod local;
mod operate;
mod operators;
mod pins;
mod promises;
mod providers;
mod seats;
mod sign_in;
mod support;
mod upstreams;
