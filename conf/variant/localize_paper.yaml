# @package _global_
# The method as published: from whole images, with one aspect a model, and each pose on its own.
task:
  start: whole_images
  refinements: 3
  edge_energy: 0.999
  mirrored: false
  padding: 0  # a root that may leave the photo learns the photo's corners
  levels_per_octave:
    detection: 16
    relabelling: 8
    mining: 3
  stretches: [1.0]
  resolution: 500
  min_overlap: 0.4
  predict_boxes: false
  negative_photos: 200
  rounds:
    warped: [40]
    roots: [40, 40, 40, 40]
    parts: [30, 30, 40, 200]
  svm:
    cost: 0.002
    smoothing: 0
    windows_per_image: 6
