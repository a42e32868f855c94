# @package _global_
defaults:
  - salsa_blobs

request:
  subclass: 0  # the smaller part of the first class
settings:
  salsa:
    preset: [blobs_subclass, subclass]
