"""Make three ONNX files that were not written for tenset. Files already there are kept.

    python -m venv /tmp/exports
    /tmp/exports/bin/pip install torch torchvision timm transformers onnx
    /tmp/exports/bin/python benchmarks/real_exports.py FOLDER

minilm.onnx is Xenova/all-MiniLM-L6-v2 as published, with its batch and sequence left open.
resnet50.onnx (timm/resnet50.a1_in1k) and vit.onnx (google/vit-base-patch16-224) come from PyTorch's
TorchScript exporter, for one 224 by 224 image. The weights come from the Hugging Face hub.
"""

import argparse
import shutil
from pathlib import Path


def export_classifier(model, path: Path) -> None:
    import torch

    torch.onnx.export(
        model.eval(), (torch.zeros(1, 3, 224, 224),), path, dynamo=False, opset_version=17,
        input_names=["pixel_values"], output_names=["logits"],
    )  # fmt: skip


def minilm(path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def resnet50(path: Path) -> None:
    import timm

    export_classifier(timm.create_model("resnet50.a1_in1k", pretrained=True), path)


def vit(path: Path) -> None:
    from transformers import ViTForImageClassification

    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export_classifier(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for write in (minilm, resnet50, vit):
        path = folder / f"{write.__name__}.onnx"
        if not path.exists():
            draft = path.with_suffix(".partial")  # so that an interrupted file is made again
            write(draft)
            draft.replace(path)
        print(path, flush=True)


if __name__ == "__main__":
    main()
