"""Unsupervised learning on the bundled digits: an RBM, a deep autoencoder and a deep belief network."""

import numpy as np

import fastnn as nn

(x, y), (x_test, y_test) = ((images / 16, labels) for images, labels in nn.datasets.digits())

rbm = nn.RBM(64, persistent=True, seed=0)
rbm.fit(x, epochs=50, verbose=False)
permuted_images = np.random.default_rng(0).permuted(x_test, axis=1)
print(
    f"RBM free energy: digits {rbm.free_energy(x_test).mean():.1f}, permuted pixels "
    f"{rbm.free_energy(permuted_images).mean():.1f}"
)

stack = nn.Stack(nn.Autoencoder(100, corruption=0.2), nn.Autoencoder(8, hidden_units="gaussian"), seed=0)
stack.fit(x, epochs=30, verbose=False)
autoencoder = stack.unrolled()
pretrained_loss = autoencoder.evaluate(x_test, x_test, loss="mse")["loss"]
autoencoder.fit(x, x, loss="mse", epochs=50, verbose=False)
print(
    f"mean squared error with an 8-dimensional code: pretrained {pretrained_loss:.4f}, fine-tuned "
    f"{autoencoder.evaluate(x_test, x_test)['loss']:.4f}"
)

network = nn.DeepBeliefNetwork([100, 200], steps=3, seed=0)
network.fit(x, y, epochs=40, verbose=False)
print(f"deep belief network accuracy: greedy {np.mean(network.predict(x_test) == y_test):.1%}")
network.up_down(x, y, epochs=200, optimizer=nn.SGD(0.1), verbose=False)
print(
    f"after up-down {np.mean(network.predict(x_test) == y_test):.1%}, and a generated sample of each digit:"
)
for line in np.hstack(np.pad(network.sample(10, label=range(10))[..., 0], [(0, 0), (0, 0), (0, 1)])):
    print("".join(" .+#"[int(3.99 * pixel)] for pixel in line))
