# @package _global_
defaults:
  - standard

data:
  backdoor:
    client: "0"
request:
  clients: ["0"]
