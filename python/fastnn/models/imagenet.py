"""The names of the 1,000 ImageNet classes, and top-k prediction."""

from pathlib import Path

import numpy as np

from ..base.arguments import validate_integer
from ..base.arrays import Array, convert_to_array
from ..data.images import is_image
from ..data.keys import INPUT_KEY
from ..layers.activations import Sigmoid, Softmax
from ..layers.base import Layer
from ..model import Model
from ..sequential import Sequential


def imagenet_classes() -> list[str]:
    """Return each class's first WordNet name, in the order of a pretrained network's outputs."""
    return Path(__file__).with_name("imagenet_classes.txt").read_text("utf-8").splitlines()


def top_classes(model: Model, photo: object, count: int = 5) -> list[tuple[str, float]]:
    """Return the `count` most probable classes of the image file or array `photo`, with probabilities.

    An array is preprocessed like a file. The names are `model.classes` if set, and otherwise ImageNet's if
    the model has 1,000 outputs.
    """
    count, image_format = validate_integer("count", count), model._training.schema.images.get(INPUT_KEY)
    batch: object
    if is_image(photo):
        batch = [photo] if image_format is None else image_format.read_all([photo])
    elif image_format is None:
        batch = convert_to_array("photo", photo)[None]
    else:
        batch = image_format.convert_array("photo", photo)
    probabilities = model.predict_proba(batch)[0]
    names = model.classes
    if names is None:
        names = imagenet_classes() if len(probabilities) == 1000 else range(len(probabilities))
    ranking = np.argsort(-probabilities, kind="stable")
    # Probabilities have the order of the logits, except where rounding makes them equal.
    if not np.diff(probabilities[ranking[: count + 1]]).all():
        logits = _predict_logits(model, batch)
        ranking = np.argsort(-logits, kind="stable") if len(logits) > 1 else ranking
    return [(str(names[index]), float(probabilities[index])) for index in ranking[:count]]


def _predict_logits(model: Model, batch: object) -> Array:
    """Return the first row's outputs, from before a final `Softmax` or `Sigmoid` layer if there is one."""
    final_layer: Layer = model
    previous_layer = None
    while isinstance(final_layer, Sequential):
        previous_layer = final_layer[-2] if len(final_layer) > 1 else previous_layer
        final_layer = final_layer[-1]
    logit_layer = previous_layer if isinstance(final_layer, Softmax | Sigmoid) else None
    return np.ravel(model.predict(batch, layer=logit_layer)[0])
