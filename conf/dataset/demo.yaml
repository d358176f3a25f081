# Synthetic line drawings of four scenes. Needs no download.
defaults:
  - folder
  - _self_

name: demo
