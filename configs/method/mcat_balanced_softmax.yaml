# MCAT with Balanced Softmax in place of cross-entropy.
model:
  class_path: MCAT
  init_args:
    attack:
      class_path: PGD
      init_args:
        eps: 8/255
        steps: 10
    manifold_weight: 0.1
    geometry_weight: 0.003
    criterion:
      class_path: BalancedSoftmaxLoss
