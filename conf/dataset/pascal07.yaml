# PASCAL VOC 2007 (Everingham et al.): trainval and test, with the boxes of 20 classes.
defaults:
  - folder
  - _self_

name: pascal07
root: ${oc.env:DPM_DATA,data}/VOCdevkit/VOC2007
