import numpy as np


class Linear:
    """The class of samples/Linear.pkl."""

    def __init__(self, seed):
        self.weights = np.zeros(0)

    def fit(self, programs, labels, groups):
        self.weights = np.linalg.lstsq(programs.features[:, :18], labels)[0]

    def predict(self, programs):
        return programs.features[:, :18] @ self.weights

    def state(self):
        return {"weights": self.weights}

    def restore(self, state):
        self.weights = state["weights"]
