# CAR on iNaturalist 2018, ViT-S from scratch. The learning rate and the augmentation are this library's choice.
model:
  class_path: CAR
  init_args:
    model: vit_small_patch16_224
    model_options: {input_size: 224}
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 3.0e-4, weight_decay: 0.05}
    scheduler:
      class_path: CosineDecay
      init_args: {warmup: 0.0167}
data:
  class_path: LongTailedDataModule
  init_args:
    source:
      class_path: INaturalist2018
      init_args:
        root: data/inaturalist2018
        size: 256
    batch_size: 128
    num_workers: 8
    augmentation:
      - class_path: torchvision.transforms.v2.RandomResizedCrop
        init_args:
          size: 224
      - class_path: torchvision.transforms.v2.RandomHorizontalFlip
    eval_transform:
      class_path: torchvision.transforms.v2.CenterCrop
      init_args:
        size: 224
    val_fraction: 0
trainer:
  max_epochs: 300
  callbacks:
    - class_path: lightning_robust.callbacks.LongTailEvaluation
      init_args: {train_gap: true}
