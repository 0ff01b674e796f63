// Express middleware that asks rategate about each request. It needs Node.js 26 and no packages.

import { randomUUID } from "node:crypto";
import { Agent, type IncomingMessage, request } from "node:http";
import { finished } from "node:stream";
import { json } from "node:stream/consumers";
import type { Request, RequestHandler, Response } from "express";

export interface Call {
  route: string;
  key: string;
  domain?: string;
  attributes?: Record<string, string>;
  cost?: number;
  /** Estimates by unit. The handler gives the true costs to `reportCost`. */
  costs?: Record<string, number>;
}

export interface Options {
  /** rategate's --http-addr. */
  address?: string;
  timeoutMs?: number;
  /** While rategate is away: allow, or else answer 503. */
  failOpen?: boolean;
}

interface Answer {
  /** For our own client: 200, 429, 403, 400, or 503 if rategate is away. */
  status: number;
  headers?: Record<string, string>;
  hold?: string;
  error?: string;
}

// A client must not be able to make a call so large that it times out, and so is allowed.
const MAX_CALL_BYTES = 64 * 1024;
const SETTLE_TIMEOUT_MS = 5000;

// With no limit on connections, a burst does not spend its deadline in a queue.
// Idle ones are closed before rategate would close them.
const agent = new Agent({ keepAlive: true, maxFreeSockets: 1024, timeout: 60_000 });
const trueCosts = new WeakMap<Response, Record<string, number>>();
let quietUntil = 0;

/** States the request's true cost so far in one unit, as a whole number. The last one stated is settled. */
export function reportCost(res: Response, unit: string, cost: number): void {
  trueCosts.set(res, { ...trueCosts.get(res), [unit]: cost });
}

export function rateLimit(
  describe: (req: Request) => Call,
  { address = "127.0.0.1:8080", timeoutMs = 100, failOpen = true }: Options = {},
): RequestHandler {
  const checkUrl = new URL(`http://${address}/v1/check`);
  const settleUrl = new URL(`http://${address}/v1/settle`);

  return async (req, res, next) => {
    const call = describe(req);
    const units = Object.keys(call.costs ?? {});
    const ownHold = units.length > 0 ? randomUUID() : undefined;
    const answer = await post(checkUrl, { ...call, hold: ownHold }, timeoutMs);
    const { status, hold = ownHold } = answer;
    res.set(answer.headers ?? {});

    const settle = (costs: Record<string, number> = {}) =>
      void post(settleUrl, { ...call, hold, costs }, SETTLE_TIMEOUT_MS);

    if (status === 200 || (status === 503 && failOpen)) {
      // This fires once, also if the client has gone already. Express ends a response that throws.
      if (hold) {
        finished(res, () => {
          settle(trueCosts.get(res));
        });
      }
      next();
    } else {
      res.status(status).type("text").send(`${answer.error ?? "rate limited"}\n`);
      // A call that timed out may still have been charged.
      if (hold && status === 503) settle(Object.fromEntries(units.map((unit) => [unit, 0])));
    }
  };
}

async function post(url: URL, call: object, timeoutMs: number): Promise<Answer> {
  const isCheck = url.pathname === "/v1/check";
  // rategate refuses half of a surrogate pair.
  const body = JSON.stringify(call, (_, value: unknown) =>
    typeof value === "string" ? value.toWellFormed() : value,
  );
  if (isCheck && Buffer.byteLength(body) > MAX_CALL_BYTES) {
    return { status: 400, error: "too large to check against the rate limit" };
  }
  const outgoing = request(url, { method: "POST", agent });
  // The deadline passes in steps, so that a busy event loop is not taken for an outage.
  let steps = 20;
  const timer = setInterval(() => {
    if (--steps === 0) outgoing.destroy(new Error("timed out"));
  }, timeoutMs / steps);
  try {
    const response = await new Promise<IncomingMessage>((resolve, reject) => {
      outgoing.on("response", resolve).on("error", reject).end(body);
    });
    const status = response.statusCode ?? 0;
    if (status === 200 || (isCheck && [429, 403, 400, 413].includes(status))) {
      return { ...((await json(response)) as object), status: status === 413 ? 400 : status };
    }
    response.destroy();
    warn(url, `status ${String(status)}`);
  } catch (error) {
    warn(url, String(error));
  } finally {
    clearInterval(timer);
  }
  return { status: 503, error: "the rate limiter is away" };
}

function warn(url: URL, cause: string): void {
  if (performance.now() < quietUntil) return;
  quietUntil = performance.now() + 1000;
  console.warn(`rategate: ${url.pathname} failed: ${cause}`);
}
