"""The prediction functions that bench/inference.py times, for fastnn and for ONNX Runtime."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from networks import Network, create_initial_weights, generate_data
from worker import FrameworkConfig, PreparedTask
from workloads import WORKLOADS

if TYPE_CHECKING:
    import fastnn as nn

# The inference-only tasks, and their batch sizes.
EXTRA_BATCH_SIZES = {"resnet18": 8, "resnet50": 8, "generation": 16}
CALLS_PER_EPOCH = 4  # each on different samples

type PredictFunction = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class InferenceTask:
    name: str
    network: Network | None
    batch_size: int

    def prepare_functions(self, config: FrameworkConfig) -> PreparedTask:
        model, x = self._create_model_and_inputs()
        if config.framework == "fastnn":
            predict = _create_streaming_function(model) if self.name == "generation" else model.predict
        else:
            predict = self._create_onnx_function(model, x[: self.batch_size], config)
        batches = np.split(x[: CALLS_PER_EPOCH * self.batch_size], CALLS_PER_EPOCH)

        def predict_epochs(epoch_count: int) -> float:
            for batch in batches * epoch_count:
                outputs = predict(batch)
            return float(np.abs(outputs).mean())

        return version(config.framework), CALLS_PER_EPOCH, predict_epochs, predict_epochs

    def _create_model_and_inputs(self) -> tuple[nn.Sequential, np.ndarray]:
        import fastnn as nn
        from frameworks.fastnn_trainer import build_model

        if self.name in ("resnet18", "resnet50"):
            images = np.random.default_rng(0).uniform(
                0, 255, (CALLS_PER_EPOCH * self.batch_size, 224, 224, 3)
            )
            return getattr(nn.models, self.name)(f"timm/{self.name}.a1_in1k"), images.astype(np.float32)
        network = self.network or WORKLOADS["char-lstm"]
        x = generate_data(network)[0]
        x = np.resize(
            x.astype(np.int64) if x.dtype.kind == "i" else x,
            (CALLS_PER_EPOCH * self.batch_size, *x.shape[1:]),
        )
        return build_model(network, create_initial_weights(network)), x if self.network else x[:, :1].copy()

    def _create_onnx_function(
        self, model: nn.Model, x: np.ndarray, config: FrameworkConfig
    ) -> PredictFunction:
        import onnxruntime

        import fastnn as nn

        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads = config.thread_count
        session_options.add_session_config_entry("session.set_denormal_as_zero", "1")
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "model.onnx")
            if config.variant == "pytorch":
                self._export_from_pytorch(x, path)
            else:
                nn.export_onnx(
                    _create_explicit_state_model(model, x) if self.name == "generation" else model, path
                )
            session = onnxruntime.InferenceSession(path, session_options)
        data_input, *state_inputs = session.get_inputs()
        input_name = data_input.name
        if not state_inputs:
            return lambda batch: session.run(None, {input_name: batch})[0]
        state = {
            state_input.name: np.zeros((len(x), state_input.shape[-1]), np.float32)
            for state_input in state_inputs
        }

        def predict_time_step(batch: np.ndarray) -> np.ndarray:
            outputs, *state_arrays = session.run(None, {input_name: batch, **state})
            state.update(zip(state, state_arrays, strict=True))
            return outputs

        return predict_time_step

    def _export_from_pytorch(self, x: np.ndarray, path: Path) -> None:
        import torch

        from frameworks.pytorch_trainer import build_model

        model = build_model(self.network, create_initial_weights(self.network)).eval()
        torch.onnx.export(model, (torch.from_numpy(x),), path, dynamo=False)


def _create_streaming_function(model: nn.Model) -> PredictFunction:
    state = None

    def predict_time_step(batch: np.ndarray) -> np.ndarray:
        nonlocal state
        outputs, state = model.step(batch, state)
        return outputs

    return predict_time_step


def _create_explicit_state_model(model: nn.Sequential, x: np.ndarray) -> nn.Model:
    """Return a model with `model`'s layers that has each LSTM's state among its inputs and outputs."""
    import fastnn as nn

    class ExplicitStateModel(nn.Model):
        def __init__(self) -> None:
            self.embedding, *self.lstm_layers, self.head = model

        def forward(self, tokens: Any, *state: Any) -> tuple[Any, ...]:
            x, final_state = self.embedding(tokens), []
            for index, lstm in enumerate(self.lstm_layers):
                lstm.return_state = True
                x, state_arrays = lstm(x, state=state[2 * index : 2 * index + 2])
                final_state += state_arrays
            return self.head(x), *final_state

    step_model = ExplicitStateModel()
    initial_state = (np.zeros((len(x), lstm.units)) for lstm in step_model.lstm_layers for _ in range(2))
    step_model.predict((x, *initial_state))
    return step_model
