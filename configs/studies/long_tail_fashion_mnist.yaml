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
trainer: {max_epochs: 15, limit_val_batches: 0}
shared:
  model: mlp
  model_options: {hidden: [128], mean: 0.286, std: 0.353}
  optimizer: {class_path: torch.optim.AdamW}
  scheduler: {class_path: CosineDecay}
methods:
  ERM:
    class_path: ERM
    candidates: &settings
      - {learning_rate: 0.004}
      - {learning_rate: 0.008}
      - {learning_rate: 0.008, model_options: {dropout: 0.15}}
      - {learning_rate: 0.004, optimizer: &decayed {init_args: {weight_decay: 1.0}}}
  Balanced Softmax:
    model: configs/method/balanced_softmax.yaml
    candidates: *settings
  class-balanced loss:
    model: configs/method/class_balanced.yaml
    candidates: *settings
  LDAM-DRW:
    model: configs/method/ldam_drw.yaml
    candidates:
      - {learning_rate: 0.001}
      - {learning_rate: 0.002}
      - {learning_rate: 0.002, reweight_after: 0.5}
      - {learning_rate: 0.004, reweight_after: 0.5, model_options: {dropout: 0.15}}
  GML:
    model: configs/method/gml.yaml
    candidates:
      - {learning_rate: 0.008}
      - {learning_rate: 0.008, head_learning_rate: 0.05}
      - {learning_rate: 0.008, head_learning_rate: 0.05, head_fraction: 0.4}
      - {learning_rate: 0.004, head_learning_rate: 0.02, head_fraction: 0.7}
  CAR:
    class_path: CAR
    candidates:
      - {learning_rate: 0.008}
      - {learning_rate: 0.004, optimizer: *decayed}
      - {learning_rate: 0.004, optimizer: *decayed, weight: 2.0}
      - {learning_rate: 0.004, optimizer: *decayed, weight: 2.0, frequency_offset: 0.05}
  CAR + Balanced Softmax:
    model: configs/method/car_balanced_softmax.yaml
    candidates: *settings
  CAR, worst-class norm:
    model: configs/method/car_worst_class.yaml
    candidates: *settings
baseline: Balanced Softmax
select: [balanced_accuracy, worst_class_accuracy]
metrics: [balanced_accuracy, worst_class_accuracy]
seeds: 6
tuning_seeds: 3
output_dir: runs/long_tail_fashion_mnist
