# @package _global_
defaults:
  - salsa_tiny_imagenet_class

audit:
  studies: [gradcam]
