# AT-BSL: adversarial training with Balanced Softmax.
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
