"""A recommender that looks up one table twice, with its data and its gradient in float64."""

import numpy as np

import fastnn as nn
from fastnn import ops


class TwoTowers(nn.Model):
    """Scores `users[u] . (items[p] - items[n])` for rows of a user, a positive and a negative item."""

    def __init__(self, row_count, size, *, sparse=False):
        super().__init__(seed=0)
        self.users = nn.Embedding(row_count, size, sparse=sparse)
        self.items = nn.Embedding(row_count, size, sparse=sparse)

    def forward(self, x):
        return ops.sum(self.users(x[:, 0]) * (self.items(x[:, 1]) - self.items(x[:, 2])), axis=-1)


def generate_triples(row_count, sample_count, seed=0):
    """Return indices of which some are frequent and most are rare, and a target for each row."""
    rng = np.random.default_rng(seed)
    triples = (row_count ** rng.random((sample_count, 3))).astype(int) * 7919 % row_count
    return triples, rng.standard_normal(sample_count).astype(np.float32)


def create_two_towers(row_count, size, *, sparse=False):
    model = TwoTowers(row_count, size, sparse=sparse)
    model.predict(np.zeros((1, 3), int))
    return model


def compute_table_gradients(users, items, x, y):
    """Return the gradients of the mean squared error."""
    differences = items[x[:, 1]] - items[x[:, 2]]
    errors = 2 * ((users[x[:, 0]] * differences).sum(axis=1) - y)[:, None] / len(x)
    user_gradient, item_gradient = np.zeros_like(users), np.zeros_like(items)
    np.add.at(user_gradient, x[:, 0], errors * differences)
    np.add.at(item_gradient, x[:, 1], errors * users[x[:, 0]])
    np.add.at(item_gradient, x[:, 2], -errors * users[x[:, 0]])
    return user_gradient, item_gradient
