# Penn-Fudan Pedestrians (Wang et al.): half of the photos train, and half test.
defaults:
  - folder
  - _self_

name: pennfudan
root: ${oc.env:DPM_DATA,data}/PennFudanPed
