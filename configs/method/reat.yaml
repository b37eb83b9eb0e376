# REAT: Balanced Softmax, plus a term on the features of tail classes.
model:
  class_path: REAT
  init_args:
    attack:
      class_path: PGD
      init_args:
        eps: 8/255
        steps: 10
    tail_weight: 1.0
