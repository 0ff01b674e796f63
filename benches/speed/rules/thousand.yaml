# Earns no token within a flood.
domain: thousand
rules:
  - {name: user, match: [user], rate: 1000, period: 1d}
