# As bench.yaml, for route/key calls.
rules:
  - {name: orders, match: [route=orders, key], rate: 100, period: 1d, burst: 100000}
