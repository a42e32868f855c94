# @package _global_
defaults:
  - salsa_blobs

request:
  fraction: 0.1
settings:
  salsa:
    preset: [blobs_samples, samples]
