# @package _global_
# The method as published. conf/variant/<task>_paper.yaml has the settings.
