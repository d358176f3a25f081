# @package _global_
# Pandey and Lazebnik, Table 1: the DPM alone, with 10 parts.
task:
  parts: 10
  baselines: []
