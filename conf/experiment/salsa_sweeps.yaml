# @package _global_
defaults:
  - salsa_cifar10
  - override /method: salsa

request:
  classes: [1]
method:
  preset: cifar10_class
audit:
  traces: false
settings:
  salsa:  # one setting at a time
    - alpha_min: [0, 0.3, 0.6, 0.9]
    - alpha_max: [0.25, 0.5, 0.75, 1]
    - slope: [0, 0.03, 0.3, 1]
    - shift: [0, 0.3, 3, 10]
    - gamma: [0, 1, 3, 10]
