# @package _global_
# The method as published: from whole images, with one aspect a model, and each pose on its own.
task:
  start: whole_images
  refinements: 3
  edge_energy: 0.999
  mirrored: false
  levels_per_octave:
    detection: 16
    relabelling: 5
    mining: 3
  stretches: [1.0]
  resolution: 500
  min_overlap: 0.4
  predict_boxes: false
  negative_photos: 200
  rounds:
    warped: [40]
    roots: [60, 60]
    parts: [40, 60, 200]
  svm:
    smoothing: 0
