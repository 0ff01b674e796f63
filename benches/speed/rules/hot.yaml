# Holds enough for one key to take all the calls.
domain: hot
rules:
  - {name: user, match: [user], rate: 1000000, period: 1h, burst: 10000000000}
