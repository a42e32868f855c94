# @package _global_
# A client with a third of the columns missing withdraws.
# Generate its data with: python -m benchmarks.federations data columns
defaults:
  - override /data: files

data:
  path: ${data.root}/federations/columns
  test: ${data.path}/test.csv
request:
  clients: [odd]
