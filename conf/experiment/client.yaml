# @package _global_
defaults:
  - standard
  - override /partition: dirichlet

partition:
  concentration: 0.3
request:
  clients: ["0"]  # simulated clients are numbered by decreasing size
