# Detectors from boxes (Felzenszwalb, Girshick, McAllester and Ramanan 2010).
name: detect

components: 3  # for each class, started from groups of boxes of like aspect
mirrored: null  # true: each component has a mirrored twin; null: only in classes that are their own mirror image
parts: 8
part_size: 6  # cells along each side, at twice the root's resolution
cell_size: 8  # pixels of a root's cell on the finest level; a root is about 60 pixels across
radius: 4  # cells that a part may move along each axis
padding: 10  # cells that a filter may reach beyond the photo
levels_per_octave:
  detection: 10
  relabelling: 5
  mining: 4
stretches: [1.0]  # each scale is searched with windows this many times as wide; several make the aspect latent
resolution: null  # larger photos are searched as if their long side had this many pixels; null: as the boxes need
min_overlap: 0.7  # the IoU that a positive's root keeps with its box
predict_boxes: true  # move a detection's sides by where its parts lie
threshold: null  # the score above which the model reports detections; null: from each class's positives

negative_photos: null  # the most that are mined; null: all
negative_overlap: 0.3  # a window is a negative while its IoU with every box of the class is below this
mine_positives: false  # true: two in three mined photos show a class, which teaches where its objects end
rounds:  # Each round relabels the positives and mines this many photos, going on where the last one stopped.
  warped: []  # roots on warped boxes; whitening has already given them a start
  grouped: [60, 100, 100]  # roots that move, each box staying with its aspect group
  roots: [100, 100]  # boxes choose their component
  parts: [60, 60, 80, 100, 150, 250, 400, 1200]

svm:  # as in scene.yaml
  cost: 0.003
  positive_weight: 2  # a box stands for its mirror image too
  deformation_regularisation: 10
  smoothing: 0.3
  cache_size: 8000
  windows_per_image: 6
  solves_per_round: 8
  tolerance: 0.02
