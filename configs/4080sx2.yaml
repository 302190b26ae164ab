# Two 16 GB RTX 4080 Super.
platform: gpu
devices: 2
cards: 4080s # what `plan` assumes on a machine with no GPU
split: 24
split_of: 48
kv: int8
spec: 4
spec_min_p: 0.5
prefill_chunk: 8192
