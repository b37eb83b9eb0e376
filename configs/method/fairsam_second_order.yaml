# FairSAM with second-order sample weights, at three more forward passes a step.
model:
  class_path: FairSAM
  init_args:
    rho: 0.05
    sharpness: second_order
