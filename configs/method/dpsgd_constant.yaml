# DP-SGD with a constant clip bound.
model:
  class_path: DPSGD
  init_args:
    target_epsilon: 4.0
    clipping:
      class_path: ConstantClipping
      init_args: {bound: 1.0}
