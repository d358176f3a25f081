# @package _global_
# The method as published. conf/paper has each task's settings.
defaults:
  - /paper: ${task}
