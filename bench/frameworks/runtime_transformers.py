"""Sentence embedding in ONNX Runtime and OpenVINO, in float32."""

from collections.abc import Callable

import numpy as np
from huggingface_hub import hf_hub_download

import transformer_tasks as tasks
from transformer_tasks import JobFunctions, TransformerTask, repeat_epochs
from worker import FrameworkConfig

type RunFunction = Callable[[dict[str, np.ndarray]], np.ndarray]


def _load_in_onnxruntime(path: str, config: FrameworkConfig) -> RunFunction:
    """The variant "fused" first applies ONNX Runtime's transformer optimizer."""
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = config.thread_count
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    model = optimize_model(path, opt_level=0).model.SerializeToString() if config.variant == "fused" else path
    session = onnxruntime.InferenceSession(model, options)
    return lambda inputs: session.run(None, inputs)[0]


def _load_in_openvino(path: str, config: FrameworkConfig) -> RunFunction:
    import openvino

    options = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": config.thread_count,
        "ENABLE_HYPER_THREADING": True,
    }
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def prepare_embed(task: TransformerTask, config: FrameworkConfig) -> JobFunctions:
    load_model = _load_in_openvino if config.framework == "openvino" else _load_in_onnxruntime
    run_model = load_model(hf_hub_download(tasks.ONNX_ENCODER_NAME, "onnx/model.onnx"), config)
    batches = tasks.create_sorted_batches(task.load_tokens()[0], task.batch_size)

    def embed_batch(tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
        hidden = run_model({"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens})
        sums = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed_sentences() -> float:
        return float(np.abs(np.concatenate([embed_batch(*batch) for batch in batches])).mean())

    return (repeat_epochs(embed_sentences),) * 2
