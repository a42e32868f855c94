# @package _global_
# A small network memorizes 2,000 images, and one of four clients withdraws. It trains in about a
# second, so that an audit with 64 shadow models takes minutes.
defaults:
  - override /data: fashion_mnist
  - override /model: mlp

data:
  limit: 2000
model:
  hidden: [64]
partition:
  clients: 4
train:
  rounds: 30
  lr: 0.1
request:
  clients: ["0"]
