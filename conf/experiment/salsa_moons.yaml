# @package _global_
defaults:
  - salsa
  - override /data: moons

train:
  rounds: 50
  lr: 0.01
audit:
  studies: [boundaries]
