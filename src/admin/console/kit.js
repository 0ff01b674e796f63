// What the pages share: the API, and small builders of DOM nodes.
// Text reaches the page only as text nodes, so no name or key can become markup.

const SVG_TAGS = new Set(["svg", "line", "text", "polyline", "polygon", "g"]);

/** An element. `on…` attributes are listeners, and empty children are left out. */
export function h(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  return fill(node, children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

export async function api(method, path, query = {}, body) {
  const response = await fetch(`api/v1/${path}?${parameters(query)}`, {
    method,
    headers: { authorization: `Bearer ${sessionStorage.token}` },
    body: body && JSON.stringify(body),
  }).catch(() => {
    throw new Error("The service cannot be reached.");
  });
  if (response.status === 401) dispatchEvent(new Event("unauthorized"));
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(sentence(answer.error ?? `the service answers ${response.status}`));
  return answer;
}

/** A change that goes into the history, under the name given at sign-in. */
export function edit(method, path, query, body) {
  return api(method, path, { ...query, author: localStorage.author || "console" }, body);
}

function parameters(query) {
  return new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
}

export const link = (page, query = {}) => `#${page}?${parameters(query)}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const number = (value) => value.toLocaleString("en-US");
export const pill = (text, tone = "faint") => h("span", { class: `pill ${tone}` }, text);
export const faint = (...text) => h("div", { class: "faint" }, text);
export const failure = (error) => h("p", { class: "error", role: "alert" }, error.message);
export const card = (title, ...content) => h("section", { class: "card" }, title && h("h2", {}, title), content);
export const bar = (...content) => h("div", { class: "bar" }, content);
export const button = (text, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, text);

export function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? units.at(-1);
  return `${Math.ceil((seconds / size) * 10) / 10} ${unit}`;
}

/** Each column is `[title, cell of a row, class]`. */
export function table(columns, rows, ifEmpty) {
  if (rows.length === 0) return h("p", { class: "empty" }, ifEmpty);
  const cells = (row) => columns.map(([title, cell, kind]) => h("td", { class: kind, "data-title": title }, cell(row)));
  return h(
    "table",
    {},
    h("thead", {}, h("tr", {}, columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, cells(row)))),
  );
}

export function field(title, name, attributes = {}, tag = "input", ...children) {
  const { wide, ...rest } = attributes;
  const control = h(tag, { name, autocomplete: "off", spellcheck: "false", ...rest }, children);
  return h("label", { class: wide && "wide" }, title, control);
}

export const lines = (text) => text.split("\n").map((line) => line.trim()).filter(Boolean);

/** A node that shows `draw(await load())`. `refresh` does so again; only the latest call counts. */
export function live(load, draw) {
  const node = h("div", { class: "stack" });
  let latest = 0;
  node.refresh = async () => {
    const mine = ++latest;
    const content = await load().then(draw).catch(failure);
    if (mine === latest) fill(node, content);
  };
  node.refresh();
  return node;
}

/** Refreshes a live node while it is on the page, but never from under the keyboard or a pointer. */
export function every(milliseconds, node) {
  const tick = async () => {
    if (!node.isConnected) return;
    const inUse = node.contains(document.activeElement) || node.querySelector("td:hover");
    if (!document.hidden && !inUse && !document.querySelector("dialog")) await node.refresh();
    setTimeout(tick, milliseconds);
  };
  setTimeout(tick, milliseconds);
  return node;
}

/** A modal form, which closes once `submit` has succeeded. */
export function dialog(title, content, action, submit, otherButton) {
  const problem = h("div");
  const confirm = h("button", { class: "primary" }, action);
  const onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    await submit().then(() => box.close(), (error) => fill(problem, failure(error)));
    confirm.disabled = false;
  };
  const buttons = bar(h("span", {}, otherButton), button("Cancel", () => box.close()), confirm);
  const form = h("form", { class: "stack", onsubmit }, h("h1", { id: "dialog-title" }, title), content, problem, buttons);
  const box = h("dialog", { "aria-labelledby": "dialog-title", onclose: () => box.remove() }, form);
  document.body.append(box);
  box.showModal();
  return { form, confirm, close: () => box.close() };
}

let toastTimer;

export function toast(text) {
  const node = fill(document.getElementById("toast"), text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => fill(node), 6000);
}

// Whose traffic an answer adds up, and what it leaves out.
export const covered = ({ replica, fleet }) => (fleet.replicas.length > 1 ? `${fleet.replicas.length} replicas` : replica);
export const notes = ({ fleet }) => fleet.notes.map((note) => h("p", { class: "warn" }, note));
