# Clipping rules for logistic regression at ε = 1 on Dutch. The tuning and the encoders are not covered by ε.
data:
  class_path: DemographicDataModule
  init_args:
    source: {class_path: Dutch, init_args: {root: data/dutch}}
    batch_size: 2000
    eval_batch_size: 8000
trainer:
  max_epochs: 10
  limit_val_batches: 0
  callbacks: [{class_path: ParityEvaluation}]
shared:
  model: linear
  target_epsilon: 1.0
  optimizer: {class_path: torch.optim.SGD}
  scheduler: {class_path: CosineDecay}
methods:
  unbounded:
    class_path: DPSGD
    init_args:
      clipping: {class_path: BoundedAdaptiveClipping, init_args: {lower_bound: 0.0}}
    candidates: &rates
      - {optimizer: {init_args: {lr: 48.0}}}
      - {optimizer: {init_args: {lr: 128.0}}}
      - {optimizer: {init_args: {lr: 384.0}}}
      - {optimizer: {init_args: {lr: 1024.0}}}
  AUTO:
    class_path: DPSGD
    init_args:
      clipping: {class_path: AutomaticClipping}
    candidates: *rates
  constant:
    class_path: DPSGD
    init_args:
      clipping: {class_path: ConstantClipping}
    candidates: &bounds
      - {clipping: {init_args: {bound: 0.5}}, optimizer: {init_args: {lr: 192.0}}}
      - {clipping: {init_args: {bound: 1.5}}, optimizer: {init_args: {lr: 32.0}}}
      - {clipping: {init_args: {bound: 4.0}}, optimizer: {init_args: {lr: 32.0}}}
      - {clipping: {init_args: {bound: 4.0}}, optimizer: {init_args: {lr: 96.0}}}
  floor 0.1:
    class_path: DPSGD
    init_args:
      clipping: {class_path: BoundedAdaptiveClipping, init_args: {lower_bound: 0.1}}
    candidates: *rates
  tuned floor:
    class_path: DPSGD
    init_args:
      clipping: {class_path: BoundedAdaptiveClipping}
    candidates: &floors
      - {clipping: {init_args: {lower_bound: 0.5}}, optimizer: {init_args: {lr: 192.0}}}
      - {clipping: {init_args: {lower_bound: 1.5}}, optimizer: {init_args: {lr: 32.0}}}
      - {clipping: {init_args: {lower_bound: 4.0}}, optimizer: {init_args: {lr: 32.0}}}
      - {clipping: {init_args: {lower_bound: 4.0}}, optimizer: {init_args: {lr: 96.0}}}
select: [balanced_accuracy, worst_class_accuracy]
metrics: [accuracy, worst_class_accuracy, worst_group_accuracy, demographic_parity, equalised_odds, epsilon]
baseline: unbounded
seeds: 5
tuning_seeds: 2
output_dir: runs/privacy_dutch
