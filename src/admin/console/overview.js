// The live chart, and the state of the rule sources and of Redis.

import { api, bar, card, covered, duration, every, faint, h, live, notes, number, pill } from "./kit.js";

const SERIES = [["allowed", "Allowed", "good"], ["denied", "Denied", "bad"], ["degraded", "Degraded", "warn"]];
const AVERAGED_SECONDS = 5;

export function overview() {
  const load = () => Promise.all([api("GET", "status"), api("GET", "traffic")]);
  return every(1000, live(load, ([status, traffic]) => {
    const seconds = traffic.seconds.slice(0, -1);
    return [
      bar(h("h1", {}, "Overview"), faint(`${status.replica} · version ${status.version}`)),
      h("div", { class: "tiles" }, SERIES.map((series) => tile(series, seconds)), rulesTile(status)),
      card(`Calls a second on ${covered(traffic)}`, notes(traffic), chart(seconds)),
      h("div", { class: "columns" }, card("Rule sources", sources(status)), card("Buckets", buckets(status.redis))),
    ];
  }));
}

function tile([key, title, tone], seconds) {
  const last = seconds.slice(-AVERAGED_SECONDS);
  const rate = last.reduce((sum, second) => sum + second[key], 0) / (last.length || 1);
  const shown = rate < 10 ? Math.round(rate * 10) / 10 : Math.round(rate);
  return card(null, pill(title, tone), h("span", { class: "figure" }, number(shown), h("span", { class: "faint" }, " a second")));
}

function rulesTile({ rules, callers }) {
  const withCallers = callers > 0 && h("span", { class: "faint" }, ` and ${number(callers)} ${callers === 1 ? "caller" : "callers"}`);
  return card(null, pill("Active rules", "info"), h("span", { class: "figure" }, rules == null ? "…" : number(rules), withCallers));
}

function chart(seconds) {
  const main = document.querySelector("main");
  const [width, height, left, top, bottom] = [main.clientWidth - 70, 256, 48, 10, 228];
  const now = seconds.at(-1)?.at ?? 0;
  const span = Math.min(300, Math.max(60, Math.ceil((now - (seconds[0]?.at ?? now)) / 60) * 60));
  const peak = Math.max(4, ...seconds.flatMap((second) => SERIES.map(([key]) => second[key])));
  const magnitude = 10 ** Math.floor(Math.log10(peak / 4));
  const step = [1, 2, 5, 10].map((n) => n * magnitude).find((step) => 4 * step >= peak);
  const x = (at) => width - ((now - at) / span) * (width - left);
  const y = (count) => bottom - (count / (4 * step)) * (bottom - top);
  const compact = new Intl.NumberFormat("en-US", { notation: "compact" });

  const grid = [0, 1, 2, 3, 4].map((n) => [
    h("line", { x1: left, x2: width, y1: y(n * step), y2: y(n * step) }),
    h("text", { x: left - 8, y: y(n * step) + 4, "text-anchor": "end" }, compact.format(n * step)),
  ]);
  const times = [[span, "start"], [span / 2, "middle"], [0, "end"]].map(([ago, anchor]) =>
    h("text", { x: x(now - ago), y: height - 6, "text-anchor": anchor }, ago ? `${duration(ago)} ago` : "now"));
  const drawn = SERIES.filter(([key]) => seconds.some((second) => second[key] > 0));
  const curves = drawn.map(([key, , tone]) => {
    const points = seconds.map((second) => `${x(second.at)},${y(second[key])}`).join(" ");
    const area = `${x(seconds[0].at)},${bottom} ${points} ${width},${bottom}`;
    return h("g", { class: tone }, h("polygon", { points: area }), h("polyline", { points }));
  });
  const label = "Allowed, denied and degraded calls a second";
  return h("svg", { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, grid, times, curves);
}

function state(name, badge, detail) {
  return h("div", {}, bar(h("span", {}, name), badge), detail && faint(detail));
}

function sources({ sources, problems, conflicts }) {
  if (sources.length === 0) return faint("None. Start the service with --rules or --database-url.");
  const each = sources.map(({ name, age, error }) => {
    const badge = error ? pill("unreadable", "bad") : age == null ? pill("loading", "warn") : pill("current", "good");
    return state(name, badge, [error, age != null && `Last read ${duration(age)} ago`].filter(Boolean).join(" · "));
  });
  return [each, problems.map((problem) => h("p", { class: "error" }, problem)), conflicts.map((conflict) => h("p", { class: "warn" }, conflict))];
}

function buckets(redis) {
  if (!redis) return state("This replica's memory", pill("not shared", "warn"), "With --redis-url, replicas share their buckets.");
  if (redis.up) return state(redis.name, pill("up", "good"), "Every replica gives the same answer.");
  return state(redis.name, pill("failing", "bad"), redis.last_error);
}
