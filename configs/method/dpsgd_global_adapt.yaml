# DPSGD-Global-Adapt as this library reads it: a quick bound that few gradients exceed.
model:
  class_path: DPSGD
  init_args:
    target_epsilon: 4.0
    clipping:
      class_path: BoundedAdaptiveClipping
      init_args: {lower_bound: 0.0, threshold: 1.0, adaptation_rate: 1.0, target_fraction: 0.1}
