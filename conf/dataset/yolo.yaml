# Your own boxes: a text file for each photo, beside it or in labels/, and a list of class names.
defaults:
  - folder
  - _self_

name: yolo
