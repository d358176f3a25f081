# @package _global_
# Pandey and Lazebnik, Table 1: the DPM alone, with 2 parts.
task:
  parts: 2
  baselines: []
