# Scene recognition (Pandey and Lazebnik 2011, section 3).
name: scene

components: 2  # for each class, started from GIST clusters
parts: 8
root_size: 9  # cells along each side
part_size: 6  # cells along each side, at twice the root's resolution
radius: 4  # cells that a part may move along each axis
levels_per_octave: 8
min_overlap: 0.4  # the share of the photo that the root must cover
fixed_root: false  # true: the root is the largest square, in the middle
resolution: 256  # larger photos are shrunk to this many pixels on their short side

mirror_photos: null  # true: also train on each photo's mirror image; null: as the class that the photos show it to be
scale_bands: 3  # each positive photo gives one example in each of this many bands of scales

rounds:  # of relabelling and mining, in each stage
  whole_images: 2
  roots: 1
  parts: 4

svm:
  cost: 0.006  # C: the weight of each negative window's hinge
  positive_weight: 5  # J: a positive photo's hinge weighs J times as much
  deformation_regularisation: 100  # against 1 for the filters
  smoothing: 0.5  # how far neighbouring cells of a filter are expected to agree, from 0 to 1
  cache_size: 1000  # negative vectors kept for each class
  windows_per_image: 1  # the most that a component takes from one negative photo in one round
  solves_per_round: 6  # a round's steps; after each, the classes whose caches are full are solved
  tolerance: 0.02  # the solver's duality gap, as a share of the objective

baselines: [hog, gist_grey, gist, sp]  # the answer fuses the DPM with gist and sp; [] leaves the DPM alone
words: 200  # in the spatial pyramid's vocabulary
