# @package _global_
defaults:
  - salsa_svhn

request:
  classes: [4]
settings:
  salsa:
    preset: [svhn_class, class]
