# DP-SGD with automatic clipping (AUTO), which has no bound.
model:
  class_path: DPSGD
  init_args:
    target_epsilon: 4.0
    clipping:
      class_path: AutomaticClipping
      init_args: {stability: 0.01}
