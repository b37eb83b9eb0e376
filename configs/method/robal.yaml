# RoBal, with its values for CIFAR-10-LT.
model:
  class_path: RoBal
  init_args:
    attack:
      class_path: PGD
      init_args:
        eps: 8/255
        steps: 10
    margin: 0.1
    margin_scale: 0.3
    prior_scale: 1.5
    prediction_prior_scale: 0.0
