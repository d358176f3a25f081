defaults:
  - common
  - _self_
  - task: scene
  - dataset: demo
  - features: hog
  - optional pretrained: ${features}_${task}
  - recipe: default
  - optional variant: ${task}_${recipe}
  - ablation: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

cache_dir: ${oc.env:DPM_CACHE,${oc.env:XDG_CACHE_HOME,'~/.cache'}/dpm_torch}  # features, segments and the demo set
cache_gb: 20  # its size at most

trainer:
  devices: 1  # processes on each node: GPUs, or shares of the CPU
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
      For your own photos: dataset=folder dataset.root=PHOTOS, with one folder a class; or dataset=voc, coco or yolo.
      features=dinov2 is far more accurate than the default, hog, and downloads a network.
    template: |
      ${hydra.help.header}

      Choices, given as group=choice:
        task      scene, localize, shape, detect
        dataset   demo, folder, voc, coco, yolo, scene15, mit67, pascal07, pascal07_6x2, pascal07_all, ethz,
                  inria_horses, pennfudan
        features  hog, resnet, dinov2
        recipe    default, paper

      Settings for the choices on this command line, changed as in task.parts=4:

      $CONFIG
