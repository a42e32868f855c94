# @package _global_
defaults:
  - standard
  - override /partition: dirichlet

partition:
  concentration: 1.0
request:
  classes: [7]
