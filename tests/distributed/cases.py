"""The script that every MPI rank runs. Each case asserts on every rank, and rank 0 prints the case names."""

import copy
import os
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import fastnn as nn
from custom_steps import GAN, SupervisedNetwork
from fastnn.distributed import get_process_group
from output_layers import TokenModel
from tiny import (
    CLASS_NAMES,
    EpochCallback,
    assert_same_weights,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
    generate_sequences,
)
from two_towers import create_two_towers, generate_triples

COMM = MPI.COMM_WORLD
OUTPUT_DIRECTORY = Path(sys.argv[1])


def assert_identical_on_all_ranks(model):
    for other in COMM.allgather(model.state_dict()):
        assert_same_weights(model, other)


def assert_same_history(history, expected):
    assert list(history) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(history[name], values, rtol=2e-4, err_msg=name)


def assert_matches_single_process(model, x, y=None, **options):
    options = {"epochs": 2, "optimizer": nn.SGD(0.1, momentum=0.9)} | options
    serial_model = copy.deepcopy(model)
    expected = fit_quietly(serial_model, x, y, **copy.deepcopy(options))
    assert_same_history(fit_quietly(model, x, y, comm=COMM, **options), expected)
    assert_same_weights(model, serial_model, 2e-5)
    assert_identical_on_all_ranks(model)


def case_uneven_and_empty_shards():
    for row_count, batch_size in ((40, 8), (41, 10), (23, 7), (5, 1), (7, 32)):
        assert_matches_single_process(create_mlp(), *create_tabular_data(row_count), batch_size=batch_size)


def case_sparse_tables():
    x, y = generate_triples(60, 41)  # the last batch has no row for some ranks
    weights = np.arange(41.0) % 4 != 1  # the rows of these samples are looked up with a gradient of zero
    for sample_weight in (None, weights):
        model = create_two_towers(60, 5, sparse=True)
        assert_matches_single_process(model, x, y, loss="mse", batch_size=8, sample_weight=sample_weight)


def case_output_layer_fused_into_its_loss():
    tokens = np.random.default_rng(0).integers(4096, size=(14, 60))
    # One rank's share of a batch may be small enough to stay unfused, while another's is not.
    model = TokenModel(4096, 4, is_tied=True)
    assert_matches_single_process(model, tokens, tokens, batch_size=9, sample_weight=np.arange(14.0))


def case_own_train_step():
    x, y = create_tabular_data(23)
    model, serial_model = (SupervisedNetwork(nn.SGD(0.1, momentum=0.9, clip_norm=0.5)) for _ in range(2))
    options = {"epochs": 2, "batch_size": 11, "validation": (x, y), "verbose": False}
    serial_model.fit(x, y, **options)
    if COMM.rank == 0:  # the others take its weights and momentum
        model.fit(x, y, **options)
    assert_same_history(model.fit(x, y, comm=COMM, **options), serial_model.fit(x, y, **options))
    for name, parameter in serial_model.trainable_parameters().items():
        np.testing.assert_allclose(model.parameters()[name].numpy(), parameter.numpy(), atol=2e-5)
    assert_identical_on_all_ranks(model)

    gan = GAN(seed=COMM.rank)
    gan.fit(generate_normal(25, 5), epochs=2, batch_size=12, comm=COMM, verbose=False)
    assert_identical_on_all_ranks(gan)


def case_validation_and_metrics_are_global():
    for validation in (0.25, create_tabular_data(1), create_tabular_data(1500)):
        assert_matches_single_process(
            create_mlp(),
            *create_tabular_data(60),
            batch_size=9,
            validation=validation,
            metrics=["accuracy", "macro_f1"],
        )
    assert_matches_single_process(
        create_mlp(), *create_tabular_data(60), batch_size=9, validation=0.5, metrics=["roc_auc"]
    )


def case_sample_and_class_weights():
    weights = np.abs(generate_normal(40)) * (np.arange(40) % 8 > 3)  # some shards have zero total weight
    assert_matches_single_process(
        create_mlp(),
        *create_tabular_data(),
        batch_size=8,
        shuffle=False,
        sample_weight=weights,
        class_weight="balanced",
    )


def case_clipping_noise_penalties_and_schedules():
    model = nn.Sequential(
        nn.Normalize(), nn.Dense(8, penalty=nn.L2(0.01)), nn.ActivityPenalty(l1=0.1), nn.Dense(3), seed=0
    )
    optimizer = nn.SGD(nn.OneCycle(0.1, epochs=2), clip_norm=0.5, gradient_noise=1e-3)
    assert_matches_single_process(
        model, *create_tabular_data(43), batch_size=7, optimizer=optimizer, callbacks=[nn.GradientNorms()]
    )


def case_groups_muon_and_weight_average():
    x, y = create_tabular_data(43)
    optimizer = nn.Muon(0.02, groups=[nn.ParameterGroup("*.bias", learning_rate_scale=0.1)])
    assert_matches_single_process(
        create_mlp(), x, y, batch_size=7, optimizer=optimizer, ema_decay=0.8, validation=0.2
    )
    # Only rank 0 has the trained weights behind the average, and each rank has its own running statistics.
    layers = nn.Dense(8), nn.BatchNorm(), nn.Dense(3)
    models = [nn.Sequential(*copy.deepcopy(layers), seed=0) for _ in range(2)]
    options = {"batch_size": 14, "ema_decay": 0.8, "comm": COMM}
    for model, epoch_count in zip(models, (1, 3), strict=True):
        fit_quietly(model, x, y, epochs=epoch_count, optimizer=copy.deepcopy(optimizer), **options)
    resumed = nn.Sequential(*layers, seed=1) if COMM.rank else models[0]
    fit_quietly(resumed, x, y, epochs=2, optimizer=resumed.optimizer or optimizer, **options)
    assert_same_weights(resumed, models[1])


class TwoHeads(nn.Model):
    def __init__(self):
        super().__init__(seed=0)
        self.backbone, self.tags, self.size = nn.GRU(5, return_sequences=True), nn.Dense(3), nn.Dense(1)

    def forward(self, x):
        hidden_states = self.backbone(x)
        return self.tags(hidden_states), self.size(nn.ops.global_avg_pool(hidden_states))


def case_gradient_accumulation():
    x, y = create_tabular_data(41)  # the last batch leaves a rank without rows
    options = {"optimizer": nn.Adam(0.01, clip_norm=0.5), "callbacks": [nn.GradientNorms()], "ema_decay": 0.5}
    assert_matches_single_process(create_mlp(), x, y, batch_size=20, micro_batch_size=3, **options)
    x = generate_sequences([1, 9, 2, 7, 3, 3, 12, 1, 5, 2, 4, 6, 8], 3)
    y = [row.argmax(axis=1) for row in x], generate_normal(13, 1)
    options = {"loss": ("cross_entropy", "mse"), "batch_size": 12, "micro_batch_size": 2}
    assert_matches_single_process(TwoHeads(), x, y, **options)


def compute_median_error(targets, outputs):
    return np.median(np.abs(outputs.max(axis=1) - targets))


class StepRecorder(nn.Callback):
    """Only rank 0 logs a value, saves the model, sets weights and stops training."""

    first_rank_only, step_interval = True, 2

    def __init__(self):
        self.losses = []

    def on_step_end(self, model, step, logs):
        self.losses.append(logs["loss"])
        model[3].bias.assign(model[3].bias.numpy() / 2)
        model.save(OUTPUT_DIRECTORY / f"step-{step}")
        return step == 14

    def on_epoch_end(self, model, epoch, logs):
        logs["score"] = -abs(epoch - 2)


def case_step_hooks_and_custom_monitors():
    def train_model(model, **options):
        recorder = StepRecorder()
        callbacks = [nn.EarlyStopping(monitor="score", mode="max"), recorder]
        optimizer = nn.SGD(nn.ReduceOnPlateau(0.1, monitor="score", mode="min", patience=0), momentum=0.9)
        options |= {
            "loss": "cross_entropy",
            "batch_size": 8,
            "ema_decay": 0.5,
            "metrics": [compute_median_error],
        }
        epoch_count = 9 - model.epochs_trained
        history = fit_quietly(
            model, x, y, epochs=epoch_count, optimizer=optimizer, callbacks=callbacks, **options
        )
        history.pop("score", None)
        return history, recorder.losses

    (x, y), expected, model = create_tabular_data(41), create_mlp(), create_mlp()
    expected_history, expected_losses = COMM.bcast(None if COMM.rank else train_model(expected))
    history, losses = train_model(model, comm=COMM)
    assert_same_history(history, expected_history)
    np.testing.assert_allclose(COMM.bcast(losses), expected_losses, rtol=2e-4)
    assert_same_weights(model, COMM.bcast(None if COMM.rank else expected.state_dict()), 2e-5)
    resumed = nn.load(OUTPUT_DIRECTORY / "step-8")
    COMM.Barrier()
    assert_same_history(
        train_model(resumed, comm=COMM)[0], {name: values[1:] for name, values in history.items()}
    )
    assert_same_weights(resumed, model)


def case_multiple_outputs_on_ragged_sequences():
    x = generate_sequences([1, 9, 2, 7, 3, 3, 12, 1, 5, 2, 4], 3)
    y = [row.argmax(axis=1) for row in x], generate_normal(11, 1)
    assert_matches_single_process(
        TwoHeads(), x, y, loss=("cross_entropy", "mse"), loss_weights=(1, 0.3), batch_size=5
    )


def case_penalty_on_ragged_sequences():
    x, y = generate_sequences([1, 9, 2, 7, 3, 3], 3), create_tabular_data(6)[1]
    serial_model, model = (
        nn.Sequential(nn.Dense(4), nn.ActivityPenalty(l2=1), nn.GlobalAvgPool(), nn.Dense(3), seed=0)
        for _ in range(2)
    )
    fit_quietly(serial_model, x, y, optimizer=nn.SGD(0.1))
    fit_quietly(model, x, y, optimizer=nn.SGD(0.1), comm=COMM)
    assert_same_weights(model, serial_model, 1e-5)


def case_callbacks_on_single_rank():
    callbacks = [EpochCallback(lambda _, epoch: epoch == 2)] if COMM.rank == 0 else []
    assert (
        len(
            fit_quietly(create_mlp(), *create_tabular_data(), epochs=4, comm=COMM, callbacks=callbacks)[
                "loss"
            ]
        )
        == 2
    )


def case_stateful_layers():
    model = nn.Sequential(nn.LSTM(4, stateful=True), nn.Dense(3), seed=0)
    assert_matches_single_process(
        model,
        generate_normal(29, 3, 2),
        create_tabular_data(29)[1],
        batch_size=7,
        shuffle=False,
        validation=(generate_normal(14, 3, 2), create_tabular_data(14)[1]),
    )


def case_gradients_in_multiple_buffers():
    layers = [nn.Dense(units) for units in (700, 700, 300, 400, 400, 300, 3)]
    assert_matches_single_process(
        nn.Sequential(*layers, seed=0),
        *create_tabular_data(9),
        batch_size=4,
        optimizer=nn.SGD(1e-6),
        epochs=1,
    )


def case_data_sets_and_iterables():
    x, y = create_tabular_data(23)
    assert_matches_single_process(create_mlp(), list(zip(x, y, strict=True)), batch_size=5)
    assert_matches_single_process(
        create_mlp(), lambda: ((x[start : start + 11], y[start : start + 11]) for start in (0, 11, 22))
    )


def case_root_rank_broadcasts_weights_seed_and_training_state():
    x, y = create_tabular_data()
    root_model = create_mlp(seed=5)
    fit_quietly(root_model, x, y, optimizer=nn.Adam(nn.CosineDecay(0.01, epochs=3)))
    model = copy.deepcopy(root_model) if COMM.rank == 0 else create_mlp(seed=None)
    fit_quietly(
        model, x, y, comm=COMM, optimizer=None if COMM.rank == 0 else nn.Adam(nn.CosineDecay(0.01, epochs=3))
    )
    fit_quietly(root_model, x, y)
    assert (model.seed, model.epochs_trained) == (5, 2)
    assert_same_weights(model, root_model, 1e-5)


def case_batch_norm_and_dropout_give_identical_weights():
    x, y = generate_normal(25, 6, 6, 2) + 3, create_tabular_data(25)[1]
    model = nn.Sequential(
        nn.BatchNorm(), nn.Conv2D(4, 3), nn.Flatten(), nn.Dropout(0.5), nn.BatchNorm(), nn.Dense(3)
    )
    fit_quietly(model, x, y, batch_size=8, epochs=3, comm=COMM, optimizer=nn.Adam(gradient_noise=1e-4))
    assert_identical_on_all_ranks(model)
    np.testing.assert_allclose(model[0].running_mean.numpy(), 3, atol=0.1)


def case_dropout_masks_differ_between_ranks():
    masks = []
    spy = nn.custom_op(lambda x: masks.append(x.tobytes()) or x)

    class Spy(nn.Layer):
        def forward(self, x):
            return spy(x)

    model = nn.Sequential(nn.Dropout(0.5), Spy(), nn.Dense(3), seed=0)
    fit_quietly(model, np.ones((6, 64)), np.zeros(6, int), comm=COMM)
    assert len(set(COMM.allgather(masks[-1][:256]))) == COMM.size


def case_shards_of_unequal_sizes():
    x, y = create_tabular_data(30)
    x, y = x[np.argsort(y)] + 2, CLASS_NAMES[np.sort(y)]  # so that shards lack classes
    local_indices = np.split(np.arange(30), [1, 9][-(COMM.size - 1) :])[COMM.rank]
    serial_model, model = (nn.Sequential(nn.Normalize(), nn.Dense(3), seed=0) for _ in range(2))
    options = {"epochs": 3, "batch_size": 30, "class_weight": "balanced", "metrics": ["accuracy"]}
    expected = fit_quietly(serial_model, x, y, validation=(x, y), **options)
    history = fit_quietly(
        model,
        x[local_indices],
        y[local_indices],
        validation=(x[local_indices], y[local_indices]),
        comm=COMM,
        sharded=True,
        **options,
    )
    assert_same_history(history, expected)
    assert_same_weights(model, serial_model, 1e-5)
    options |= {"batch_size": 4, "optimizer": nn.SGD(0.0), "class_weight": None, "epochs": 1}
    assert_same_history(
        fit_quietly(model, x[local_indices], y[local_indices], comm=COMM, sharded=True, **options),
        fit_quietly(serial_model, x, y, **options),
    )
    assert model._training.progress.step_count == 3 + 8


def case_iterable_shards_of_different_lengths():
    x, y = create_tabular_data(60)
    steps = [
        [np.arange(10 * step + 3 * rank, 10 * step + 3 * rank + 3) for rank in range(step, COMM.size)]
        for step in range(COMM.size)
    ]
    serial_model, model = create_mlp(), create_mlp()
    fit_quietly(
        serial_model, lambda: ((x[np.concatenate(rows)], y[np.concatenate(rows)]) for rows in steps), None
    )
    local_batches = [rows[COMM.rank - step] for step, rows in enumerate(steps[: COMM.rank + 1])]
    fit_quietly(model, lambda: ((x[rows], y[rows]) for rows in local_batches), None, comm=COMM, sharded=True)
    assert_same_weights(model, serial_model, 1e-5)


def case_any_rank_can_stop_training_and_root_weights_are_broadcast():
    def modify_bias_and_stop(model, epoch):
        model[0].bias.assign(np.full(8, COMM.rank + 1))
        return COMM.rank == 1 and epoch == 2

    model = create_mlp()
    assert (
        len(
            fit_quietly(
                model,
                *create_tabular_data(),
                epochs=5,
                comm=COMM,
                callbacks=[EpochCallback(modify_bias_and_stop)],
            )["loss"]
        )
        == 2
    )
    assert_identical_on_all_ranks(model)
    assert (model[0].bias.numpy() == 1).all()


def case_early_stopping():
    callbacks = [nn.EarlyStopping(patience=1)]
    assert_matches_single_process(
        create_mlp(),
        *create_tabular_data(),
        validation=(generate_normal(9, 4, seed=3), np.arange(9) % 3),
        epochs=9,
        callbacks=callbacks,
    )


def case_only_root_rank_writes_and_checkpoint_resumes_on_fewer_ranks():
    x, y = create_tabular_data()
    directory = OUTPUT_DIRECTORY / "root_rank"
    directory.mkdir(exist_ok=True)
    callbacks = [
        nn.Checkpoint(directory / f"{COMM.rank}.safetensors"),
        nn.CSVLog(directory / f"{COMM.rank}.csv"),
    ]
    fit_quietly(create_mlp(), x, y, epochs=2, batch_size=7, comm=COMM, callbacks=callbacks, verbose=True)
    COMM.barrier()
    assert sorted(path.name for path in directory.iterdir()) == ["0.csv", "0.safetensors"]
    resumed, uninterrupted = nn.load(directory / "0.safetensors"), create_mlp()
    fit_quietly(
        copy.deepcopy(resumed) if COMM.rank == 0 else create_mlp(), x, y, epochs=0, comm=COMM
    )  # a loaded model must match a newly constructed one
    fit_quietly(resumed, x, y, batch_size=7, comm=COMM.Split(COMM.rank > 0))
    fit_quietly(uninterrupted, x, y, epochs=3, batch_size=7)
    assert_same_weights(resumed, uninterrupted, 1e-5)


def case_cores_are_divided_between_ranks():
    thread_counts, initial_thread_count = [], nn.runtime_info()["threads"]
    fit_quietly(
        create_mlp(),
        *create_tabular_data(),
        comm=COMM,
        callbacks=[EpochCallback(lambda *_: thread_counts.append(nn.runtime_info()["threads"]))],
    )
    assert 1 <= thread_counts[0] <= max(len(os.sched_getaffinity(0)) // COMM.size, 1)
    assert nn.runtime_info()["threads"] == initial_thread_count


def case_class_weights_on_iterable():
    x, y = create_tabular_data(30)
    batches = [(x[start : start + 5], y[start : start + 5]) for start in range(0, 30, 5)]
    assert_matches_single_process(create_mlp(), lambda: iter(batches), class_weight={0: 5})


def case_batch_norm_on_single_row_shards():
    x, y = create_tabular_data(2 * COMM.size * (2 * COMM.size - 1))
    for batch_size in (COMM.size, 2 * COMM.size - 1):
        model = nn.Sequential(nn.Dense(5), nn.BatchNorm(), nn.Tanh(), nn.Dense(3), seed=0)
        assert_matches_single_process(
            model, x + 3, y, batch_size=batch_size, optimizer=nn.SGD(1e-3), epochs=1
        )


def case_batch_norm_with_empty_shard():
    x, y = create_tabular_data(20)
    model, serial_model = (nn.Sequential(nn.Dense(5), nn.BatchNorm(), nn.Dense(3), seed=0) for _ in range(2))
    fit_quietly(model, x, y, batch_size=2, optimizer=nn.SGD(1e-3), comm=COMM)
    fit_quietly(serial_model, x, y, batch_size=2, optimizer=nn.SGD(1e-3))
    assert_same_weights(model, serial_model, 1e-4)


def case_integer_labels_are_collected_from_all_shards():
    x, y = create_tabular_data(60)
    is_local = y % COMM.size == COMM.rank
    model = create_mlp()
    fit_quietly(model, x[is_local], y[is_local] + 1, comm=COMM, sharded=True)
    assert model.classes.tolist() == [1, 2, 3]


def case_freed_communicator_is_evicted_from_cache():
    previous_groups = []
    for _ in range(3):
        comm, model = COMM.Dup(), create_mlp()
        fit_quietly(model, *create_tabular_data(), comm=comm)
        assert_identical_on_all_ranks(model)
        assert get_process_group(comm, False) is get_process_group(comm, False) not in previous_groups
        previous_groups.append(get_process_group(comm, False))
        comm.Free()


case_names = [name for name in list(globals()) if name.startswith("case_")]
for name in case_names:
    globals()[name]()
if COMM.rank == 0:
    print(case_names)
