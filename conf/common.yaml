# What all three commands take.
output_dir: null  # null: a new folder below runs/
device: null  # null: the GPU if there is one
seed: 0
compile: auto  # true, false, or auto: when the job is long enough to repay the wait
export: []  # further formats for boxes and masks, besides COCO: any of [voc,yolo,png]

hydra:  # The commands write their own folders, so Hydra leaves no files.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/sweeps
    subdir: .
