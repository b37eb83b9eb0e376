# TRADES: the clean loss, plus the divergence between clean and adversarial predictions.
model:
  class_path: TRADES
  init_args:
    attack:
      class_path: PGD
      init_args:
        eps: 8/255
        steps: 10
    kl_weight: 6.0
