# @package _global_
defaults:
  - salsa_cifar10

request:
  classes: [1]
settings:
  salsa:
    preset: [cifar10_class, class]
