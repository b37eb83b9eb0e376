# CAR on CIFAR-100-LT, fine-tuning ViT-S. The pretrained weights and the augmentation are this library's choice.
model:
  class_path: CAR
  init_args:
    model: vit_small_patch16_224
    pretrained: true
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 5.0e-5, weight_decay: 0.05}
    scheduler:
      class_path: CosineDecay
      init_args: {warmup: 0.05}
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: CIFAR100
      init_args:
        root: data
    imbalance_ratio: 100
    batch_size: 128
    val_fraction: 0
trainer:
  max_epochs: 100
  callbacks:
    - class_path: lightning_robust.callbacks.LongTailEvaluation
      init_args: {train_gap: true}
