# @package _global_
# Pandey and Lazebnik, section 3.1: the DPM alone, with one component. Compare with parts_8.
task:
  components: 1
  baselines: []
