"""One vector of unit length for each row: the mean of its real tokens' vectors."""

import numpy as np
import triton_kit as kit


def pool(last_hidden_state: np.ndarray, attention_mask: np.ndarray) -> np.ndarray:
    total = (attention_mask[:, None, :].astype(np.float32) @ last_hidden_state)[:, 0]
    return total / np.maximum(np.linalg.norm(total, axis=1, keepdims=True), 1e-12)


TritonPythonModel = kit.model(pool)
