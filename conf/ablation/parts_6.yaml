# @package _global_
# Pandey and Lazebnik, Table 1: the DPM alone, with 6 parts.
task:
  parts: 6
  baselines: []
