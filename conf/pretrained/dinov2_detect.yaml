# @package _global_
# A token sees far more than a HOG cell does, so cells are larger, and levels and rounds fewer.
task:
  parts: 4
  part_size: 4
  cell_size: 12
  radius: 2
  padding: 3
  levels_per_octave:
    detection: 5
    relabelling: 4
    mining: 3
  stretches: [0.6, 1.0, 1.67]  # tokens bear stretching well, and few boxes give only one component
  resolution: 500
  negative_overlap: 0.5  # a piece of an object looks like the object
  mine_positives: true
  rounds:
    grouped: [60, 100]
    roots: [100]
    parts: [60, 100, 200, 500]
  svm:
    cost: 0.006
    cache_size: 4000
