# Three 8 GB Tesla P4, as Strata's users lay out Qwen3.8-Flash-Next. With no model named it runs the default
# one. For the real thing (76 GB), name the first of its two shards:
#
#   strata-jax generate --config p4x3.yaml --model PATH/TO/MODEL-00001-of-00002.gguf \
#       --mtp hf://unsloth/Qwen3.8-Flash-Next-GGUF/MTP/mtp-Qwen3.8-Flash-Next-shared-Q4_K_M.gguf
platform: gpu
devices: 3
cards: p4 # what `plan` assumes on a machine with no GPU
split: 19,37
split_of: 48
kv: int8
spec: 2
pipeline: true
