# Serial against pipelined decoding, with two controls. Name the model with --model.
title: Serial and pipelined decoding on three stages
config: p4x3.yaml
keys: {repack: 0}  # `auto` would make its copies beside the timed requests
arms:
  serial: {pipeline: false}
  pipelined: {}
  forced-rollback: {guess: wrong}
  no-guess: {guess: never}
workloads: [prose, code, counting, copy_edit]
lengths: [512]
max_tokens: 256
repetitions: 4

scaled:
  keys: {platform: cpu, context: 1024, repack: 0}
  workloads: [prose, counting, copy_edit]
  lengths: [128]
  max_tokens: 48
  repetitions: 3
