# Long-tailed Fashion-MNIST at ratio 100. Each seed also draws its own order of the classes.
data:
  class_path: LongTailedDataModule
  init_args:
    source: {class_path: FashionMNIST, init_args: {root: data}}
    imbalance_ratio: 100
    max_per_class: 5000
    augmentation: false
    batch_size: 512
    eval_batch_size: 2000
seeded_data_arguments: [class_order]
trainer: {max_epochs: 12, limit_val_batches: 0}
shared:
  model: mlp
  model_options: {hidden: [128]}
  scheduler: {class_path: CosineDecay}
methods:
  ERM:
    class_path: ERM
    candidates: &rates [{learning_rate: 0.003}, {learning_rate: 0.006}, {learning_rate: 0.012}, {learning_rate: 0.024}]
  Balanced Softmax:
    model: configs/method/balanced_softmax.yaml
    candidates: *rates
  class-balanced loss:
    model: configs/method/class_balanced.yaml
    candidates: *rates
  LDAM-DRW:
    model: configs/method/ldam_drw.yaml
    candidates: *rates
  GML:
    model: configs/method/gml.yaml
    candidates: *rates
  CAR:
    class_path: CAR
    candidates:
      - {learning_rate: 0.006}
      - {learning_rate: 0.012}
      - {learning_rate: 0.006, weight: 2.0, frequency_offset: 0.01}
      - {learning_rate: 0.012, weight: 1.0, frequency_offset: 0.01}
  CAR, worst-class norm:
    model: configs/method/car_worst_class.yaml
    candidates:
      - {learning_rate: 0.006, weight: 0.25}
      - {learning_rate: 0.012, weight: 0.25}
      - {learning_rate: 0.006, weight: 0.5}
      - {learning_rate: 0.006, weight: 1.5, ema_decay: 0.9}
baseline: Balanced Softmax
select: [balanced_accuracy, worst_class_accuracy]
metrics: [balanced_accuracy, worst_class_accuracy]
seeds: 6
tuning_seeds: 3
output_dir: runs/long_tail_fashion_mnist
