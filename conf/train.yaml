defaults:
  - common
  - _self_
  - task: scene
  - dataset: demo
  - features: hog
  - recipe: default
  - optional variant: ${task}_${recipe}
  - ablation: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

cache_dir: ${oc.env:DPM_CACHE,${oc.env:XDG_CACHE_HOME,'~/.cache'}/dpm_torch}  # pyramids and the demo set

trainer:
  devices: 1
  num_nodes: 1

hydra:
  help:
    app_name: dpm-train
    header: |-
      Train a model, then score it.
        task=scene     names a photo's class, from examples.
        task=localize  finds objects' boxes, from image labels alone.
        task=shape     finds objects' masks, from boxes alone.
        task=detect    finds objects in new photos, from boxes.
