# Limits for llm.yaml. Requests without a user share one bucket under each rule.
domain: llm
rules:
  - {name: requests, match: [], per: [user], rate: 60, period: 1m}
  - {name: tokens,   match: [], per: [user], rate: 1000000, period: 1d, algorithm: fixed_window, unit: tokens}
  - {name: streams,  match: [], per: [user], rate: 3, period: 10m, algorithm: concurrency}
tests:
  - name: a fourth stream is denied
    call: [user=ann]
    rules: [requests, tokens, streams]
    allowed: 3
    denied_by: streams
  - name: each user has a million tokens
    call: [user=ann]
    costs: {tokens: 500000}
    allowed: 2
    denied_by: tokens
    then:
      - {call: [user=bob], costs: {tokens: 1000000}, allowed: 1}
