# CAR on Fashion-MNIST with a long tail of ratio 100. Watch worst_class_accuracy; --model.weight 0 is ERM.
model:
  class_path: CAR
  init_args:
    model: mlp
    model_options: {hidden: [128]}
    scheduler: {class_path: CosineDecay}
    learning_rate: 0.002
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: FashionMNIST
      init_args:
        root: data
    imbalance_ratio: 100
    max_per_class: 5000
    batch_size: 128
    augmentation: false
    eval_batch_size: 1000
trainer:
  max_epochs: 15
