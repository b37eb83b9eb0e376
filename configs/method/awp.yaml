# Adversarial training with AWP. Every adversarial method takes `weight_perturbation`.
model:
  class_path: AdversarialTraining
  init_args:
    attack:
      class_path: PGD
      init_args:
        eps: 8/255
        steps: 10
    weight_perturbation: 0.01
