# @package _global_
# Shared settings of the four standard scenarios. The other 40,000 images are non-members.
defaults:
  - override /data: fashion_mnist
  - override /model: cnn

data:
  limit: 20000
