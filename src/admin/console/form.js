// The form for one rule. The service checks it, and restates it, as you type.

import { api, button, dialog, edit, field, fill, h, lines, live, sentence, toast } from "./kit.js";

const NUMBERS = ["rate", "burst", "cost"];
const TEXTS = ["domain", "name", "overrides", "period", "algorithm", "mode", "on_failure"];
const LIFETIMES = [["15 minutes", 15], ["an hour", 60], ["4 hours", 240], ["a day", 1440], ["a week", 10080]];

/** `version` is null for a new rule. */
export function openForm(rule, version, onSaved) {
  const text = (title, name, attributes) => field(title, name, { value: rule[name], ...attributes });
  const choice = (title, name, options, chosen = rule[name]) =>
    field(title, name, {}, "select", options.map(([label, value = label]) => h("option", { value, selected: value === chosen }, label)));
  const fields = (...each) => h("div", { class: "fields" }, each);
  const inherited = ["default", ""];
  const until = rule.expires_at && [[`at ${new Date(rule.expires_at).toLocaleString()}`, "kept"]];

  const content = [
    fields(
      text("Name", "name", { readonly: version != null, required: true, autofocus: !rule.name }),
      text("Domain", "domain", { readonly: version != null, placeholder: "default" }),
      text("Overrides", "overrides", { placeholder: "no other rule" }),
      field("Match, one term a line", "match", { wide: true, rows: 3, placeholder: "route=orders\nkey" }, "textarea", rule.match && (rule.match.join("\n") || "[]")),
    ),
    fields(
      text("Rate", "rate", { inputmode: "numeric", placeholder: "0 blocks", autofocus: Boolean(rule.name) }),
      text("Period", "period", { placeholder: "default" }),
      text("Burst", "burst", { inputmode: "numeric", placeholder: "the rate" }),
      choice("Ends", "ends", [...(until || []), ["never", ""], ...LIFETIMES.map(([label, minutes]) => [`in ${label}`, minutes])], "kept"),
    ),
    h("details", {}, h("summary", {}, "More fields"), fields(
      choice("Mode", "mode", [["enforce"], ["shadow"], ["off"]]),
      choice("Algorithm", "algorithm", [inherited, ["token_bucket"], ["fixed_window"], ["sliding_window"]]),
      choice("Unlimited", "unlimited", [["no", ""], ["yes", "true"]], String(rule.unlimited)),
      text("Cost", "cost", { inputmode: "numeric", placeholder: "default" }),
      choice("Overdraft", "overdraft", [inherited, ["yes", "true"], ["no", "false"]], String(rule.overdraft)),
      choice("If Redis fails", "on_failure", [inherited, ["local"], ["allow"], ["deny"], ["error"]]),
      field("A bucket for each of these keys, one a line; [] for one bucket", "per", { wide: true, rows: 2, placeholder: "the keys in the match" },
        "textarea", rule.per && (rule.per.join("\n") || "[]")),
    )),
    h("div", { class: "preview", "aria-live": "polite" }),
  ];

  const save = async () => saved(await edit("PUT", "rule", {}, { rule: read(form, rule), version }));
  const remove = () => dialog(`Delete ${rule.name}?`, h("p", {}, "The history can bring it back."), "Delete", async () => {
    saved(await edit("DELETE", "rule", { domain: rule.domain, name: rule.name, version }));
    close();
  });
  const saved = ({ revision }) => {
    toast(revision == null ? "Nothing changed." : `Saved as revision ${revision}.`);
    onSaved();
  };
  const title = version == null ? "New rule" : `Edit ${rule.name}`;
  const { form, close } = dialog(title, content, "Save", save, version != null && button("Delete", remove, { class: "bad" }));

  const preview = live(() => api("POST", "preview", {}, read(form, rule)), ({ words, error, warning }) => {
    if (!form.elements.name.value) return h("p", { class: "faint" }, "Give the rule a name, and its limit is restated here.");
    return h("div", {}, words && h("p", {}, words), error && h("p", { class: "error" }, sentence(error)), warning && h("p", { class: "warn" }, sentence(warning)));
  });
  fill(form.querySelector(".preview"), preview);
  form.addEventListener("input", preview.refresh);
}

function read(form, old) {
  const value = (name) => form.elements[name].value.trim();
  // An empty list must be spelt out: a blank match must not mean every call.
  const list = (name) => (value(name) === "[]" ? [] : value(name) ? lines(value(name)) : null);
  const rule = { name: "", match: list("match") };
  for (const name of TEXTS.filter(value)) rule[name] = value(name);
  // What is no whole number goes as it is, for the service to refuse by name.
  for (const name of NUMBERS.filter(value)) rule[name] = /^\d+$/.test(value(name)) ? Number(value(name)) : value(name);
  for (const name of ["unlimited", "overdraft"].filter(value)) rule[name] = value(name) === "true";
  rule.per = list("per");
  if (value("ends") === "kept") rule.expires_at = old.expires_at;
  else if (value("ends")) rule.expires_at = new Date(Math.round(Date.now() / 1000 + value("ends") * 60) * 1000).toISOString();
  return rule;
}
