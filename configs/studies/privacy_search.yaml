# For `lightning-robust search`: the learning rate on Skewed MNIST, tuned privately. Each run has ε = 1.
model:
  class_path: DPSGD
  init_args:
    model: mlp
    model_options: {hidden: [48], mean: 0.1307, std: 0.3081}
    target_epsilon: 1.0
    clipping: {class_path: BoundedAdaptiveClipping, init_args: {lower_bound: 0.1}}
    optimizer: {class_path: torch.optim.SGD}
    scheduler: {class_path: CosineDecay}
candidates:
  - {optimizer: {init_args: {lr: 3.0}}}
  - {optimizer: {init_args: {lr: 6.0}}}
  - {optimizer: {init_args: {lr: 12.0}}}
data:
  class_path: LongTailedDataModule
  init_args:
    source: {class_path: MNIST, init_args: {root: data}}
    profile: single
    rare_class: 8
    imbalance_ratio: 10
    augmentation: false
    batch_size: 1500
    eval_batch_size: 2000
trainer: {max_epochs: 8, limit_val_batches: 0}
mean_runs: 3
distribution: geometric
monitor: val/balanced_accuracy
output_dir: runs/privacy_search
