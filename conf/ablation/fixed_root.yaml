# @package _global_
# Pandey and Lazebnik, section 3.1: the DPM alone, with a root that cannot move. Compare with parts_8.
task:
  fixed_root: true
  baselines: []
