# @package _global_
# Pandey and Lazebnik, Table 1: the DPM alone, with 8 parts.
task:
  parts: 8
  baselines: []
