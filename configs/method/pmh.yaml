# PMH, with the covariance of a lighting shift estimated before training.
model:
  class_path: PMH
  init_args:
    weight: 0.3
    covariance:
      class_path: AugmentationEstimator
      init_args:
        max_samples: 4096
        transforms:
          - class_path: LightingShift
