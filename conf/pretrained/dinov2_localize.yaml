# @package _global_
# As in dinov2_detect.yaml. The first boxes come from class maps, so task.discovery has no effect.
task:
  parts: 4
  part_size: 4
  cell_size: 12
  radius: 2
  padding: 2
  levels_per_octave:
    detection: 4
    relabelling: 4
  stretches: [0.55, 0.75, 1.0, 1.33, 1.8]
  negative_overlap: 0.5  # a piece of an object looks like the object
  mine_positives: true
  rounds:
    roots: [150]
    parts: [150, 300]
