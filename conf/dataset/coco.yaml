# Your own boxes: COCO JSON files below the root, or the one at dataset.annotations.
defaults:
  - folder
  - _self_

name: coco
