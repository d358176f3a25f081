# Boxes from image labels alone (Pandey and Lazebnik 2011, section 4). detect.yaml explains the detector's settings.
name: localize

ignore_pose: false  # true: horse-left, horse-rear, ... are one class
start: discovery  # the first boxes: discovery, or whole_images as in the paper
discovery:
  rounds: 8
  objectness: 3.5  # the weight of the prior, against a template whose scores on the background vary by 1
  aspect: 1.0  # the cost of a window's squared log aspect, measured from that of the class's other photos
  bands: 0.5  # how much of what each row of cells has in common is taken out of a template, from 0 to 1
min_image_overlap: 0.4  # from whole images: the share of the photo that the first roots cover
refinements: 0  # trainings on the last stage's boxes
edge_energy: 0.98  # each stage's boxes are cropped to this share of their edges
instances: 1  # the most boxes of a label in a photo: the best one, then detections and blobs elsewhere
test: null  # whether to score the detectors on the test photos (Table 5); null: in evaluate, but not on pascal07_all

components: 1
mirrored: null  # null: as the photos show; true: <class>-left and <class>-right share a model, and other labels face both ways
parts: 8
part_size: 6
cell_size: 8
radius: 4
padding: 4
levels_per_octave:
  detection: 5
  relabelling: 5
  mining: 2
stretches: [0.75, 1.0, 1.33]
resolution: 400
min_overlap: 0.65
predict_boxes: true
threshold: null

negative_photos: 300
negative_overlap: 0.3
mine_positives: false
rounds:
  warped: []
  grouped: []
  roots: [60]
  parts: [40, 60, 200]

svm:
  cost: 0.003
  positive_weight: 2
  deformation_regularisation: 10
  smoothing: 0.3
  cache_size: 1500
  windows_per_image: 3
  solves_per_round: 4
  tolerance: 0.02
