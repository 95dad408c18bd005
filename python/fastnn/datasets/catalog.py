"""Loaders for standard data sets."""

from os import PathLike
from pathlib import Path

from .cifar import ARCHIVE_NAME, read_cifar
from .download import RemoteDataset, download_dataset
from .idx import Split, read_idx_directory

_MNIST = RemoteDataset(
    name="mnist",
    url="https://ossci-datasets.s3.amazonaws.com/mnist/",
    checksums={
        "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
)
_FASHION_MNIST = RemoteDataset(
    name="fashion_mnist",
    url="https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    checksums={
        "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
)
_CIFAR10 = RemoteDataset(
    name="cifar10",
    url="https://www.cs.toronto.edu/~kriz/",
    checksums={ARCHIVE_NAME: "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
)


def digits() -> tuple[Split, Split]:
    """Return the 8x8 UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0), which ship with fastnn.

    Images are uint8 `(N, 8, 8, 1)` with values 0 to 16, labels int64 from 0 to 9. The split is
    fixed and stratified: 1,437 images for training and 360 for test.

    >>> (x, y), (x_test, y_test) = digits()
    >>> x.shape, x_test.shape
    ((1437, 8, 8, 1), (360, 8, 8, 1))
    """
    return read_idx_directory(Path(__file__).with_name("uci_digits"), (8, 8))


def mnist(root: str | PathLike[str] | None = None) -> tuple[Split, Split]:
    """Return the MNIST handwritten digits (LeCun and Cortes, CC BY-SA 3.0).

    The result is `(x, y), (x_test, y_test)`: 60,000 and 10,000 uint8 images `(N, 28, 28, 1)` with values 0 to
    255, and int64 labels from 0 to 9.

    `root` is a directory that contains the four IDX files, gzipped or uncompressed. It is only read. Without
    `root`, the files (12 MB) are downloaded once, verified, and stored in the user's cache directory, or
    under the directory in the environment variable `FASTNN_DATA`.
    """
    return _load_idx_dataset(_MNIST, root)


def fashion_mnist(root: str | PathLike[str] | None = None) -> tuple[Split, Split]:
    """Return Fashion-MNIST (Zalando Research, MIT): ten classes of clothing, in a download of 31 MB.

    The result, `root` and the cache are as for `mnist`. Labels 0 to 9 are T-shirt, trouser, pullover, dress,
    coat, sandal, shirt, sneaker, bag and ankle boot.
    """
    return _load_idx_dataset(_FASHION_MNIST, root)


def cifar10(root: str | PathLike[str] | None = None) -> tuple[Split, Split]:
    """Return CIFAR-10 (Krizhevsky 2009): 50,000 and 10,000 RGB images `(N, 32, 32, 3)`.

    `root` is the binary archive, or a directory that contains it or its extracted files. Without `root`, the
    archive (170 MB) is downloaded and cached as for `mnist`. Labels 0 to 9 are airplane, automobile, bird,
    cat, deer, dog, frog, horse, ship and truck.
    """
    return read_cifar(download_dataset(_CIFAR10) if root is None else Path(root).expanduser())


def _load_idx_dataset(dataset: RemoteDataset, root: str | PathLike[str] | None) -> tuple[Split, Split]:
    directory = download_dataset(dataset) if root is None else Path(root).expanduser()
    return read_idx_directory(directory, (28, 28))
