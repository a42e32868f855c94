# @package _global_
# Training on a deployment, with snapshots, so that an unavailable client can be forgotten.
defaults:
  - override /engine: superlink

train:
  snapshot: true
  quorum: 1.0
