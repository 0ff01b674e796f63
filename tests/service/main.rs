//! The built binary as its users meet it, with real Redis, Postgres and Envoy. One module a topic,
//! and one test binary for all of them, because linking is slow.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "../support/mod.rs"]
mod support;

mod admin;
mod auth_api;
mod backend_api;
mod call_bounds;
mod callers;
mod check_command;
mod client;
mod compression;
mod deploy;
mod edge;
mod envoy_access_log;
mod envoy_api;
mod envoy_failover;
mod envoy_holds;
mod events;
mod exactness;
mod families;
mod faults;
mod file_rules;
mod holds;
mod in_process;
mod layout;
mod leases;
mod logs;
mod manual;
mod metrics;
mod middleware;
mod overload;
mod plans;
mod postgres_fields;
mod postgres_forms;
mod postgres_last_good;
mod postgres_restore;
mod postgres_rules;
mod probes;
mod ratelimit;
mod recipes;
mod redis_evictions;
mod redis_forms;
mod redis_outage;
mod redis_proxy;
mod redis_recovery;
mod redis_tls;
mod settings;
mod spring;
mod stores;
mod tls;
mod traces;
mod trying_rules;
mod upgrade;
mod usage;
