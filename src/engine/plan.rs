//! From a call to the charges that decide it, and from their outcomes to a decision. Pure.

use smallvec::SmallVec;

use super::bound::{CallBound, MAX_CHARGES};
use super::{Call, DecidedBy, Decision, Descriptor, Policy, Verdict};
use crate::engine::bucket::{Action, Algorithm, Charge, Hold, Limit, Outcome, Role, admits};
use crate::engine::rules::{Applying, Effect, Entry, OverBudget, RuleSet};

pub struct Plan<'a> {
    verdicts: Vec<Verdict<'a>>,
    pub charges: Vec<Charge>,
    policy: &'a Policy,
    /// The bound for which the call is denied, with nothing charged.
    pub exceeded: Option<CallBound>,
    new_hold: Option<String>,
}

impl<'a> Plan<'a> {
    pub fn new(rules: &'a RuleSet, policy: &'a Policy, call: &Call) -> Self {
        // A lone descriptor often meets a rule for its caller and one or two for all callers.
        let room = call.descriptors.len().max(3);
        let mut plan = Self {
            verdicts: Vec::with_capacity(room),
            charges: Vec::with_capacity(room),
            policy,
            exceeded: None,
            new_hold: None,
        };
        if let Err(bound) = plan.add_all(rules, call) {
            plan.deny_for(bound, call);
        }
        plan
    }

    fn add_all(&mut self, rules: &'a RuleSet, call: &Call) -> Result<(), CallBound> {
        let route_and_key = call.route_and_key_entries();
        if route_and_key.is_some_and(|entries| entries[1].value.is_empty()) {
            // Such a call was charged nothing.
            if call.descriptors[0].settles {
                return Ok(());
            }
            return Ok(self.add_for_empty_key(rules, call)?);
        }

        self.add_matching(rules, call)?;
        if let (Some(entries), Some(default)) = (route_and_key, &self.policy.default_limit)
            && self.verdicts.iter().all(|v| v.rule.role == Role::Shadow)
        {
            self.add(call, 0, Applying::alone(default), entries);
        }
        if self.charges.len() > 1 {
            self.merge_charges();
        }
        match self.charges.len() {
            0..=MAX_CHARGES => Ok(()),
            _ => Err(CallBound::Charges),
        }
    }

    /// Replaces what is planned with a block of every descriptor, which is counted once.
    fn deny_for(&mut self, bound: CallBound, call: &Call) {
        self.verdicts.clear();
        self.charges.clear();
        for at in 0..call.descriptors.len() {
            self.add(call, at, Applying::alone(bound.rule()), &[]);
            self.verdicts[at].repeated = at > 0;
        }
        self.exceeded = Some(bound);
    }

    /// `--on-empty-key` decides in place of the limits, but lifts no block.
    fn add_for_empty_key(&mut self, rules: &'a RuleSet, call: &Call) -> Result<(), OverBudget> {
        let rule = &self.policy.empty_key;
        if rule.effect == Effect::Unlimited {
            self.add_matching(rules, call)?;
            self.verdicts.retain(|v| v.decided_by == DecidedBy::Block);
            self.charges.clear();
        }
        self.add(call, 0, Applying::alone(rule), &[]);
        if let Some(verdict) = self.verdicts.last_mut() {
            verdict.decided_by = DecidedBy::EmptyKey;
        }
        Ok(())
    }

    fn add_matching(&mut self, rules: &'a RuleSet, call: &Call) -> Result<(), OverBudget> {
        let budget = &mut call.budget()?;
        let matcher = rules.matchers().get(&call.domain);
        let by_matcher = matcher.map(|matcher| matcher.find(&call.descriptors, budget));
        let mut by_matcher = by_matcher.transpose()?.map(IntoIterator::into_iter);
        let is_block = |found: &Applying| matches!(found.effect, Effect::Block(_));

        for (at, Descriptor { entries, limit, .. }) in call.descriptors.iter().enumerate() {
            let mut applying = rules.applying_within(&call.domain, entries, budget)?;
            // The limit from the domain's matcher or from the caller, which applies beside the rules.
            let mut further = by_matcher.as_mut().and_then(Iterator::next).flatten();
            if let Some(effect) = *limit {
                // The caller's limit takes the place of the rules, but lifts no block.
                applying.retain(|found| is_block(found));
                if self.policy.limits_unknown_domains || rules.has_domain(&call.domain) {
                    let callers_limit = Applying::alone(&self.policy.callers_limit);
                    further.get_or_insert(Applying {
                        effect,
                        ..callers_limit
                    });
                }
            } else if further.is_some() && applying.iter().any(|found| found.rule.exempts()) {
                further = further.filter(is_block);
            }
            // A settlement is never denied.
            let is_wanted = |found: &&Applying| !(call.descriptors[at].settles && is_block(found));
            for &found in applying.iter().chain(&further).filter(is_wanted) {
                let entries = found.rule.entries_of(&call.descriptors[at]);
                found.rule.pay_for_verdict(entries, budget)?;
                self.add(call, at, found, entries);
            }
        }
        Ok(())
    }

    fn add(&mut self, call: &Call, at: usize, found: Applying<'a>, entries: &[Entry]) {
        let (descriptor, rule) = (&call.descriptors[at], found.reported_as());
        let Applying {
            mut effect, role, ..
        } = found;
        let mut is_unaligned = false;
        if let (Some(aligner), Effect::Limit(limit)) = (&found.rule.aligner, &mut effect) {
            let alignment;
            (alignment, is_unaligned) = aligner.alignment(entries);
            *limit = limit.aligned(alignment);
        }
        let (stated_cost, usual_cost) = costs(descriptor, &found);
        let cost = stated_cost.unwrap_or(usual_cost);
        let (decided_by, charge) = match effect {
            Effect::Unlimited => (DecidedBy::Exemption, None),
            Effect::Block(_) => (DecidedBy::Block, None),
            Effect::Limit(limit) => {
                let (action, hold) = action(descriptor, &limit, stated_cost);
                let may_wait =
                    action == Action::Take && limit.algorithm() == Algorithm::TokenBucket;
                let (bucket, inherited) = found.buckets(&call.domain, &limit, entries);
                let charge = Charge {
                    bucket,
                    limit,
                    cost: cost.min(Charge::MAX_COST),
                    action,
                    role: if descriptor.settles {
                        Role::Shadow
                    } else {
                        role
                    },
                    hold,
                    max_wait: if may_wait {
                        descriptor.max_wait.as_micros() as u32
                    } else {
                        0
                    },
                    lockout: found.rule.lockout,
                    on_failure: rule.on_failure.unwrap_or(self.policy.on_failure),
                    lease: rule.lease.unwrap_or(self.policy.lease),
                    rule: rule.id.digest() as u32,
                };
                if let Some(bucket) = inherited.filter(|_| !descriptor.settles) {
                    let action = Action::Inherit;
                    self.charges.push(Charge {
                        bucket,
                        action,
                        hold: None,
                        ..charge
                    });
                }
                self.charges.push(charge);
                (DecidedBy::Nothing, Some(self.charges.len() - 1))
            }
        };
        self.verdicts.push(Verdict {
            descriptor: at,
            rule,
            effect,
            role,
            bucket: charge.map(|at| self.charges[at].bucket),
            cost,
            decided_by,
            refund: descriptor.refund,
            settles: descriptor.settles,
            repeated: false,
            is_unaligned,
            charge,
        });
    }

    /// A bucket that several descriptors reach is charged once, at the largest cost, or at the sum
    /// if its rule asks for that. If they reach it under different limits, by way of an override,
    /// the strictest role governs, and then the smallest capacity.
    fn merge_charges(&mut self) {
        let charges = &self.charges;
        let purpose = |at: usize| {
            let Charge { bucket, action, .. } = charges[at];
            (
                bucket,
                action == Action::Refund,
                matches!(action, Action::Settle { .. }),
            )
        };
        let mut order: SmallVec<usize, 8> = self.verdicts.iter().filter_map(|v| v.charge).collect();
        order.sort_unstable_by_key(|&at| (purpose(at), at));
        let groups = || order.chunk_by(|&a, &b| purpose(a) == purpose(b));
        if groups().count() == order.len() {
            return;
        }
        // The call's order is kept, since a refund makes room only for the charges after it.
        let mut groups: Vec<_> = groups().collect();
        groups.sort_unstable_by_key(|group| group[0]);

        // So far no two verdicts have the same charge.
        let mut verdict_of = vec![0; charges.len()];
        for (at, verdict) in self.verdicts.iter().enumerate() {
            verdict.charge.inspect(|&charge| verdict_of[charge] = at);
        }
        let mut merged = Vec::new();
        for group in groups {
            let governs = |&&at: &&usize| (charges[at].role, charges[at].limit.capacity());
            let governing = *group.iter().min_by_key(governs).unwrap_or(&group[0]);
            let members = || group.iter().map(|&at| &charges[at]);
            let costs = members().map(|charge| charge.cost);
            let replaces =
                members().find(|charge| charge.action == Action::Settle { replaces: true });
            let unconditional =
                replaces.or_else(|| members().find(|charge| charge.is_unconditional()));
            let action = unconditional.map_or(Action::Take, |charge| charge.action);
            let Verdict {
                rule, effect, role, ..
            } = self.verdicts[verdict_of[governing]];
            let cost = match rule.adds_up_costs {
                true => Charge::MAX_COST.min(costs.sum()),
                false => costs.max().unwrap_or_default(),
            };
            let before = charges[..governing].last();
            merged.extend(
                before
                    .filter(|charge| charge.action == Action::Inherit)
                    .copied(),
            );
            for &at in group {
                let verdict = &mut self.verdicts[verdict_of[at]];
                verdict.charge = Some(merged.len());
                verdict.cost = verdict.cost.max(cost);
                verdict.repeated = at != governing;
                (verdict.rule, verdict.effect, verdict.role) = (rule, effect, role);
            }
            merged.push(Charge {
                cost,
                action,
                hold: members()
                    .find_map(|charge| charge.hold)
                    .filter(|_| action != Action::Overdraw),
                ..charges[governing]
            });
        }
        self.charges = merged;
    }

    /// A slot needs a hold, so a call that has none gets the one that `new_id` makes. An estimate
    /// then lasts as long as the call's slots do.
    pub fn prepare_holds(&mut self, new_id: impl FnOnce() -> String) {
        let is_take = |charge: &Charge| charge.action == Action::Take;
        let is_for_slot = |charge: &&Charge| {
            is_take(charge) && charge.cost > 0 && charge.limit.algorithm() == Algorithm::Concurrency
        };
        let slots = || self.charges.iter().filter(is_for_slot);
        let Some(longest) = slots().map(|charge| charge.limit.period().micros()).max() else {
            return;
        };
        let needs_hold = slots().any(|charge| charge.hold.is_none() && charge.role != Role::Shadow);
        self.new_hold = needs_hold.then(new_id);
        let new_hold = self.new_hold.as_ref().map(|id| Hold::new(id.as_bytes()));
        for charge in self.charges.iter_mut().filter(|charge| is_take(charge)) {
            let is_look_at_slots =
                charge.cost == 0 && charge.limit.algorithm() == Algorithm::Concurrency;
            charge.hold = charge
                .hold
                .or(new_hold)
                .filter(|_| !is_look_at_slots)
                .map(|hold| hold.lasting(longest));
        }
    }

    /// If a block denies the call, no bucket need be read. Only the unconditional charges are kept:
    /// refunds and overdrafts.
    pub fn drop_needless_charges(&mut self) {
        if self.admitted() {
            return;
        }
        let new_places = Charge::keep_unconditional(&mut self.charges);
        for verdict in &mut self.verdicts {
            verdict.charge = verdict.charge.and_then(|old| new_places[old]);
        }
    }

    /// Fills in what decided each verdict that was waiting for the store. `decided_by` is given the
    /// index of the verdict's charge.
    pub fn set_results(&mut self, decided_by: impl Fn(usize) -> DecidedBy) {
        for verdict in &mut self.verdicts {
            if let (DecidedBy::Nothing, Some(charge)) = (verdict.decided_by, verdict.charge) {
                verdict.decided_by = decided_by(charge);
                if let (
                    Effect::Limit(limit),
                    DecidedBy::Bucket(Outcome {
                        granted: granted @ 1..,
                        ..
                    }),
                ) = (&mut verdict.effect, verdict.decided_by)
                {
                    *limit = limit.with_grant(granted);
                }
            }
        }
    }

    /// Whether the call goes ahead, as far as is known.
    pub fn admitted(&self) -> bool {
        admits(self.verdicts.iter().map(|v| (v.role, v.passes())))
    }

    pub fn into_decision(self, degraded: bool, local: bool) -> Decision<'a> {
        let allowed = self.admitted();
        Decision {
            allowed,
            new_hold: self.new_hold.filter(|_| allowed),
            degraded,
            local,
            verdicts: self.verdicts,
        }
    }
}

/// The cost that the descriptor states for this rule, and the cost if it states none.
fn costs(descriptor: &Descriptor, found: &Applying) -> (Option<u64>, u64) {
    match (&found.effect, found.rule.unit.as_deref()) {
        (Effect::Limit(limit), _) if limit.algorithm() == Algorithm::Concurrency => {
            let only_looks = descriptor.cost == Some(0) || descriptor.refund;
            (None, u64::from(!only_looks))
        }
        (_, Some(unit)) => {
            let stated = descriptor.costs.iter().find(|(other, _)| other == unit);
            (stated.map(|&(_, cost)| cost), 0)
        }
        // A settlement that states no cost leaves the estimate as it is.
        (_, None) => (
            descriptor.cost,
            if descriptor.settles { 0 } else { found.cost() },
        ),
    }
}

fn action(
    descriptor: &Descriptor,
    limit: &Limit,
    stated_cost: Option<u64>,
) -> (Action, Option<Hold>) {
    let is_look_at_slots =
        descriptor.cost == Some(0) && limit.algorithm() == Algorithm::Concurrency;
    let replaces = stated_cost.is_some();
    match (descriptor.hold, stated_cost) {
        (hold, _) if descriptor.settles => (Action::Settle { replaces }, hold),
        _ if descriptor.refund => (Action::Refund, None),
        (None, Some(1..)) if limit.overdraft() => (Action::Overdraw, None),
        (hold, _) => (Action::Take, hold.filter(|_| !is_look_at_slots)),
    }
}
