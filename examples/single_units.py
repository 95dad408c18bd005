"""Single-neuron models: McCulloch-Pitts logic gates, Oja's rule, and the perceptron, which fails on XOR."""

import numpy as np

import fastnn as nn

inputs = [[0, 0], [0, 1], [1, 0], [1, 1]]
or_and_layer = nn.McCullochPitts([[1, 1], [1, 1]], threshold=[1, 2])
circuits = {
    "AND": nn.McCullochPitts.AND(),
    "OR": nn.McCullochPitts.OR(),
    "NAND": nn.Sequential(nn.McCullochPitts.AND(), nn.McCullochPitts.NOT()),
    "XOR": nn.Sequential(or_and_layer, nn.McCullochPitts([1, -1], threshold=1)),
}
for name, circuit in circuits.items():
    targets = circuit.predict(inputs).ravel()
    perceptron = nn.Perceptron(seed=0)
    epoch_count = len(perceptron.fit(inputs, targets, verbose=False)["loss"])
    weights, bias = perceptron.hyperplane
    outcome = f"learns x @ {weights} + {bias} > 0 in" if perceptron.converged else "has not converged after"
    print(f"{name} is {targets}: a perceptron {outcome} {epoch_count} epochs")

network = nn.Sequential(nn.Dense(2), nn.Tanh(), nn.Dense(1), seed=0)
network.fit(inputs, targets, loss="binary_cross_entropy", optimizer=nn.SGD(1.0), epochs=500, verbose=False)
print("a 2-2-1 network learns XOR:", network.predict_classes(inputs))

(images, _), _ = nn.datasets.digits()
neuron = nn.Hebbian(rule="oja", seed=0)
neuron.fit(images, epochs=100, verbose=False)
component = np.linalg.eigh(np.cov(images.reshape(len(images), -1).T))[1][:, -1]
print(
    "cosine similarity of Oja's weights and the digits' first principal component: "
    f"{abs(component @ neuron.weight.numpy()[:, 0]):.3f}"
)
