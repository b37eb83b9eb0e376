# AT-BSL in which examples that the network gets hopelessly wrong count less: this library's variant.
model:
  class_path: AdversarialTraining
  init_args:
    attack:
      class_path: PGD
      init_args:
        eps: 8/255
        steps: 10
    criterion:
      class_path: BalancedSoftmaxLoss
      init_args: {discount: 0.5, prior_scale: 1.1}
