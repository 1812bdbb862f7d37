"""transformers' top-p filter, on NumPy's sort.

On a CPU, torch takes longer to sort a few rows of logits than the swarm takes to make them. NumPy's sort is vectorized
but gives no indices, so tokens are told by their scores. Of equal ones at the cut, where transformers leaves the choice
to an unstable sort, the last are kept.
"""

import numpy as np
import torch
from torch import Tensor
from transformers import TopPLogitsWarper


class TopP(TopPLogitsWarper):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not scores.is_cpu or scores.dtype != torch.float32:
            return super().__call__(input_ids, scores)
        values = scores.detach().numpy()
        ascending = np.sort(values)
        shares = torch.from_numpy(ascending).softmax(-1).cumsum(-1)
        counts = (shares[:, : -self.min_tokens_to_keep] <= 1 - self.top_p).numpy().sum(-1)
        removed = np.empty(values.shape, bool)
        for out, row, ranked, count in zip(removed, values, ascending, counts, strict=True):
            least_kept = ranked[count]
            np.less(row, least_kept, out=out)
            out[np.flatnonzero(row == least_kept)[: count - ranked.searchsorted(least_kept)]] = True
        return scores.masked_fill(torch.from_numpy(removed), self.filter_value)
