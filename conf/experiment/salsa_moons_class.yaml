# @package _global_
defaults:
  - salsa_moons

request:
  classes: [2]
settings:
  salsa:
    preset: [moons_class, class]
