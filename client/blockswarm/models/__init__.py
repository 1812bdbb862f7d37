"""transformers models whose blocks run on a swarm."""

from blockswarm.models.base import AutoDistributedModel
from blockswarm.models.cache import RemoteCache
from blockswarm.models.causal import AutoDistributedModelForCausalLM
from blockswarm.models.classifier import AutoDistributedModelForSequenceClassification
from blockswarm.models.inference import InferenceSession
from blockswarm.models.sequential import RemoteSequential

__all__ = [
    "AutoDistributedModel",
    "AutoDistributedModelForCausalLM",
    "AutoDistributedModelForSequenceClassification",
    "InferenceSession",
    "RemoteCache",
    "RemoteSequential",
]
