# @package _global_
# Twenty people withdraw, each of whom has one mislabelled row.
# Generate its data with: python -m benchmarks.federations data person
defaults:
  - override /data: files

data:
  path: ${data.root}/federations/person
  test: ${data.path}/test.npz
request:
  samples: ${data.path}.csv
