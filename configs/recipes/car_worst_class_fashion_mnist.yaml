# The worst-class norm over Balanced Softmax: the winner of configs/studies/long_tail_fashion_mnist.yaml.
model:
  class_path: CAR
  init_args:
    model: mlp
    model_options: {hidden: [128], mean: 0.286, std: 0.353}
    optimizer: {class_path: torch.optim.AdamW, init_args: {weight_decay: 1.0}}
    scheduler: {class_path: CosineDecay}
    learning_rate: 0.004
    criterion: {class_path: BalancedSoftmaxLoss}
    norm: worst_class
    weight: 0.25
    frequency_offset: 1.0
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: FashionMNIST
      init_args:
        root: data
    imbalance_ratio: 100
    max_per_class: 5000
    batch_size: 512
    augmentation: false
    eval_batch_size: 1000
trainer:
  max_epochs: 15
