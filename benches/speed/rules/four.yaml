domain: four
rules:
  - {name: user, match: [user], rate: 100, period: 1d, burst: 100000}
  - {name: device, match: [device], rate: 100, period: 1d, burst: 100000}
  - {name: tenant, match: [tenant], rate: 100000, period: 1d, algorithm: fixed_window}
  - {name: session, match: [session], rate: 100000, period: 1d, algorithm: sliding_window}
