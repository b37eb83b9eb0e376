# DP-SGD with adaptive clipping and no floor, under which the bound can collapse.
model:
  class_path: DPSGD
  init_args:
    target_epsilon: 4.0
    clipping:
      class_path: BoundedAdaptiveClipping
      init_args: {lower_bound: 0.0}
