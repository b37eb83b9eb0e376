# Adversarial training on PGD examples (PGD-AT).
model:
  class_path: AdversarialTraining
  init_args:
    attack:
      class_path: PGD
      init_args:
        eps: 8/255
        steps: 10
