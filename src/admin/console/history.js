// Every change to the rules in Postgres, and undoing one; and the resets and grants.

import { api, bar, button, card, dialog, edit, faint, failure, h, link, live, number, pill, table, toast } from "./kit.js";

const PAGE = 20;
const MAX_CONFIRMED_CHANGES = 20;
const ADJUSTMENT_COLUMNS = [
  ["When", ({ at, author }) => [new Date(at).toLocaleString(), faint(author)]],
  ["What", ({ action, amount }) => (amount == null ? action : `${action} ${number(amount)}`)],
  ["Rules", ({ domain, rules }) => [rules.join(", "), faint(domain)]],
  ["Caller", ({ caller }) => h("code", {}, caller), "text"],
];

export function history({ domain, name, before, until }) {
  const list = live(() => api("GET", "history", { domain, name, before, until, limit: PAGE }), ({ revisions, adjustments = [] }) => [
    revisions.length === 0 && card(null, h("p", { class: "empty" }, "No changes yet.")),
    revisions.map((revision) => entry(revision, list.refresh)),
    revisions.length === PAGE && h("a", { href: link("history", { domain, name, before: revisions.at(-1).revision }) }, "Older revisions"),
    adjustments.length > 0 && card("Resets and grants", table(ADJUSTMENT_COLUMNS, adjustments)),
    adjustments.length === PAGE && h("a", { href: link("history", { domain, name, until: adjustments.at(-1).at }) }, "Older resets and grants"),
  ]);
  const all = (name || before || until) && h("a", { href: "#history" }, "All revisions");
  return [bar(h("h1", {}, name ? `History of ${name}` : "History"), all), list];
}

function entry({ revision, at, author, count, changes }, refresh) {
  const title = h("div", {}, h("strong", {}, `Revision ${revision}`), faint(`${new Date(at).toLocaleString()} · ${author}`));
  const undo = button("Roll back", () => confirmRollback(revision, refresh), { "aria-label": `Roll back revision ${revision}` });
  return card(null, bar(title, undo), diff(changes, count));
}

function diff(changes, count) {
  const kind = ({ before, after }) => (!before ? pill("created", "good") : !after ? pill("deleted", "bad") : pill("changed", "info"));
  const columns = [
    ["Rule", ({ domain, name }) => [name, " ", h("span", { class: "faint" }, domain)], "name"],
    ["Change", kind, "kind"],
    ["Fields", ({ summary }) => h("code", {}, summary), "text"],
  ];
  return [table(columns, changes, "Nothing would change."), count > changes.length && faint(`And ${number(count - changes.length)} more.`)];
}

async function confirmRollback(revision, refresh) {
  const planned = await edit("POST", "rollback", { dry_run: true }, { revision }).catch((error) => ({ error }));
  const content = planned.error ? failure(planned.error) : diff(planned.changes.slice(0, MAX_CONFIRMED_CHANGES), planned.changes.length);
  const { confirm } = dialog(`Undo revision ${revision}?`, content, "Roll back", async () => {
    const done = await edit("POST", "rollback", {}, { revision });
    toast(done.revision == null ? "Nothing changed." : `Undone, as revision ${done.revision}.`);
    refresh();
  });
  confirm.disabled = !planned.changes?.length;
}
