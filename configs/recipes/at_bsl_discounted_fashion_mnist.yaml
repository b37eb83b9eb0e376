# AT-BSL with a discount for hopeless examples: the winner of configs/studies/attack_fashion_mnist.yaml.
model:
  class_path: AdversarialTraining
  init_args:
    model: mlp
    model_options: {mean: 0.286, std: 0.353}
    attack: {class_path: PGD, init_args: {eps: 0.1, steps: 3}}
    criterion: {class_path: BalancedSoftmaxLoss, init_args: {discount: 0.55, prior_scale: 1.1}}
    scheduler: {class_path: CosineDecay}
    learning_rate: 0.004
data:
  class_path: LongTailedDataModule
  init_args:
    source: {class_path: FashionMNIST, init_args: {root: data}}
    imbalance_ratio: 50
    max_per_class: 3000
    augmentation: false
    batch_size: 128
    eval_batch_size: 1000
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 5
