# @package _global_
defaults:
  - salsa
  - override /data: blobs

train:
  rounds: 75
  lr: 0.01
audit:
  studies: [boundaries]
