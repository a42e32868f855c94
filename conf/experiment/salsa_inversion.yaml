# @package _global_
# The paper attacks a face model through a StyleGAN. This uses a small prior on Fashion-MNIST.
defaults:
  - class

methods: [salsa, shrink_relearn, auto]
audit:
  relapse_rounds: 0
  studies: [inversion]
