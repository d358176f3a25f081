# @package _global_
defaults:
  - dinov2_scene
