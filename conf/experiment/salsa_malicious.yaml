# @package _global_
defaults:
  - salsa_cifar10_class

audit:
  studies: [malicious]
