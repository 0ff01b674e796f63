domain: callers
rules:
  - {name: each-key, match: [key], rate: 100, period: 1d, burst: 100000}
  - {name: each-address, match: [address], rate: 100, period: 1d, burst: 100000}
  - {name: suspended, match: [plan=suspended], rate: 0}
