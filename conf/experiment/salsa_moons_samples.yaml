# @package _global_
defaults:
  - salsa_moons

request:
  fraction: 0.1
settings:
  salsa:
    preset: [moons_samples, samples]
