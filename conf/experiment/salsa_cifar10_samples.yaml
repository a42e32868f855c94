# @package _global_
defaults:
  - salsa_cifar10

request:  # 40% of the last half of the classes
  fraction: 0.4
  among: [5, 6, 7, 8, 9]
settings:
  salsa:
    preset: [cifar10_samples, samples]
