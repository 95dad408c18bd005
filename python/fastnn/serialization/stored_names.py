"""The names that model files and pickles of fastnn 0.2.0 store, mapped to the names in today's code.

To move or rename a class or function, change the value of its row in `STORED_NAMES`. To rename an instance
attribute, add a row to `STORED_ATTRIBUTES`. The stored names never change. name_resolution.py and
legacy_pickles.py apply the tables.
"""


def _map_exports(stored_module: str, names: str, package: str = "") -> dict[str, str]:
    """Return the rows for `names`, which `package` exports and which therefore never change."""
    return {f"{stored_module}:{name}": f"{package}:{name}" for name in names.split()}


# "stored module:stored name" -> "module:name", relative to `fastnn`. A pickle stores the module and the name.
# A model file stores the name of a `Configured` class, unless it starts with "_". For a class that 0.2.0
# lacked, the stored module is empty.
STORED_NAMES: dict[str, str] = {
    # Classes that model files store, but that no package exports.
    "classic.belief_network:Dreams": "classic.belief_network:Dreams",
    "classic.belief_network:LabelUnits": "classic.belief_network:LabelUnits",
    "classic.hebbian:HebbianCentre": "classic.hebbian:HebbianCentre",
    "training.rules:LearningRule": "objectives.learning_rule:LearningRule",
    ":CustomStep": "objectives.custom_step:CustomStep",
    ":LowRankAdapter": "layers.lora:LowRankAdapter",
    ":Metric": ":Metric",
    ":LBFGS": ":LBFGS",
    ":Muon": ":Muon",
    ":ParameterGroup": ":ParameterGroup",
    # Classes of `fastnn.models`, which is imported when a file or a pickle names one.
    ":ClassTokenBlock": "models.transformers.vit:ClassTokenBlock",
    ":ImageClassifier": "models:ImageClassifier",
    ":LanguageModel": "models:LanguageModel",
    ":TransformerDecoder": "models.transformers.decoder:TransformerDecoder",
    ":VisionTransformer": "models.transformers.vit:VisionTransformer",
    ":Bert": "models.transformers.bert:Bert",
    ":BertBlock": "models.transformers.bert:BertBlock",
    ":BertEmbedding": "models.transformers.bert:BertEmbedding",
    ":TextClassifier": "models.transformers.text_classifier:TextClassifier",
    ":TextEncoder": "models.transformers.text_encoder:TextEncoder",
    ":Tokenizer": "models.transformers.tokenizer:Tokenizer",
    # Other classes.
    "classic.search:Restarts": "classic.search:Restarts",
    "datasets.series:Windows": "datasets.series:Windows",
    "images:ImageFormat": "data.images:ImageFormat",
    "sklearn.network:_Adam": "sklearn.network:_Adam",
    "sklearn.network:_Gradient": "sklearn.network:_Gradient",
    "sklearn.network:_Network": "sklearn.network:_Network",
    "sklearn.network:_Poisson": "sklearn.network:_Poisson",
    "sklearn.rbm:_Machine": "sklearn.rbm:_Machine",
    "training.history:History": "training.history:History",
    "training.profile:KernelTime": "training.profile:KernelTime",
    # Initializers, which a parameter holds until its values are drawn.
    "layers.convolution:_for_each_pixel": "layers.convolution:_initialize_per_pixel",
    "layers.convolution:_swapped": "layers.convolution:_initialize_transposed",
    "layers.initializers:_given": "layers.initializers:_initialize_from_array",
    "layers.initializers:glorot": "layers.initializers:initialize_glorot",
    "layers.initializers:he": "layers.initializers:initialize_he",
    "layers.initializers:lecun": "layers.initializers:initialize_lecun",
    "layers.initializers:orthogonal": "layers.initializers:initialize_orthogonal",
    "layers.initializers:small": "layers.initializers:initialize_small",
    "layers.initializers:tiny": "layers.initializers:initialize_tiny",
    "layers.recurrent:_remembering": "layers.recurrent:_initialize_lstm_bias",
    # Training state, which loads into records and is then converted.
    "config:_KeptAlive": "serialization.legacy_records:FingerprintRecord",
    "training.class_metrics:_BalancedAccuracy": "serialization.legacy_records:BalancedAccuracyRecord",
    "training.class_metrics:_Ranking": "serialization.legacy_records:MetricRecord",
    "training.data:Schema": "serialization.legacy_records:SchemaRecord",
    "training.losses:_FunctionLoss": "serialization.legacy_records:FunctionLossRecord",
    "training.metrics:_Error": "serialization.legacy_records:MetricRecord",
    "training.metrics:_R2": "serialization.legacy_records:R2Record",
    "training.objective:Objective": "serialization.legacy_records:ObjectiveRecord",
    "training.optimizers:OptimizerState": "serialization.legacy_records:OptimizerStateRecord",
    "training.schedules:Clock": "serialization.legacy_records:ClockRecord",
    "training.state:Position": "serialization.legacy_records:PositionRecord",
    "training.state:TrainingState": "serialization.legacy_records:TrainingStateRecord",
    # Exported classes and functions.
    **_map_exports("classic.autoencoder", "Autoencoder"),
    **_map_exports("classic.belief_network", "DeepBeliefNetwork"),
    **_map_exports("classic.hebbian", "Hebbian"),
    **_map_exports("classic.neuron", "McCullochPitts"),
    **_map_exports("classic.perceptron", "Perceptron"),
    **_map_exports("classic.rbm", "RBM"),
    **_map_exports("classic.search", "evolve random_restarts"),
    **_map_exports("classic.stack", "Stack"),
    **_map_exports("datasets.audio", "log_mel", "datasets"),
    **_map_exports("datasets.catalog", "cifar10 digits fashion_mnist mnist", "datasets"),
    **_map_exports("datasets.image_folder", "ImageFolder load_image", "datasets"),
    **_map_exports("datasets.series", "text_windows windows", "datasets"),
    **_map_exports("gradient_check", "check_gradients"),
    **_map_exports("graph.parameter", "Parameter"),
    **_map_exports("layers.activations", "ELU GELU LeakyReLU PReLU ReLU SiLU Sigmoid Softmax Softplus Tanh"),
    **_map_exports("layers.activity", "ActivityPenalty SparsityPenalty"),
    **_map_exports("layers.base", "Layer"),
    **_map_exports("layers.convolution", "Conv1D Conv2D ConvTranspose2D LocallyConnected2D"),
    **_map_exports("layers.dense", "Dense DropConnect Highway"),
    **_map_exports("layers.embedding", "Embedding"),
    **_map_exports("layers.noise", "Dropout GaussianNoise RandomCrop RandomFlip"),
    **_map_exports("layers.normalization", "BatchNorm LayerNorm Normalize ScaleTargets"),
    **_map_exports("layers.pooling", "AvgPool1D AvgPool2D GlobalAvgPool GlobalMaxPool MaxPool1D MaxPool2D"),
    **_map_exports("layers.recurrent", "GRU LSTM RNN"),
    **_map_exports("layers.residual", "Residual"),
    **_map_exports("layers.shaping", "Concatenate Flatten Rescale Reshape UpSample2D"),
    **_map_exports("layers.table", "TableEncoder"),
    **_map_exports("layers.vocabulary", "Vocabulary"),
    **_map_exports("layers.weighted", "L1 L2 Penalty"),
    **_map_exports("model", "Model"),
    **_map_exports("models.convolutional", "cifar_resnet lenet5 resnet18 resnet34 resnet50", "models"),
    **_map_exports("models.imagenet", "imagenet_classes top_classes", "models"),
    **_map_exports("onnx.export", "export_onnx"),
    **_map_exports(
        "ops.activations", "elu gelu leaky_relu log_softmax relu sigmoid silu softmax softplus tanh", "ops"
    ),
    **_map_exports("ops.comparison", "clip maximum minimum where", "ops"),
    **_map_exports("ops.convolution", "conv_transpose convolution", "ops"),
    **_map_exports("ops.custom", "custom_op"),
    **_map_exports("ops.dense", "dense", "ops"),
    **_map_exports(
        "ops.elementwise", "abs add divide exp log multiply power sqrt stop_gradient subtract", "ops"
    ),
    **_map_exports("ops.embedding", "embedding", "ops"),
    **_map_exports("ops.gradients", "value_and_grad"),
    **_map_exports("ops.layout", "concatenate pad reshape stack transpose", "ops"),
    **_map_exports("ops.locally_connected", "locally_connected", "ops"),
    **_map_exports("ops.losses", "binary_cross_entropy cross_entropy ctc huber mae mse", "ops"),
    **_map_exports("ops.matmul", "matmul", "ops"),
    **_map_exports("ops.normalization", "batch_norm layer_norm", "ops"),
    **_map_exports("ops.pooling", "avg_pool global_avg_pool global_max_pool max_pool upsample", "ops"),
    **_map_exports(
        "ops.random", "bernoulli dropout gaussian_noise random_crop random_flip random_normal", "ops"
    ),
    **_map_exports("ops.recurrent", "gru lstm rnn", "ops"),
    **_map_exports("ops.reduction", "argmax broadcast_to max mean min sum var", "ops"),
    **_map_exports("ops.scan", "cumsum", "ops"),
    **_map_exports("plot.classes", "confusion_matrix decision_boundary hyperplane", "plot"),
    **_map_exports("plot.diagram", "network", "plot"),
    **_map_exports("plot.grids", "feature_maps filters images", "plot"),
    **_map_exports("plot.training", "gradient_norms learning_curves", "plot"),
    **_map_exports("runtime", "runtime_info set_num_threads"),
    **_map_exports("saving", "load"),
    **_map_exports("sequential", "Classifier Sequential"),
    **_map_exports("sklearn.mlp", "MLPClassifier MLPRegressor", "sklearn"),
    **_map_exports("sklearn.rbm", "BernoulliRBM", "sklearn"),
    **_map_exports("sklearn.wrappers", "NetworkClassifier NetworkRegressor", "sklearn"),
    **_map_exports("torch_weights", "load_torch_weights"),
    **_map_exports("training.callbacks", "CSVLog Callback Checkpoint EarlyStopping GradientNorms"),
    **_map_exports("training.class_metrics", "F1 Accuracy IoU Precision Recall"),
    **_map_exports("training.error_rate", "error_rate"),
    **_map_exports("training.loop", "DivergenceError"),
    **_map_exports(
        "training.losses", "CTC BinaryCrossEntropy CrossEntropy Huber Loss MeanAbsoluteError MeanSquaredError"
    ),
    **_map_exports("training.optimizers", "SGD Adagrad Adam AdamW Optimizer RMSprop"),
    **_map_exports("training.predictions", "ctc_decode"),
    **_map_exports("training.schedules", "CosineDecay OneCycle ReduceOnPlateau Schedule StepDecay WarmUp"),
    **_map_exports("training.validation", "Tail"),
}

# Today's class name -> stored attribute name -> today's attribute name, or None if it was removed.
# The rows of a class apply to its subclasses too.
STORED_ATTRIBUTES: dict[str, dict[str, str | None]] = {
    "BernoulliRBM": {"_machine": "_network", "_n_features_out": None},
    "CSVLog": {"_names": None},
    "Checkpoint": {"_is_first": None},
    "EarlyStopping": {"_stale": None, "_weights": None},
    "ImageFolder": {"_places": "_cache_slots"},
    "MLPClassifier": {"_stale": "_no_improvement_count"},
    "MLPRegressor": {"_stale": "_no_improvement_count"},
    "Vocabulary": {"_numbers": "_token_indices"},
    "_Network": {"ending": "output_activation"},
}

# Today's class name -> attribute that 0.2.0 lacked -> the value that keeps its behaviour, copied per object.
# An estimator gets them only if it is fitted.
ADDED_ATTRIBUTES: dict[str, dict[str, object]] = {
    "BatchNorm": {"momentum": None, "epsilon": 1e-5},
    "Embedding": {"sparse": False},
    "Checkpoint": {"mode": None},
    "EarlyStopping": {"mode": None},
    "GELU": {"approximate": False},
    "ImageFolder": {"_float_cache": None, "transform": None},
    "ImageFormat": {"keep_precision": False, "interpolation": "bilinear", "crop_fraction": None},
    "MLPClassifier": {"_mean_weight": 0.0, "_row_count": 0, "_weight_sum": 0.0},
    "MLPRegressor": {"_mean_weight": 0.0, "_row_count": 0, "_weight_sum": 0.0},
    "Optimizer": {"groups": ()},
    "ReduceOnPlateau": {"mode": None},
    "UpSample2D": {"interpolation": "nearest", "align_corners": False},
}

# Key in a model file -> field of `TrainingProgress`, and of `ScheduleState`.
PROGRESS_COUNT_FIELDS = {
    "steps": "step_count",
    "epochs": "epoch_count",
    "rows": "row_count",
    "rows_done": "completed_row_count",
}
SCHEDULE_COUNT_FIELDS = {"steps": "start_step", "epochs": "start_epoch", "stale": "stale_count"}
