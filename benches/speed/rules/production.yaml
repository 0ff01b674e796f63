# A limit for each caller and one for all, both above what the load asks. `suites/cases.rs` tells Gubernator the same.
domain: production
rules:
  - {name: user, match: [user], rate: 2000000, period: 1m}
  - {name: all, match: [all], rate: 60000000, period: 1m}
