# One stage on all cores, reading the mapped file in place.
platform: cpu
devices: 1
