# @package _global_
defaults:
  - standard

request:
  fraction: 0.1
