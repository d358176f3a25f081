# Your own boxes: an XML file for each photo, beside it or in any other folder.
defaults:
  - folder
  - _self_

name: voc
