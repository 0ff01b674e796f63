// An app behind the middleware: node app.ts [PORT [RATEGATE_HOST:PORT]]

import { setTimeout } from "node:timers/promises";
import express, { type Request } from "express";
import { rateLimit, reportCost } from "./middleware.ts";

const [port = "3000", address = "127.0.0.1:8080"] = process.argv.slice(2);

// Node.js reads headers as Latin-1, and rules are written in UTF-8.
const key = (req: Request) => Buffer.from(req.get("x-api-key") ?? "", "latin1").toString();
const orders = (req: Request) => ({ route: "orders", key: key(req) });
const chat = (req: Request) => ({ route: "chat", key: key(req), costs: { tokens: 1000 } });

const app = express();

app.get("/orders", rateLimit(orders, { address }), (_req, res) => {
  res.type("text").send("ordered\n");
});

app.get("/chat", rateLimit(chat, { address }), async (_req, res) => {
  res.type("text");
  for (const [index, word] of ["one", "two", "three"].entries()) {
    await setTimeout(100);
    reportCost(res, "tokens", index + 1);
    res.write(`${word}\n`);
  }
  res.end();
});

app.listen(Number(port), "127.0.0.1");
