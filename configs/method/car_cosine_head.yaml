# CAR with Balanced Softmax and a cosine head that starts from the class means, for a pretrained network.
model:
  class_path: CAR
  init_args:
    cosine_head: true
    criterion:
      class_path: BalancedSoftmaxLoss
