# ETHZ Shape Classes (Ferrari et al.): half of each class's photos train, and half test. The paper has splits=5.
defaults:
  - folder
  - _self_

name: ethz
root: ${oc.env:DPM_DATA,data}/ethz_shape
