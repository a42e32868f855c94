# @package _global_
defaults:
  - salsa_tiny_imagenet

request:
  classes: [23]
settings:
  salsa:
    preset: [tiny_imagenet_class, class]
