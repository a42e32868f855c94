# @package _global_
# A client whose images are rotated withdraws.
# Generate its data with: python -m benchmarks.federations data scanner
defaults:
  - override /data: files

data:
  path: ${data.root}/federations/scanner
  test: ${data.path}/test.npz
request:
  clients: [odd]
