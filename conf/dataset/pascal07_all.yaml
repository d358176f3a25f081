# 42 pairs of a class and a pose in PASCAL VOC 2007, reconstructed from Deselaers, Alexe and Ferrari 2010.
defaults:
  - folder
  - _self_

name: pascal07_all
root: ${oc.env:DPM_DATA,data}/VOCdevkit/VOC2007
