# @package _global_
defaults:
  - dinov2_shape
