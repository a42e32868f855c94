# @package _global_
defaults:
  - salsa
  - override /data: cifar10
  - override /model: resnet18

train:  # the paper gives the first three; the others are the usual ones
  rounds: 200
  batch_size: 128
  lr: 0.1
  schedule: cosine
  weight_decay: 0.0005
  shift: 4
  flip: true
