defaults:
  - train
  - _self_

model: null  # a file, a bundled name or a [list,of,detectors]; null: the newest run below runs/, or else the bundled one
resolution: null  # search larger photos as if their long side had this many pixels; null: the model's own, or 800 x 600 in all
exhaustive: false  # true scores every window exactly, where a cheap screen would otherwise choose among them

hydra:
  help:
    app_name: dpm-evaluate
    header: Score a model on a data set, and print the paper's tables. The model keeps its own settings.
