// The rules, searchable and paged.

import { openForm } from "./form.js";
import { api, bar, button, card, every, faint, h, link, live, number, pill, table } from "./kit.js";

const PAGE = 50;
const TONES = { enforce: "good", shadow: "info", expired: "warn", invalid: "bad" };

export function rules(query) {
  let [search, offset] = [query.search ?? "", 0];
  const list = live(() => api("GET", "rules", { search, offset, limit: PAGE }), draw);
  const oninput = (event) => {
    [search, offset] = [event.target.value, 0];
    history.replaceState(null, "", link("rules", { search }));
    list.refresh();
  };
  const create = button("New rule", () => openForm({}, null, list.refresh), { class: "primary", hidden: true });
  api("GET", "status").then(({ editable }) => (create.hidden = !editable), () => {});

  function draw(page) {
    const columns = [
      ["Rule", ({ rule }) => [h("a", { href: link("history", { domain: rule.domain, name: rule.name }), title: "Its history" }, rule.name), faint(rule.domain)]],
      ["Limit", limit, "text"],
      ["State", ({ state }) => pill(state, TONES[state])],
      ["Allowed", ({ traffic }) => number(traffic.allowed), "number"],
      ["Denied", ({ traffic }) => denials(traffic), "number"],
      ["", actions, "actions"],
    ];
    const none = search ? "No rule has that text." : "There are no rules yet.";
    return [card(null, table(columns, page.rules, none)), page.total > 0 && pager(page)];
  }

  function actions({ rule, version, editable }) {
    if (!editable) return pill("read-only");
    return button("Edit", () => openForm(rule, version, list.refresh), { "aria-label": `Edit ${rule.name}` });
  }

  function pager({ total, rules }) {
    const turn = (pages) => async () => {
      offset += pages * PAGE;
      await list.refresh();
      list.querySelector(`.bar button:${pages > 0 ? "last" : "first"}-of-type`)?.focus();
    };
    return bar(
      faint(`${number(offset + 1)} to ${number(offset + rules.length)} of ${number(total)}. Calls are those of the replicas in the overview, over the last 5 minutes.`),
      total > PAGE && [
        button("Previous", turn(-1), { disabled: offset === 0 }),
        button("Next", turn(1), { disabled: offset + PAGE >= total }),
      ],
    );
  }

  const box = h("input", { type: "search", value: search, placeholder: "Search (press /)", "aria-label": "Search the rules", oninput });
  return [bar(h("h1", {}, "Rules"), box, create), every(5000, list)];
}

function limit({ words, error, editable, source }) {
  return [words, error && h("div", { class: "error" }, error), !editable && faint(source)];
}

function denials({ denied, shadow_denied }) {
  const real = h("span", { class: denied > 0 && "bad" }, number(denied));
  return [real, shadow_denied > 0 && h("div", { class: "info" }, `${number(shadow_denied)} in shadow`)];
}
