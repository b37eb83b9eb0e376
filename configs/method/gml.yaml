# GML: the last tenth of training retrains the head for the geometric mean of class recalls.
model:
  class_path: GML
  init_args:
    head_fraction: 0.1
