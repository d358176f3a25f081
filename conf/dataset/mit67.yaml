# MIT Indoor-67 (Quattoni and Torralba 2009), as Images/<class>/, TrainImages.txt and TestImages.txt.
defaults:
  - folder
  - _self_

name: mit67
root: ${oc.env:DPM_DATA,data}/mit67
