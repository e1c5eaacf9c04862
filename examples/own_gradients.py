"""Bring your own gradients: matrix factorisation in NumPy, stepped in place by `Optimizer`."""

import movielens
import numpy as np

import ort_optim as oo

random = np.random.default_rng(0)
train, test = movielens.load_ratings()
users, items = movielens.counts(train, test)
mean = train.ratings.mean()

p = 0.05 * random.standard_normal((users, 32), np.float32)
q = 0.05 * random.standard_normal((items, 32), np.float32)
a, b = np.zeros(users, np.float32), np.zeros(items, np.float32)
optimizer = oo.Optimizer(
    {"user_factors": p, "item_factors": q, "user_bias": a, "item_bias": b},
    {"*_factors": oo.RowwiseAdagrad(lr=0.05), "*": oo.Adagrad(lr=0.05)},
)


def errors(data: movielens.Ratings) -> np.ndarray:
    u, i = data.users, data.items
    return mean + a[u] + b[i] + (p[u] * q[i]).sum(axis=1) - data.ratings


for epoch in range(12):
    if epoch == 8:
        optimizer.set_learning_rate(0.025)
    for batch in train.batches(256, random):
        u, i, error = batch.users, batch.items, errors(batch)
        optimizer.step(
            {
                "user_factors": oo.SparseGrad(u, error[:, None] * q[i] + 0.1 * p[u]),
                "item_factors": oo.SparseGrad(i, error[:, None] * p[u] + 0.1 * q[i]),
                "user_bias": oo.SparseGrad(u, error),
                "item_bias": oo.SparseGrad(i, error),
            }
        )
print(f"held-out RMSE {np.sqrt(np.mean(errors(test) ** 2)):.4f} on {optimizer.kernels} kernels")
