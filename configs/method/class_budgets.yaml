# Adversarial training in which a class's budget follows its robust training accuracy, by CFA's rule.
model:
  class_path: AdversarialTraining
  init_args:
    class_budgets: adaptive
