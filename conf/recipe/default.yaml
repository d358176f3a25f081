# @package _global_
# The settings in conf/task, which go beyond the paper.
