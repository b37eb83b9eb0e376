# PMH along the directions that PGD takes, estimated again each epoch.
model:
  class_path: PMH
  init_args:
    covariance:
      class_path: AttackEstimator
      init_args:
        rank: 32
        attack: {eps: 8/255, steps: 10}
