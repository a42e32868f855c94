# @package _global_
# The protocol of FedQUIT and PUF (Mora et al.): one of ten clients withdraws. It needs a GPU.
defaults:
  - override /data: cifar10
  - override /model: resnet18
  - override /partition: dirichlet

model:
  norm_groups: 2
partition:
  clients: 10
  concentration: 0.3
train:
  rounds: 200
  batch_size: 32
  lr: 0.1
  schedule: exponential
  decay: 0.998
  momentum: 0
  # As in FedQUIT's published code, which also rotates the images.
  weight_decay: 0.001
  shift: 4
  flip: true
request:
  clients: ["0"]
methods: [auto, fedquit, puf]
