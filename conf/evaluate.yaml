defaults:
  - train
  - _self_

model: null  # null: the newest run of this task and data set below runs/

hydra:
  help:
    app_name: dpm-evaluate
    header: Score a model on a data set's test photos, and print the paper's tables. The model keeps its own settings.
