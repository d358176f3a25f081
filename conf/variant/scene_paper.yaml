# @package _global_
# The method as published: without mirrored photos, scale bands or smoothing, and with voc-release5's regulariser.
task:
  mirror_photos: false
  scale_bands: 1
  svm:
    smoothing: 0
    deformation_regularisation: 10
