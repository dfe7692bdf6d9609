"""The PSNR of a trained decoder in bfloat16 and in FP8, against the same decoder in float32.

python tools/fp8_quality.py [MODEL]

MODEL is a name on the model hub, or a folder. It needs diffusers, and scikit-image for its sample photographs. Without
a GPU, PyTorch stands in for voxfuse: it rounds the operands of every wide layer in the same way, and multiplies those.
"""

import copy
import sys
from math import prod

import torch
from diffusers import AutoencoderKL
from skimage import data

import voxfuse

PHOTOGRAPHS, EDGE = ("astronaut", "chelsea", "coffee"), 256
FEWEST_CHANNELS = 96


def photographs():
    """Returns the middle of each, with values from -1 to 1."""
    images = [torch.from_numpy(getattr(data, name)()).permute(2, 0, 1) / 127.5 - 1 for name in PHOTOGRAPHS]
    corners = [[(length - EDGE) // 2 for length in image.shape[1:]] for image in images]
    return torch.stack([each[:, y : y + EDGE, x : x + EDGE] for each, (y, x) in zip(images, corners, strict=True)])


def rounded(tensor):
    scale = (tensor.abs().amax((1, 2, 3), keepdim=True).float() / 448).log2().ceil().exp2()
    return ((tensor / scale).to(torch.float8_e4m3fn).float() * scale).to(tensor.dtype)


def with_rounded_operands(autoencoder):
    for layer in autoencoder.decoder.modules():
        is_filter = isinstance(layer, torch.nn.Conv2d) and prod(layer.kernel_size) > 1
        if is_filter and min(layer.in_channels, layer.out_channels) >= FEWEST_CHANNELS:
            layer.weight.copy_(rounded(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return autoencoder


def psnr(images, exact):
    """Returns one figure for each image, in dB. A pixel spans 2."""
    errors = (images.float().clamp(-1, 1) - exact.clamp(-1, 1)).square().mean((1, 2, 3))
    return " ".join(f"{each:.1f}" for each in 10 * (4 / errors).log10())


@torch.no_grad()
def main(name="stabilityai/sd-vae-ft-mse"):
    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if torch.cuda.is_available() else "cpu"
    autoencoder, images = AutoencoderKL.from_pretrained(name).to(device), photographs().to(device)
    latents = autoencoder.encode(images).latent_dist.mode()
    exact = autoencoder.decode(latents).sample
    ways = {"eager bfloat16": lambda model: model, "rounded to FP8 in PyTorch": with_rounded_operands}
    if device == "cuda":
        ways |= {"optimize": voxfuse.optimize, "fp8": lambda model: voxfuse.optimize(model, precision="fp8")}
    print(f"float32: {psnr(exact, images)} dB against the photographs")
    for title, prepare in ways.items():
        decoded = prepare(copy.deepcopy(autoencoder).bfloat16()).decode(latents.bfloat16()).sample
        print(f"{title}: {psnr(decoded, exact)} dB against float32, {psnr(decoded, images)} against the photographs")


if __name__ == "__main__":
    main(*sys.argv[1:])
