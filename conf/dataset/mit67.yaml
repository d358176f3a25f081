# @package _global_
# MIT Indoor-67 (Quattoni and Torralba 2009), as Images/<class>/, TrainImages.txt and TestImages.txt.
defaults:
  - folder@dataset
  - _self_

dataset:
  name: mit67
  root: ${oc.env:DPM_DATA,data}/mit67

task:
  svm:
    solves_per_round: 3  # solving 67 classes takes as long as mining 600 photos
