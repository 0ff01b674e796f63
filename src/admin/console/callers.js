// Who is being limited, and why.

import { openForm } from "./form.js";
import { api, bar, button, card, covered, dialog, duration, edit, every, faint, field, h, lines, link, live, notes, number, pill, table, toast } from "./kit.js";

const TONES = { allows: "good", denies: "bad", blocks: "bad", "would deny": "info" };

export function callers() {
  return every(3000, live(() => api("GET", "top"), (top) => [
    bar(h("h1", {}, "Top callers"), faint(`The last ${top.minutes} minutes on ${covered(top)}`)),
    notes(top),
    top.rules.length === 0 && card(null, h("p", { class: "empty" }, "No calls yet.")),
    top.rules.map((of) => card(
      [of.rule, " ", h("span", { class: "faint" }, of.domain)],
      h("div", { class: "columns" }, ranking(of, "Most denied", of.most_denied), ranking(of, "Busiest", of.busiest)),
    )),
    top.rules.length > 0 && faint("Denials include those that a shadow rule would make. Counts are estimates once a rule is busy."),
  ]));
}

function ranking({ rule }, title, callers) {
  const name = ({ caller, example }) => explainLink(example, caller || "all callers");
  const reset = ({ caller, bucket }) => bucket && button("Reset", () => confirmReset(caller || "all callers", rule, { bucket }), { "aria-label": `Reset ${caller}` });
  const columns = [
    ["Caller", name],
    ["Calls", ({ calls }) => number(calls), "number"],
    ["Denied", ({ denied }) => h("span", { class: denied > 0 && "bad" }, number(denied)), "number"],
    ["", reset, "actions"],
  ];
  return h("div", {}, h("h3", {}, title), table(columns, callers, "Nobody."));
}

function explainLink({ domain, entries, by_route_and_key, exact }, text) {
  if (!exact) return h("code", { title: "Shortened or escaped, so it cannot be explained from here" }, text);
  const [route, key] = by_route_and_key ? entries.map((entry) => entry.slice(entry.indexOf("=") + 1)) : [];
  const query = { domain, route, key, entries: entries.slice(by_route_and_key ? 2 : 0).join("\n") };
  return h("a", { href: link("explain", query), title: "Explain" }, h("code", {}, text));
}

function confirmReset(who, rule, what, after) {
  dialog("Refill this bucket?", h("p", {}, h("code", {}, who), ` gets the whole limit of ${rule} again.`), "Refill", async () => {
    const done = await edit("POST", "reset", {}, what);
    toast(resetInWords(done) + [done.warning, done.unconfirmed].map((text) => (text ? ` Warning: ${text}.` : "")).join(""));
    after?.();
  });
}

function resetInWords({ cleared: [cleared], unused, slots, on_every_replica }) {
  if (slots.length > 0) return "Slots are left alone: they end when they are settled or expire.";
  const where = on_every_replica ? "on every replica" : "on this replica";
  const others = on_every_replica ? "" : " Without Redis the other replicas keep their own buckets.";
  if (cleared?.used) return `Refilled, ${where}: ${number(cleared.used)} of ${number(cleared.limit)} tokens were in use.${others}`;
  if (unused.length > 0) return `Nothing was in use, so nothing was cleared.${others}`;
  return `The bucket is full, ${where}. How much was in use is not known.${others}`;
}

export function explain(query) {
  const onsubmit = (event) => {
    event.preventDefault();
    const target = link("explain", Object.fromEntries(new FormData(event.target)));
    if (location.hash === target) answer?.refresh();
    location.hash = target;
  };
  const text = (title, name, placeholder) => field(title, name, { value: query[name], placeholder });
  const form = h("form", { class: "stack", onsubmit },
    h("div", { class: "fields" },
      text("Domain", "domain", "default"), text("Route", "route"), text("Key", "key"),
      field("Cost", "cost", { value: query.cost, type: "number", min: 0, placeholder: "the rule's" }),
      field("Attributes or, with no route, a descriptor's entries: one key=value a line", "entries", { wide: true, rows: 2 }, "textarea", query.entries)),
    bar(faint("This charges nothing."), h("button", { class: "primary" }, "Explain")));

  const { domain, route, key, cost } = query;
  const call = { domain, route, key, entries: lines(query.entries ?? ""), cost: cost && Number(cost) };
  const asked = route || key || call.entries.length > 0;
  const load = () => Promise.all([api("POST", "explain", {}, call), api("GET", "status")]);
  const answer = asked ? live(load, ([found, status]) => explanation(call, found, status, answer.refresh)) : null;
  return [h("h1", {}, "Explain"), card(null, form), answer ?? live(() => api("GET", "unmatched"), unmatched)];
}

function explanation(call, { allowed, degraded, lookups, applying, misses }, { editable }, refresh) {
  const who = [call.route, call.key, ...call.entries].filter(Boolean).join(" ");
  const actions = ({ rule, remaining, limit, override }) => [
    editable && override && button("Raise", () => openForm(override.rule, override.version, refresh), { "aria-label": `Raise ${rule}` }),
    remaining < limit && button("Reset", () => confirmReset(who, rule, { call, rule }, refresh), { "aria-label": `Reset ${rule}` }),
  ];
  const columns = [
    ["Rule", ({ rule }) => h("a", { href: link("rules", { search: rule }) }, rule)],
    ["Limit", ({ words }) => words, "text"],
    ["Verdict", ({ verdict }) => pill(verdict, TONES[verdict])],
    ["Left", ({ balance, remaining, limit }) => balance ?? (remaining == null ? "–" : `${number(remaining)} of ${number(limit)}`), "number"],
    ["Wait", ({ retry_after }) => (retry_after == null ? "–" : duration(retry_after)), "number"],
    ["", actions, "actions"],
  ];
  const verdict = ["The call would be ", h("span", { class: allowed ? "good" : "bad" }, allowed ? "allowed" : "denied"), " ", degraded && pill("decided without Redis", "warn")];
  return [
    card(verdict, table(columns, applying, "No rule applies.")),
    lookups.length > 0 && card("Callers", table([["Looked up", ({ entry }) => entry], ["Adds", added, "text"]], lookups)),
    misses.length > 0 && card("Rules that do not apply", table([["Rule", ({ rule }) => rule], ["Why", ({ why }) => why, "text"]], misses)),
  ];
}

function added({ found, adds, replaces }) {
  if (!found) return "Nothing: no caller has this value.";
  return [h("code", {}, adds.join(" ") || "Nothing"), replaces.length > 0 && ` in place of the call's ${replaces.join(", ")}`];
}

function unmatched({ shapes, fleet }) {
  const columns = [
    ["Example", ({ example }) => explainLink(example, example.entries.join(" ") || "no entries")],
    ["Domain", ({ example }) => example.domain],
    ["Count", ({ count }) => number(count), "number"],
    ["Last seen", ({ last_seen }) => new Date(last_seen).toLocaleTimeString(), "number"],
  ];
  return card("Descriptors that matched no rule", notes({ fleet }), table(columns, shapes, "Every descriptor has matched a rule."));
}
