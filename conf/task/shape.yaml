# Masks from boxes (Monroy and Ommer 2012). A detector is trained first, with the settings of detect.yaml.
defaults:
  - detect
  - _self_

name: shape
detector: null  # a trained detector's file, to add masks to; null trains one

grouping:
  method: mean_shift  # section 3.2; best_segments and segment_windows are the paper's ablations
  groups: 8  # the most in a box, so a bag has at most 255 members
  best_segments: 1  # how many that method joins

matching:  # With several values of prototypes or beta, cross-validation chooses for each class.
  kernel: squared_norm  # norm is equation 3 as printed, and dot_product is equation 15
  prototypes: [10]  # the most for a root
  part_prototypes: 7
  beta: [1.1]
  start: masks  # prototypes and first members come from the refined masks; random: from the bags' members
  cost: 0.03
  rounds: 3

bag_photos: 600  # are searched for negative bags, besides those with the positive ones
bags: 600  # the most positive bags of a class, and the most negative ones

rescoring:
  shortlist: -0.9  # the windows that the DPM scores above this get a new score
  blend: 0.5  # the masked filters' share of it, times the share of the photos searched for bags; the rest is the DPM's
  support: 0.7  # the weight of a further term: how well the box of some segment fits the window

refine: true  # false: a pixel mask is just the chosen groups
