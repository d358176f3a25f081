# @package _global_
# Monroy and Ommer, Figure 6 right: the segments are the only windows, and each is its own mask.
task:
  grouping:
    method: segment_windows
