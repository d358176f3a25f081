# ResNet-18, trained on ImageNet, from timm. dinov2.yaml explains the settings.
defaults:
  - dinov2
  - _self_

name: resnet
