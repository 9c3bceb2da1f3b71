"""SAN (Cao et al., 2018) as it is usually written: ImageFolder, DataLoader and a ModuleList.

It takes the flags of `pda-fast train` that the benchmark sets, and imports nothing from pda_fast.
"""

import argparse
import math
from collections.abc import Iterator

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

BATCH_SIZE = 36
TARGET_PASSES = 20
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def build_loader(root: str, arguments: argparse.Namespace, is_training: bool) -> DataLoader:
    image_size = arguments.image_size
    augmentation = [transforms.RandomCrop(image_size), transforms.RandomHorizontalFlip()]
    transform = transforms.Compose(
        [
            transforms.Resize(image_size * 256 // 224),
            *(augmentation if is_training else [transforms.CenterCrop(image_size)]),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    return DataLoader(
        ImageFolder(root, transform),
        BATCH_SIZE,
        shuffle=is_training,
        drop_last=is_training,
        num_workers=arguments.workers,
        persistent_workers=arguments.workers > 0,
        pin_memory=DEVICE.type == "cuda",
    )


def repeat_epochs(loader: DataLoader) -> Iterator[list[Tensor]]:
    while True:
        for batch in loader:
            yield [tensor.to(DEVICE, non_blocking=True) for tensor in batch]


def main() -> None:
    parser = argparse.ArgumentParser()
    for flag in ("--source", "--target", "--backbone"):
        parser.add_argument(flag, required=True)
    for flag in ("--image-size", "--steps"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--workers", type=int, default=8 if DEVICE.type == "cuda" else 0)
    arguments = parser.parse_args()

    source_loader = build_loader(arguments.source, arguments, is_training=True)
    target_loader = build_loader(arguments.target, arguments, is_training=True)
    evaluation_loader = build_loader(arguments.target, arguments, is_training=False)
    class_count = len(source_loader.dataset.classes)
    backbone = timm.create_model(arguments.backbone, pretrained=True, num_classes=0)
    backbone.to(DEVICE, memory_format=torch.channels_last).eval()  # Batch statistics stay frozen.
    neck = nn.Sequential(nn.Linear(backbone.num_features, 256), nn.ReLU())
    head = nn.Sequential(nn.Dropout(0.5), nn.Linear(256, class_count))
    discriminators = nn.ModuleList(
        nn.Sequential(nn.Linear(256, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 1))
        for _ in range(class_count)
    )
    new_layers = nn.ModuleList([neck, head, discriminators]).to(DEVICE)
    parameter_groups = [
        {"params": backbone.parameters(), "lr": 0.001},
        {"params": new_layers.parameters(), "lr": 0.01},
    ]
    optimizer = torch.optim.SGD(parameter_groups, momentum=0.9, weight_decay=5e-4, nesterov=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: (1 + 10 * step / arguments.steps) ** -0.75
    )
    autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda")

    def encode_images(images: Tensor) -> Tensor:
        return neck(backbone(images.contiguous(memory_format=torch.channels_last)))

    @torch.no_grad()
    def predict_target() -> Tensor:
        head.eval()
        with autocast:
            probs = [
                head(encode_images(images.to(DEVICE, non_blocking=True))).softmax(1)
                for images, _ in evaluation_loader
            ]
        head.train()
        return torch.cat(probs)

    class_weights = torch.ones(class_count, device=DEVICE)
    is_source = (torch.arange(2 * BATCH_SIZE, device=DEVICE) < BATCH_SIZE).float()
    batches = zip(
        range(arguments.steps), repeat_epochs(source_loader), repeat_epochs(target_loader), strict=False
    )
    for step, (source_images, labels), (target_images, _) in batches:
        ramp = 2 / (1 + math.exp(-10 * step / arguments.steps)) - 1
        with autocast:
            features = encode_images(torch.cat([source_images, target_images]))
            logits = head(features)
            loss = cross_entropy(logits[:BATCH_SIZE], labels)
            target_logits = logits[BATCH_SIZE:]
            loss = loss + 0.2 * ramp * cross_entropy(target_logits, target_logits.softmax(1))
            reversed_features = (1 + ramp) * features.detach() - ramp * features
            pair_weights = logits.detach().softmax(1) * class_weights
            for index, discriminator in enumerate(discriminators):
                domain_logits = discriminator(reversed_features)[:, 0]
                loss = loss + binary_cross_entropy_with_logits(
                    domain_logits, is_source, pair_weights[:, index]
                )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if (step + 1) % max(1, arguments.steps // TARGET_PASSES) == 0:
            mean_probs = predict_target().mean(0)
            class_weights = mean_probs / mean_probs.max()


if __name__ == "__main__":
    main()
