# @package _global_
# Pandey and Lazebnik, Table 1: the DPM alone, with 0 parts.
task:
  parts: 0
  baselines: []
