# DINOv2's small vision transformer with registers, from timm. conf/pretrained adapts each task to it.
name: dinov2
tokens: 768  # a photo is resized so that the network gives about this many; time grows a little faster
channels: 48  # that the fitted projection keeps
