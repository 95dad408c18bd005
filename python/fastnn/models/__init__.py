"""Standard architectures and pretrained models. Image models take pixels from 0 to 255."""

from .convolutional import cifar_resnet, lenet5, resnet18, resnet34, resnet50
from .imagenet import imagenet_classes, top_classes
from .transformers.image_classifier import ImageClassifier
from .transformers.language_model import LanguageModel
from .transformers.text_classifier import TextClassifier
from .transformers.text_encoder import TextEncoder
from .transformers.tokenizer import Tokenizer

__all__ = [
    "ImageClassifier",
    "LanguageModel",
    "TextClassifier",
    "TextEncoder",
    "Tokenizer",
    "cifar_resnet",
    "imagenet_classes",
    "lenet5",
    "resnet18",
    "resnet34",
    "resnet50",
    "top_classes",
]
