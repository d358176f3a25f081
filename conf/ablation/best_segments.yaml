# @package _global_
# Monroy and Ommer, Figure 6 left: a box's one mask is the union of its task.grouping.best_segments best segments.
task:
  grouping:
    method: best_segments
