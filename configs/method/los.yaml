# LOS: the last tenth of training retrains the head on nearly uniform labels.
model:
  class_path: LOS
  init_args:
    smoothing: 0.98
    head_fraction: 0.1
