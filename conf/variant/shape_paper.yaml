# @package _global_
# Monroy and Ommer as published, on the detector of detect_paper.yaml.
defaults:
  - detect_paper
  - _self_

task:
  matching:
    kernel: norm
    prototypes: [10, 20, 40]
    start: random
  bag_photos: 1000000
  bags: 2000
  rescoring:
    blend: 1.0
    support: 0
  refine: false
