# @package _global_
# One of the four hospitals of the UCI Heart Disease data withdraws. heart.csv has all their patients,
# with the hospital in the column `client`, and 0 or 1 in `label`.
defaults:
  - override /data: files

data:
  path: ${data.root}/heart.csv
request:
  clients: [hungarian]
