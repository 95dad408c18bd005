"""Data set loaders and feature extraction, whose results `fit` accepts."""

from .audio import log_mel
from .catalog import cifar10, digits, fashion_mnist, mnist
from .image_folder import ImageFolder, load_image
from .segmentation import SegmentationDataset, load_mask
from .series import text_windows, windows

__all__ = [
    "ImageFolder",
    "SegmentationDataset",
    "cifar10",
    "digits",
    "fashion_mnist",
    "load_image",
    "load_mask",
    "log_mel",
    "mnist",
    "text_windows",
    "windows",
]
