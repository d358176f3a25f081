# @package _global_
# A token sees far more than a HOG cell does, so filters have fewer cells. A linear probe is the one baseline.
features:
  tokens: 256

task:
  components: 1
  parts: 4
  root_size: 4
  part_size: 3
  radius: 2
  levels_per_octave: 4
  mirror_photos: false
  scale_bands: 2
  rounds:
    parts: 2
  svm:
    cost: 0.02
  baselines: [probe]
