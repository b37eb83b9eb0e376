# Adversarial training with one step of N-FGSM. Validation and test still use 20 steps of PGD.
model:
  class_path: AdversarialTraining
  init_args:
    attack:
      class_path: NFGSM
      init_args:
        eps: 8/255
