# INRIA Horses (Jurie and Ferrari): 50 photos with horses and 50 without train, and 240 test.
defaults:
  - folder
  - _self_

name: inria_horses
root: ${oc.env:DPM_DATA,data}/inria_horses
