# Two device orders, each with the pipeline and expert swaps on and off. Name the model with --model.
title: Device order, pipeline and expert swaps on two stages
config: 4080sx2.yaml
keys:
  expert_cache: 8000  # a count gives as many slots, whichever card comes first
  repack: 0  # `auto` would make its copies beside the timed requests
arms:
  01-plain: {devices: [0, 1], pipeline: false, adapt: off}
  01-pipeline: {devices: [0, 1], adapt: off}
  01-async: {devices: [0, 1], pipeline: false, adapt: async}
  01-both: {devices: [0, 1], adapt: async}
  10-plain: {devices: [1, 0], pipeline: false, adapt: off}
  10-pipeline: {devices: [1, 0], adapt: off}
  10-async: {devices: [1, 0], pipeline: false, adapt: async}
  10-both: {devices: [1, 0], adapt: async}
workloads: [code]
lengths: [512, 4096]
max_tokens: 256
repetitions: 6

scaled:
  keys: {platform: cpu, context: 1024, prefill_chunk: 128, expert_cache: 384, repack: 0}
  workloads: [copy_edit]
  lengths: [128]
  max_tokens: 32
  repetitions: 3
