# Limits for Envoy, nginx, Caddy and Traefik as deploy/ sets them up. Each request has the entries
# path and masked_remote_address and, when their headers are sent, user and device. Every rule that
# matches applies.
domain: edge
rules:
  # What the API can take from all callers together.
  - name: api-total
    match: ["path~(?i)/api([/;].*)?"]
    per: []
    rate: 5000

  # By client address. This holds whatever headers a client sends or makes up.
  - name: address
    match: [masked_remote_address]
    rate: 600
    period: 1m

  # By path. The pattern covers the spellings that web frameworks take for the same page, and
  # `per` leaves the path out, so that they share one bucket.
  - name: login
    match: ["path~(?i)/login([/;.].*)?", masked_remote_address]
    per: [masked_remote_address]
    rate: 5
    period: 15m

  # By user. The low limit is the base, so leaving the header out gains nothing.
  - name: api-anonymous
    match: ["path~(?i)/api([/;].*)?", masked_remote_address]
    per: [masked_remote_address]
    rate: 60
    period: 1h
  - name: api-user
    overrides: api-anonymous
    match: [user]
    per: [user]
    rate: 1000

  # By device.
  - name: device
    match: [device]
    rate: 100
    period: 10m

# `rategate rules validate` runs these; see docs/trying-rules.md.
tests:
  - name: the sixth login is denied, however it is spelled
    call: [path=/login, masked_remote_address=192.0.2.1/32]
    rules: [address, login]
    allowed: 5
    denied_by: login
    then:
      - {call: [path=/LOGIN;x, masked_remote_address=192.0.2.1/32], denied_by: login}
      - {after: 3m, allowed: 1, denied_by: login}
      - {call: [path=/login, masked_remote_address=192.0.2.2/32], allowed: 5}
  - name: a caller without a user gets the low limit
    call: [path=/api/orders, masked_remote_address=192.0.2.1/32]
    allowed: 60
    denied_by: api-anonymous
  - name: a user gets more, but no more than the address may send
    call: [path=/api/orders, masked_remote_address=192.0.2.1/32, user=ann]
    rules: [api-total, address, api-user]
    allowed: 600
    denied_by: address
  - name: a device is limited on every page
    call: [path=/, masked_remote_address=192.0.2.1/32, device=phone]
    allowed: 100
    denied_by: device
