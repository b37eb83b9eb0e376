# Andrew et al.'s rule: the bound follows the median norm, and gradients are not normalised.
model:
  class_path: DPSGD
  init_args:
    target_epsilon: 4.0
    clipping:
      class_path: BoundedAdaptiveClipping
      init_args: {lower_bound: 0.0, threshold: 1.0, normalize: false}
