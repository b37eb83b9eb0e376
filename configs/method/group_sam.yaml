# SAM for each batch's worst-off group only. Name a fixed one with --model.group.
model:
  class_path: GroupSAM
  init_args:
    rho: 0.05
