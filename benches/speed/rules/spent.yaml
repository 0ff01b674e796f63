domain: spent
rules:
  - {name: user, match: [user], rate: 1, period: 1d}
