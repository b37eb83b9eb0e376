# TAET: clean training, then adversarial training that equalises the classes' losses.
model:
  class_path: TAET
  init_args:
    attack:
      class_path: PGD
      init_args:
        eps: 8/255
        steps: 10
    clean_fraction: 0.4
