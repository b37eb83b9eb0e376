# DP-SGD with bounded adaptive clipping. Set your own budget.
model:
  class_path: DPSGD
  init_args:
    target_epsilon: 4.0
    clipping:
      class_path: BoundedAdaptiveClipping
      init_args: {lower_bound: 0.1}
