//! A response's `dynamic_metadata`, which Envoy's access log and later filters can read.

use prost_types::Struct;
use serde_json::{Map, Value, json};

use crate::engine::Decision;
use crate::engine::bucket::Role;
use crate::engine::rules::Effect;
use crate::proto::envoy::{RateLimitDescriptor, RateLimitRequest};
use crate::proto::json::to_struct;

/// The call, in the shape that envoyproxy/ratelimit gives it.
pub(super) fn echo(request: &RateLimitRequest) -> Value {
    let descriptors: Value = request.descriptors.iter().map(echo_descriptor).collect();
    let mut echo = json!({"domain": request.domain, "descriptors": descriptors});
    if request.hits_addend != 0 {
        echo["hitsAddend"] = request.hits_addend.into();
    }
    echo
}

fn echo_descriptor(descriptor: &RateLimitDescriptor) -> Value {
    let entries = descriptor
        .entries
        .iter()
        .map(|entry| [&*entry.key, &*entry.value].join(&b'='));
    let entries: Value = entries
        .map(|entry| String::from_utf8_lossy(&entry).into_owned())
        .collect();
    let mut echo = json!({"entries": entries});
    if let Some(limit) = &descriptor.limit {
        let (count, unit) = (limit.requests_per_unit, limit.unit().as_str_name());
        echo["limit"] = format!("requests_per_unit:{count} unit:{unit}").into();
    }
    if let Some(cost) = descriptor.hits_addend {
        echo["hitsAddend"] = cost.into();
    }
    echo
}

pub(super) fn of(decision: &Decision, mut echo: Option<Value>) -> Option<Struct> {
    if let Some(echo) = &mut echo {
        let passed = decision
            .verdicts
            .iter()
            .filter(|v| v.effect != Effect::Unlimited)
            .filter(|v| v.passes() || v.rule.role == Role::Shadow);
        let mut merged = Map::new();
        for metadata in passed.filter_map(|verdict| verdict.rule.reporting().metadata.as_ref()) {
            merge(&mut merged, metadata);
        }
        if !merged.is_empty() {
            echo["metadata"] = merged.into();
        }
    }
    if decision.degraded {
        echo.get_or_insert_default()["degraded"] = true.into();
    }
    if let Some(hold) = &decision.new_hold {
        echo.get_or_insert_default()["hold"] = hold.as_str().into();
    }
    echo.and_then(to_struct)
}

/// Adds `rule` and `shadow_rule`. They are not made by way of JSON, since a flood pays for each.
/// With `allows_all` no rule denies, so the one that would have is the shadow rule.
pub(super) fn name_rules(metadata: &mut Option<Struct>, decision: &Decision, allows_all: bool) {
    let denying = (!decision.allowed).then(|| decision.tightest()).flatten();
    let in_shadow = decision.verdicts.iter().find(|v| v.is_shadow_denial());
    let named = match allows_all {
        true => [("rule", None), ("shadow_rule", denying.or(in_shadow))],
        false => [("rule", denying), ("shadow_rule", in_shadow)],
    };
    for (key, verdict) in named {
        if let Some(verdict) = verdict {
            let fields = &mut metadata.get_or_insert_default().fields;
            fields.insert(key.to_owned(), verdict.rule.id.name.clone().into());
        }
    }
}

/// Where both have a value for a key, the one in `into` is kept.
fn merge(into: &mut Map<String, Value>, more: &Map<String, Value>) {
    for (key, value) in more {
        match (into.get_mut(key), value) {
            (None, _) => drop(into.insert(key.clone(), value.clone())),
            (Some(Value::Object(into)), Value::Object(more)) => merge(into, more),
            (Some(_), _) => {}
        }
    }
}
