// The app that tests/service/middleware.rs steers, as its opening describes.

import { buffer } from "node:stream/consumers";
import express, { type Request } from "express";
import { type Call, rateLimit, reportCost } from "./middleware.ts";

const [port, address, timeoutMs, whenAway] = process.argv.slice(2);

function describe(req: Request): Call {
  // The byte FF stands for what cannot be UTF-8 in a JavaScript string.
  const key = (req.get("x-api-key") ?? "").replaceAll("\xff", "\ud800");
  const attributes = { copies: key.repeat(Number(req.get("copies") ?? 1)) };
  const stall = Number(req.get("stall") ?? 0);
  if (stall) setImmediate(() => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, stall));
  return { ...(JSON.parse(req.get("call") ?? "") as Call), key, attributes };
}

express()
  .use(rateLimit(describe, { address, timeoutMs: Number(timeoutMs), failOpen: whenAway === "allow" }))
  .post("/:action", async (req, res) => {
    const { action } = req.params;
    if (action !== "silent") reportCost(res, "tokens", 7);
    if (action === "throw") throw new Error("thrown");
    if (action === "stream") res.write("first");
    else if (action !== "hang") res.end(await buffer(req));
  })
  .listen(Number(port), "127.0.0.1");
