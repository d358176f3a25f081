# 15-Scene (Lazebnik, Schmid and Ponce 2006), as train/<class>/ and test/<class>/.
defaults:
  - folder
  - _self_

name: scene15
root: ${oc.env:DPM_DATA,data}/scene15
