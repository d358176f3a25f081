# @package _global_
# Pandey and Lazebnik, Table 1: the DPM alone, with 4 parts.
task:
  parts: 4
  baselines: []
