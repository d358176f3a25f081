defaults:
  - common
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model: null  # person, car, horse or bicycle; a .safetensors or voc-release5 .mat file; or a [list,of,detectors]
images: null  # a photo, or a folder that is searched to any depth
threshold: null  # keep scores above this; null: a detector's own, and every label of a scene model
resolution: null  # search larger photos as if their long side had this many pixels; null: the model's own, or 800 x 600 in all
draw: 200  # save this many of the photos, the first ones, with their results drawn
exhaustive: false  # true scores every window exactly, where a cheap screen would otherwise choose among them

hydra:
  help:
    app_name: dpm-predict
    header: Label photos. A scene model writes predictions.csv, and a detector writes annotations.json.
    template: |
      ${hydra.help.header}

      $CONFIG
