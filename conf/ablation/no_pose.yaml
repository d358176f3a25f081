# @package _global_
# Pandey and Lazebnik, section 4.2: task=localize with one two-component model for all poses of a class.
task:
  ignore_pose: true
  components: 2
