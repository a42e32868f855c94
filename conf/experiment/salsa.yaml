# @package _global_
# Shared settings of the SALSA paper's experiments: one client, so that a round is an epoch.
partition:
  clients: 1
train:
  marks: 0  # no watermarks, as in the paper
methods: [salsa]
audit:
  relapse_rounds: 0
