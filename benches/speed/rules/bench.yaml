# Refills so slowly that every bucket stays in the store, and holds so much that none runs out.
domain: bench
rules:
  - {name: user, match: [user], rate: 100, period: 1d, burst: 100000}
