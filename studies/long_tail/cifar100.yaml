# Long-tailed CIFAR-100 on ViT-B/16, with LoRA in its last MLP and a cosine head that starts from the class means.
data:
  class_path: LongTailedDataModule
  init_args:
    source: {class_path: ImageFolder, init_args: {root: data/cifar100}}
    imbalance_ratio: 100
    val_fraction: 0.04
    augmentation: false
    batch_size: 128
    eval_batch_size: 500
trainer:
  max_epochs: 3
  limit_val_batches: 0
  plugins: {class_path: studies.precision.fastest}
  callbacks: [{class_path: LongTailEvaluation}]
shared:
  model: {class_path: studies.long_tail.vit.LastBlock}
  adapter: {class_path: lightning_robust.models.LoRA}
  cosine_head: true
  learning_rate: 0.002
  scheduler: {class_path: CosineDecay}
methods:
  Balanced Softmax:
    model: configs/method/balanced_softmax.yaml
    candidates:
      - {learning_rate: 0.0007}
      - {learning_rate: 0.002}
      - {learning_rate: 0.002, criterion.prior_scale: 1.25}
  ERM:
    class_path: ERM
    candidates: [{learning_rate: 0.0002}, {learning_rate: 0.0007}, {learning_rate: 0.002}]
  CAR:
    class_path: CAR
    candidates:
      - {learning_rate: 0.0007}
      - {learning_rate: 0.0007, weight: 2.0, frequency_offset: 0.001, present_only: true, margin: 2.0}
      - {learning_rate: 0.0007, weight: 2.0, frequency_offset: 0.001, present_only: true, margin: 4.0}
  CAR + Balanced Softmax:
    model: configs/method/car_cosine_head.yaml
    candidates:
      - {learning_rate: 0.0007}
      - {learning_rate: 0.002}
      - {learning_rate: 0.002, criterion.prior_scale: 1.25}
baseline: Balanced Softmax
select: [balanced_accuracy, worst_tenth_accuracy]
metrics: [balanced_accuracy, worst_tenth_accuracy, many_shot_accuracy, few_shot_accuracy]
seeds: 3
output_dir: runs/long_tail/cifar100
