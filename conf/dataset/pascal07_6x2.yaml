# The left and right views of six classes of PASCAL VOC 2007 (Deselaers, Alexe and Ferrari 2010).
defaults:
  - folder
  - _self_

name: pascal07_6x2
root: ${oc.env:DPM_DATA,data}/VOCdevkit/VOC2007
