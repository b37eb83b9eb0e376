# MART: adversarial training that stresses misclassified samples.
model:
  class_path: MART
  init_args:
    attack:
      class_path: PGD
      init_args:
        eps: 8/255
        steps: 10
    kl_weight: 5.0
